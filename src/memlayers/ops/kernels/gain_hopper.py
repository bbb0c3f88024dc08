"""`gain_steps` for Hopper, in Gluon: bfloat16 keys, scalar decay, and a matrix in registers.

The mathematics is that of `gain_steps`, in the same symbols. What differs is the schedule. With one
program on a multiprocessor nothing else hides a wait, so here the next chunk is copied in ahead,
the stores run under the tensor cores' products, and the factorisation changes layout twice a panel.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mma_v2,
)

from memlayers.ops.kernels import gain_scan as portable
from memlayers.ops.kernels.chunks import CHUNK, Chunk, Piece, chunk_ahead, chunk_of
from memlayers.ops.kernels.decay import RUNNING
from memlayers.ops.kernels.gain_prepare import GATHERED, LEAST_SPREAD, OBS_VAR
from memlayers.ops.kernels.gain_steps import missing_along
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    VECTOR,
    by_column,
    by_row,
    coalesced,
    copy_in,
    copy_square,
    copy_table,
    finish,
    grid,
    keys_at,
    last_of,
    left,
    matrix_at,
    numbers_at,
    panels_of,
    product,
    shared,
    shared_parts,
    side_by_side,
    start,
    store_matrix,
    store_turned,
    turned,
    widened,
)
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import SIZES, TABLE_ROWS
from memlayers.ops.kernels.triangular import PANEL, columns_of, stack_of

gain_scan = gluon.jit(portable.gain_scan.fn, do_not_specialize=SIZES)

PANEL_ROWS = constexpr(gl.SwizzledSharedLayout(4, 2, 4, [1, 0]))


@gluon.jit
def indices() -> tensor:
    return gl.arange(0, 4096, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))


@gluon.jit
def store_numbers(x: tensor, chunk: Chunk, numbers: tensor, SPEC: constexpr) -> None:
    at, mask = numbers_at(x, chunk, SPEC, CHUNK, constexpr(numbers.type.layout))
    gl.store(at, numbers, mask)


@gluon.jit
def copy_chunk(
    buffers: tl.tuple,
    stage: tensor,
    k: tensor,
    table: tensor,
    tensors: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    """Start copying what a step reads."""
    copy_in(buffers[0].index(stage), keys_at(k, chunk, SPEC, SPEC.group))
    copy_table(buffers[1].index(stage), table, chunk, TABLE_ROWS * CHUNK)
    if BACKWARD:
        copy_in(buffers[2].index(stage), keys_at(tensors[0], chunk, SPEC))
        copy_in(buffers[3].index(stage), keys_at(tensors[1], chunk, SPEC))
        copy_square(buffers[4].index(stage), tensors[2], chunk)
        FLAT: constexpr = gl.BlockedLayout([1], [32], [SPEC.warps], [0])
        copy_in(buffers[5].index(stage), numbers_at(tensors[3], chunk, SPEC, CHUNK, FLAT))
        copy_in(buffers[6].index(stage), numbers_at(tensors[9], chunk, SPEC, CHUNK, FLAT))
    async_copy.commit_group()


@gluon.jit
def either_way(table: tensor, LAYOUT: constexpr) -> tensor:
    """Φ and its transpose in one symmetric tile."""
    return gl.exp2(-gl.abs(by_row(table, RUNNING, LAYOUT) - by_column(table, RUNNING, LAYOUT)))


@gluon.jit
def eliminate(
    pending: tl.tuple, obs_var: tensor, floor: tensor, lane: tensor
) -> tuple[tl.tuple, tensor]:
    """`triangular.eliminate`, with each column over the root of its pivot."""
    spread, done = floor, ()
    for j in gl.static_range(PANEL):
        floored = gl.maximum(pending[0], floor, tl.PropagateNan.ALL)
        spread = gl.where(lane == j, floored, spread)
        root = gl.gather(gl.rsqrt(floored + obs_var), gl.full_like(floor, j, dtype=gl.int32), 1)
        done = done + (pending[0] * root,)
        weight, rest = done[j] * root, ()
        for i in gl.static_range(1, PANEL - j):
            overlap = gl.gather(pending[0], gl.full_like(floor, j + i, dtype=gl.int32), 1)
            rest = rest + (pending[i] - overlap * weight,)
        pending = rest
    return done, spread


@gluon.constexpr_function
def row_a_lane(warps: int) -> gl.DistributedLinearLayout:
    """A panel with 16 rows in each of four warps, twice over."""
    lanes = [[1, 0], [2, 0], [4, 0], [8, 0], [0, 0]]
    over_warps = [[16, 0], [32, 0]] + [[0, 0]] * (warps // 8)
    return gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8]], lanes, over_warps, [], [64, 16]
    )


@gluon.jit
def factor_panel(panel: tensor, table: tensor, INDEX: constexpr) -> tuple[tensor, tensor]:
    """Returns the eliminated panel in shared memory, and its spreads in one warp's first lanes.

    A warp holds the pivots' rows in its first 16 lanes, and 16 rows of the panel in the others.
    """
    WARPS: constexpr = gl.num_warps()
    LANES: constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    ROWS: constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, PANEL], [1, 1, 2, PANEL, 1], [WARPS // 4, 4, 1, 1, 1], [4, 3, 2, 1, 0]
    )
    OWN: constexpr = gl.SliceLayout(0, gl.SliceLayout(2, ROWS))
    warp, lane = grid(WARPS, 2 * PANEL, LANES)
    buffer = gl.allocate_shared_memory(gl.float32, [CHUNK, PANEL], PANEL_ROWS, panel)
    block = buffer.slice(INDEX * PANEL, PANEL).load(gl.SliceLayout(0, OWN))[None, :, :]
    own = gl.convert_layout(
        gl.reshape(buffer.load(row_a_lane(WARPS)), [4, PANEL, PANEL]), OWN, True
    )
    SHAPE: constexpr = [WARPS // 4, 4, 2, PANEL, PANEL]
    blocks = columns_of(
        gl.reshape(
            block[None, :, :, :][:, :, None, :, :].broadcast_to(SHAPE), [WARPS, 2 * PANEL, PANEL]
        )
    )
    owns = columns_of(
        gl.reshape(
            own[None, :, :, :][:, :, None, :, :].broadcast_to(SHAPE), [WARPS, 2 * PANEL, PANEL]
        )
    )
    columns = ()
    for j in gl.static_range(PANEL):
        # The pivots' own rows become rows of the inverse, which start as the identity.
        column = gl.where(
            warp == INDEX,
            (lane == PANEL + j).to(gl.float32),
            gl.convert_layout(owns[j], LANES, True),
        )
        columns = columns + (
            gl.where(lane < PANEL, gl.convert_layout(blocks[j], LANES, True), column),
        )

    obs_var = table.slice(OBS_VAR * CHUNK + INDEX * PANEL, PANEL).load(gl.SliceLayout(0, LANES))
    floor = table.slice(LEAST_SPREAD * CHUNK + INDEX * PANEL, PANEL).load(gl.SliceLayout(0, LANES))
    pivot = lane % PANEL + 0 * warp
    obs_var = gl.gather(obs_var[None, :] + 0 * warp, pivot, 1)
    spread = gl.gather(floor[None, :] + 0 * warp, pivot, 1)
    # Shuffles are the limit, and the last four of eight warps would only repeat the first four's.
    if gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1) < 128:
        columns, spread = eliminate(columns, obs_var, spread, lane)
    rows = gl.permute(gl.reshape(stack_of(columns), [WARPS, 2, PANEL, PANEL]), 1, 0, 2, 3)
    rows = gl.reshape(rows, [WARPS * 2 * PANEL, PANEL])
    buffer = gl.allocate_shared_memory(gl.float32, rows.shape, PANEL_ROWS, rows)
    return buffer.slice(WARPS * PANEL, CHUNK), gl.where(warp == INDEX, spread, 0.0)


@gluon.jit
def factor_gram(gram: tensor, table: tensor) -> tuple[tensor, tensor]:
    """`triangular.factor_gram`, but each column of L⁻ᵀ is over the root of its pivot, and the
    spreads are in shared memory."""
    NARROW: constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    RIGHT: constexpr = gl.DotOperandLayout(1, NARROW, 2)
    rows, _ = grid(CHUNK, PANEL, NARROW)
    pending, done, spread = (), (), 0.0  # type: tl.tuple, tl.tuple, tensor
    for i in gl.static_range(CHUNK // PANEL):
        pending = pending + (gl.convert_layout(panels_of(gram)[i], NARROW, assert_trivial=True),)
    for index in gl.static_range(CHUNK // PANEL):
        buffer, found = factor_panel(pending[0], table, index)
        spread += found
        done = done + (buffer.load(NARROW),)
        high, low = two_parts(-done[index])
        high, low, rest = left(high, NARROW), left(low, NARROW), ()
        for i in gl.static_range(1, len(pending)):
            other_high, other_low = two_parts(
                turned(buffer.slice((index + i) * PANEL, PANEL)).load(RIGHT)
            )
            total = mma_v2(low, other_high, gl.where(rows // PANEL == index, 0.0, pending[i]))
            rest = rest + (mma_v2(high, other_high, mma_v2(high, other_low, total)),)
        pending = rest
    inverse = side_by_side(side_by_side(done[0], done[1]), side_by_side(done[2], done[3]))
    spread = gl.permute(gl.reshape(spread, [gl.num_warps(), 2, PANEL]), 1, 0, 2)
    spread = gl.reshape(spread, [spread.numel])
    spread = gl.allocate_shared_memory(gl.float32, spread.shape, VECTOR, spread)
    return gl.convert_layout(inverse, gram.type.layout, assert_trivial=True), spread


@gluon.jit
def step_forward(
    cov: tensor,
    buffers: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    chunk: Chunk,
    SPEC: constexpr,
) -> tensor:
    keys, table = buffers
    writes_out, spread_out, solves_out = tensors[2], tensors[3], tensors[4]
    WIDE: constexpr = cov.type.layout
    TALL: constexpr = product(SPEC.warps, CHUNK)
    tall, square = (
        gl.zeros([SPEC.key_tile, CHUNK], gl.float32, TALL),
        gl.zeros([CHUNK, CHUNK], gl.float32, TALL),
    )
    t, s = grid(CHUNK, CHUNK, TALL)

    high, low = two_parts(cov)
    operands = left(low, TALL), left(high, TALL)
    z = start(tall, operands, (turned(keys), turned(keys)))
    if history_out is not None:
        store_matrix(history_out + chunk.entry * (SPEC.key_dim * SPEC.key_dim), high, SPEC.key_dim)
    since = gl.exp2(2 * by_column(table, RUNNING, TALL))
    z = finish(z, operands) * since + by_column(table, GATHERED, TALL) * turned(keys).load(TALL)

    z_high, z_low = shared_parts(z)
    gram = start(square, (keys, keys), (z_low, z_high))
    within = either_way(table, TALL)
    solve, spread = factor_gram(finish(gram, (keys,)) * within, table)
    solve = gl.where(t <= s, solve, 0.0)

    high, low = shared_parts(solve * within)
    u = start(tall, (z_low, z_high, z_high), (high, low, high))
    pivots = by_column(spread, 0, TALL) + by_column(table, OBS_VAR, TALL)
    root = gl.rsqrt(pivots)
    solve = gl.permute((solve * (pivots * root)).to(gl.float16), 1, 0)
    store_matrix(solves_out + chunk.entry * (CHUNK * CHUNK), solve, CHUNK)
    store_numbers(
        spread_out,
        chunk,
        spread.slice(0, CHUNK).load(gl.BlockedLayout([1], [32], [SPEC.warps], [0])),
        SPEC,
    )
    rows, columns = grid(SPEC.key_tile, SPEC.key_tile, WIDE)
    # The sign is turned, so that the products below can add.
    cov = cov * -gl.exp2(2 * last_of(table, RUNNING, WIDE))
    cov = gl.where(rows == columns, cov - last_of(table, GATHERED, WIDE), cov)
    until = gl.exp2(last_of(table, RUNNING, TALL) - by_column(table, RUNNING, TALL))
    u = finish(u, (z_low, z_high, high, low))

    high, low = two_parts(u * until)
    right_high, right_low = shared(high), shared(low)
    high, low = left(high, WIDE), left(low, WIDE)
    cov = start(
        cov, (low, high, high), (turned(right_high), turned(right_low), turned(right_high)), False
    )
    w, remainder = two_parts(u * root)
    store_turned(keys_at(writes_out, chunk, SPEC), w)
    store_turned(keys_at(tensors[5], chunk, SPEC), remainder)
    return -finish(cov, (high, low, right_high, right_low))


@gluon.jit
def step_backward(
    dcov: tensor,
    buffers: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    chunk: Chunk,
    SPEC: constexpr,
) -> tensor:
    keys, table, w, dw, solves, spread, exact = buffers
    dz_out, dobs_var_out, pull_out, trace_out = tensors[5], tensors[6], tensors[7], tensors[8]
    WIDE: constexpr = dcov.type.layout
    TALL: constexpr = product(SPEC.warps, CHUNK)
    FLAT: constexpr = coalesced(SPEC.warps, SPEC.key_tile)
    tall, square = (
        gl.zeros([SPEC.key_tile, CHUNK], gl.float32, TALL),
        gl.zeros([CHUNK, CHUNK], gl.float32, TALL),
    )
    t, s = grid(CHUNK, CHUNK, TALL)

    rounded = dcov.to(gl.bfloat16)
    operands = (left(rounded, TALL),)
    du = start(tall, operands, (turned(w),))
    store_matrix(history_out + chunk.entry * (SPEC.key_dim * SPEC.key_dim), rounded, SPEC.key_dim)
    until = gl.exp2(2 * (last_of(table, RUNNING, TALL) - by_column(table, RUNNING, TALL)))
    precision = 1.0 / (by_column(spread, 0, TALL) + by_column(table, OBS_VAR, TALL))
    flat = widened(w.load(FLAT))
    along, length = gl.sum(flat * widened(dw.load(FLAT)), 1), gl.sum(flat * flat, 1)
    missing = missing_along(exact.load(gl.SliceLayout(1, FLAT)), along, length)
    numbers = gl.reshape(gl.permute(gl.join(missing, along + missing * length), 1, 0), [2 * CHUNK])
    numbers = gl.allocate_shared_memory(gl.float32, numbers.shape, VECTOR, numbers)
    whole = widened(turned(dw).load(TALL)) + by_column(numbers, 0, TALL) * widened(
        turned(w).load(TALL)
    )
    du = shared(whole * precision - 2 * until * finish(du, operands))

    scores = start(square, (turned(du),), (turned(w),))
    along = by_row(numbers, 1, TALL)
    within = either_way(table, TALL)
    solve = solves.load(TALL).to(gl.float32)
    solve, decayed_solve = shared(solve), shared(solve * within)
    variance = by_row(table, OBS_VAR, TALL)
    direct = -0.5 * along / (by_row(spread, 0, TALL) + variance)
    scores = finish(scores, (du,)) * within
    factors = shared(gl.where(t > s, -scores, gl.where(t == s, direct - 0.5 * scores, 0.0)))

    dgram = start(square, (turned(solve), turned(solve)), (factors, turned(factors)))
    operands = (left(finish(dgram, (factors,)), TALL),)
    dgram = finish(start(square, operands, (solve,)), operands + (solve,))
    dpivots = gl.sum(gl.where(t == s, 0.5 * dgram, 0.0), 1)
    high, low = shared_parts(gl.where(t > s, dgram * within, gl.where(t == s, 0.5 * dgram, 0.0)))

    dz = start(tall, (du, turned(keys), turned(keys)), (decayed_solve, low, high))
    store_numbers(dobs_var_out, chunk, dpivots, SPEC)
    store_numbers(pull_out, chunk, gl.sum(variance * dpivots[:, None] + along, 1), SPEC)
    dcov *= gl.exp2(2 * last_of(table, RUNNING, WIDE))
    since = 0.5 * gl.exp2(2 * by_column(table, RUNNING, TALL))
    dz = finish(dz, (du, decayed_solve, low, high))

    high, low = shared_parts(dz * since)
    lefts, rights = (low, turned(keys), high, turned(keys)), (keys, turned(low), keys, turned(high))
    dcov = start(dcov, lefts, rights, False)
    store_turned(keys_at(dz_out, chunk, SPEC), dz)
    store_numbers(trace_out, chunk, gl.sum(dz * turned(keys).load(TALL), 0), SPEC)
    return finish(dcov, (high, low, keys))


@gluon.jit
def run_piece(
    source: tensor,
    target: tensor,
    stash: tensor,
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    piece: Piece,
    chunks: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    TILE: constexpr = SPEC.key_tile
    buffers = (
        gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, TILE], OPERAND),
        gl.allocate_shared_memory(gl.float32, [2, TABLE_ROWS * CHUNK], VECTOR),
    )
    if BACKWARD:
        buffers = buffers + (
            gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, TILE], OPERAND),
            gl.allocate_shared_memory(gl.bfloat16, [2, CHUNK, TILE], OPERAND),
            gl.allocate_shared_memory(gl.float16, [2, CHUNK, CHUNK], OPERAND),
            gl.allocate_shared_memory(gl.float32, [2, CHUNK], VECTOR),
            gl.allocate_shared_memory(gl.float32, [2, CHUNK], VECTOR),
        )
    first = chunk_ahead(piece, chunks - 1 if BACKWARD else chunks * 0, SPEC)
    copy_chunk(buffers, 0, k, decays[1], tensors, first, SPEC, BACKWARD)
    at, mask = matrix_at(source, SPEC.key_dim, TILE)
    matrix = gl.convert_layout(gl.load(at, mask, 0.0), product(SPEC.warps, TILE))
    for step in tl.range(chunks, disable_licm=True):
        index = chunks - 1 - step if BACKWARD else step
        async_copy.wait_group(0)
        ahead = chunk_ahead(piece, index - 1 if BACKWARD else index + 1, SPEC)
        copy_chunk(buffers, 1 - step % 2, k, decays[1], tensors, ahead, SPEC, BACKWARD)
        ready, chunk = [x.index(step % 2) for x in buffers], chunk_of(piece, index, SPEC)
        if BACKWARD:
            matrix = step_backward(matrix, ready, tensors, history_out, chunk, SPEC)
        else:
            matrix = step_forward(matrix, ready, tensors, history_out, chunk, SPEC)
    async_copy.wait_group(0)
    store_matrix(target, matrix, SPEC.key_dim)
