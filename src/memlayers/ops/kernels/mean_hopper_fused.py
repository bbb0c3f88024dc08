"""`mean_prepare` and the forward scan as one kernel for Hopper: scalar decay, and w along the keys.

Warps work in groups of four. One or two *preparers* take turns to copy a chunk in and prepare it,
ahead of the one or two *scanners* that carry the state. Each preparer adds a set of buffers to the
one being scanned. So q and k are read once, and only a backward makes the scores and the solve
leave the chip.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    mma_v2,
    warpgroup_mma_wait,
)

from memlayers.ops.kernels.chunks import CHUNK, Chunk, chunk_of, find_piece, find_record
from memlayers.ops.kernels.decay import LOG2_E, RUNNING, floored
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    VECTOR,
    add,
    by_column,
    by_row,
    copy_in,
    diagonal_blocks,
    distances,
    grid,
    left,
    numbers_at,
    packed,
    prefetch_tokens,
    publish,
    side_by_side,
    start,
    tile_at,
)
from memlayers.ops.kernels.mean_hopper import (
    NARROW,
    all_turned,
    at_stage,
    copy_keys,
    first_state,
    fit_rows,
    keep_last_state,
    key_buffers,
    step,
    values_at,
)
from memlayers.ops.kernels.tiles import SIZES, TABLE_ROWS, table_row
from memlayers.ops.kernels.triangular import PANEL

IN_EACH_WARP = constexpr(gl.BlockedLayout([2], [32], [4], [0]))
BLOCK_A_WARP = constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))
BY_WARP = constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
BLOCKS = constexpr(gl.SwizzledSharedLayout(8, 4, 2, [1, 0]))
WEIGHT = constexpr(3)  # the row that `mean_prepare` leaves free in a chunk's table
SCANNER_REGISTERS, PREPARER_REGISTERS = constexpr(184), constexpr(136)


@gluon.jit
def block_product(a: tensor, b: tensor) -> tensor:
    a = left(a, BLOCK_A_WARP, gl.float16)
    b = gl.convert_layout(packed(b, gl.float16), gl.DotOperandLayout(1, BLOCK_A_WARP, 2))
    return mma_v2(a, b, gl.zeros([4, PANEL, PANEL], gl.float32, BLOCK_A_WARP))


@gluon.jit
def invert_blocks(blocks: tensor) -> tensor:
    """`triangular.invert_unit_lower` of minus each block. A warp doubles its own, and waits for no
    other. Nothing on or above the diagonal reaches the result."""
    STACKED: constexpr = blocks.type.layout
    t, s = grid(CHUNK, PANEL, STACKED)
    apart = gl.convert_layout(gl.reshape(t % PANEL ^ s, [4, PANEL, PANEL]), BLOCK_A_WARP, True)
    below = gl.convert_layout(gl.reshape(t % PANEL > s, [4, PANEL, PANEL]), BLOCK_A_WARP, True)
    blocks = gl.convert_layout(gl.reshape(blocks, [4, PANEL, PANEL]), BLOCK_A_WARP, True)
    inverse = gl.where((apart == 1) & below, blocks, (apart == 0).to(gl.float32))
    for level in gl.static_range(1, 4):
        joined = block_product(block_product(inverse, blocks), inverse)
        inverse = gl.where(apart >> level == 1, joined, inverse)
    return gl.convert_layout(gl.reshape(inverse, [CHUNK, PANEL]), BY_WARP, True)


@gluon.jit
def times_block(
    panel: tensor, buffer: tensor, ROW: constexpr, COLUMN: constexpr, total: tensor
) -> tensor:
    block = buffer.slice(ROW * PANEL, PANEL).slice(COLUMN * PANEL, PANEL, 1)
    return mma_v2(
        left(panel, BY_WARP, gl.float16), block.load(gl.DotOperandLayout(1, BY_WARP, 2)), total
    )


@gluon.jit
def invert(negated: tensor, scratch: tensor, solve: tensor) -> None:
    """Store (I − negated)⁻¹ in `solve`. With its diagonal blocks inverted, each warp finds its own
    rows by substitution, from the last panel of columns to the first."""
    PANELS: constexpr = CHUNK // PANEL
    scratch.store(negated.to(gl.float16))
    own = invert_blocks(diagonal_blocks(negated, PANEL))
    inverses = solve._reinterpret(gl.float16, [CHUNK, PANEL], BLOCKS)  # free until the end
    inverses.store(own.to(gl.float16))
    warp = grid(CHUNK, PANEL, BY_WARP)[0] // PANEL
    zero = gl.zeros([CHUNK, PANEL], gl.float32, BY_WARP)
    panels = (gl.where(warp == PANELS - 1, own, 0.0).to(gl.float16),)  # type: tl.tuple
    for column in gl.static_range(PANELS - 2, -1, -1):
        reached = zero
        for i in gl.static_range(len(panels) - 1, -1, -1):
            reached = times_block(panels[i], scratch, column + 1 + i, column, reached)
        found = times_block(reached, inverses, column, 0, zero)
        panels = (gl.where(warp == column, own, found).to(gl.float16),) + panels
    solve.store(
        side_by_side(side_by_side(panels[0], panels[1]), side_by_side(panels[2], panels[3]))
    )
    publish()


@gluon.jit
def load_numbers(x: tensor, chunk: Chunk, SPEC: constexpr, PADDING: constexpr) -> tensor:
    numbers = gl.full([CHUNK], PADDING, gl.float32, IN_EACH_WARP)
    if x is not None:
        at, mask = numbers_at(x, chunk, SPEC, CHUNK, IN_EACH_WARP)
        numbers = gl.load(at, mask, PADDING).to(gl.float32)
    return numbers


@gluon.jit
def prepare_chunk(
    queries: tl.tuple,
    keys: tl.tuple,
    results: tl.tuple,
    weight: tensor,
    log_decay: tensor,
    SPEC: constexpr,
    AHEAD: constexpr,
) -> None:
    """`mean_prepare`. The chunk may still be on its way in, with AHEAD more behind it."""
    scores, solve, table = results
    steps = floored(log_decay * LOG2_E)
    running = gl.associative_scan(steps, 0, add)
    total = gl.gather(running, gl.full([CHUNK], CHUNK - 1, gl.int32, IN_EACH_WARP), 0)
    # The rows RUNNING, READ, WRITE and WEIGHT.
    rows = gl.join(
        gl.join(running, gl.exp2(total - running) * weight), gl.join(gl.exp2(running), weight)
    )
    table.store(gl.reshape(gl.permute(rows, 1, 2, 0), [TABLE_ROWS * CHUNK]))
    t, s = distances(CHUNK, NARROW)
    scale = gl.exp2(by_row(table, RUNNING, NARROW) - by_column(table, RUNNING, NARROW))
    scale = gl.where(s <= t, scale * by_column(table, WEIGHT, NARROW), 0.0)

    zero = gl.zeros([CHUNK, CHUNK], gl.float32, NARROW)
    async_copy.wait_group(AHEAD)
    pairs = start(zero, queries, all_turned(keys))
    if SPEC.erase:
        overlap = start(zero, keys, all_turned(keys))
        fitted, largest = fit_rows(warpgroup_mma_wait(1, (pairs,)) * scale)
        negated = warpgroup_mma_wait(0, (overlap,)) * -scale
        scratch = scores._reinterpret(gl.float16, [CHUNK, CHUNK], OPERAND)
        invert(negated, scratch, solve)
        pairs = warpgroup_mma_wait(0, (start(zero, (fitted,), (solve,)), fitted))[0] * largest
    else:
        pairs = warpgroup_mma_wait(0, (pairs,)) * scale
    scores.store(pairs.to(gl.bfloat16))
    publish()


@gluon.jit
def copy_chunk(work: tl.tuple, sources: tl.tuple, index: tensor, SPEC: constexpr) -> None:
    tokens, _, _, _, piece, _, row = work
    chunk, stage = chunk_of(piece, index, SPEC), index % SPEC.stages
    for i in gl.static_range(2):
        copy_keys(at_stage(tokens[i], stage), sources[i], chunk, SPEC, SPEC.group)
    for i in gl.static_range(SPEC.scanners):
        copy_in(
            tokens[2 + i].index(stage),
            values_at(sources[2], chunk, row + i * SPEC.value_tile, SPEC),
        )
    async_copy.commit_group()


@gluon.jit
def prefetch_chunk(sources: tl.tuple, chunk: Chunk, row: tensor, SPEC: constexpr) -> None:
    for i in gl.static_range(2):
        prefetch_tokens(sources[i], chunk, 0, SPEC.heads, SPEC.group, SPEC.key_dim, SPEC.key_tile)
    prefetch_tokens(sources[2], chunk, row, SPEC.heads, 1, SPEC.value_dim, SPEC.value_tile)


@gluon.jit
def prepare_chunks(
    work: tl.tuple, numbers: tl.tuple, sources: tl.tuple, SPEC: constexpr, PREPARER: constexpr
) -> None:
    tokens, results, ready, free, piece, chunks, row = work
    SETS: constexpr = 1 + SPEC.preparers
    AHEAD: constexpr = (SPEC.stages - SETS) // SPEC.preparers  # with stages to spare, copy early
    weight = load_numbers(numbers[0], chunk_of(piece, PREPARER, SPEC), SPEC, 1.0)
    log_decay = load_numbers(numbers[1], chunk_of(piece, PREPARER, SPEC), SPEC, 0.0)
    if AHEAD:
        copy_chunk(work, sources, chunks * 0 + PREPARER, SPEC)
    for index in tl.range(PREPARER, chunks, SPEC.preparers, disable_licm=True):
        stage, turn = index % SPEC.stages, index % SETS
        mbarrier.wait(free.index(turn), (index // SETS + 1) % 2)
        copy_chunk(work, sources, index + AHEAD * SPEC.preparers, SPEC)
        now, later = (weight, log_decay), chunk_of(piece, index + SPEC.preparers, SPEC)
        if not AHEAD:
            prefetch_chunk(sources, later, row, SPEC)
        weight = load_numbers(numbers[0], later, SPEC, 1.0)
        log_decay = load_numbers(numbers[1], later, SPEC, 0.0)
        q, k = at_stage(tokens[0], stage), at_stage(tokens[1], stage)
        prepare_chunk(q, k, at_stage(results, turn), now[0], now[1], SPEC, AHEAD)
        gl.thread_barrier()
        mbarrier.arrive(ready.index(turn))
    async_copy.wait_group(0)


@gluon.jit
def keep_square(out: tensor, buffer: tensor, chunk: Chunk, due: tensor) -> None:
    first = out + chunk.entry * (CHUNK * CHUNK)
    at, mask = tile_at(first, gl.where(due, CHUNK, 0), CHUNK, CHUNK, CHUNK, CHUNK)
    gl.store(at, buffer.load(at.type.layout), mask)


@gluon.jit
def scan_chunks(
    work: tl.tuple, tensors: tl.tuple, SPEC: constexpr, BORDER_ROWS: constexpr, SCANNER: constexpr
) -> None:
    tokens, results, ready, free, piece, chunks, first_row = work
    starts, outputs, prepared, piece_size, sequences = tensors
    SETS: constexpr = 1 + SPEC.preparers
    row = first_row + SCANNER * SPEC.value_tile
    state = first_state(starts, piece, piece_size, row, SPEC, False, BORDER_ROWS)
    for index in tl.range(chunks, disable_licm=True):
        chunk, stage, turn = chunk_of(piece, index, SPEC), index % SPEC.stages, index % SETS
        q, k = at_stage(tokens[0], stage), at_stage(tokens[1], stage)
        v = tokens[2 + SCANNER].index(stage)
        scores, solve, table = at_stage(results, turn)
        where = find_record(piece, index, sequences, SPEC, False, starts[0] is not None)
        mbarrier.wait(ready.index(turn), index // SETS % 2)
        buffers = q, k, k, v, scores, solve, table
        state = step(state, buffers, (), outputs, where, chunk, row, SPEC, False, COPYING=False)
        if outputs[2] is not None:  # the backward's, shared out between the first and the last tile
            last = row == SPEC.value_rows - SPEC.value_tile
            if SCANNER == 0:
                keep_square(prepared[3], scores, chunk, row == 0)
                at = table_row(prepared[5], chunk, 0) + gl.arange(
                    0, TABLE_ROWS * CHUNK, IN_EACH_WARP
                )
                gl.store(at, table.load(IN_EACH_WARP), row == 0)
            if SPEC.erase and SPEC.scanners - 1 == SCANNER:
                keep_square(prepared[4], solve, chunk, last)
            gl.thread_barrier()
        mbarrier.arrive(free.index(turn))
    keep_last_state(outputs[3], state, piece, piece_size, row, SPEC, False)


@gluon.jit(do_not_specialize=SIZES)
def mean_scan(
    numbers: tl.tuple,
    prepared: tl.tuple,
    v: tensor,
    starts: tl.tuple,
    outputs: tl.tuple,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BORDER_ROWS: constexpr,
) -> None:
    """`numbers` are the strength and the decay. With a history to record, `prepared` is filled."""
    EACH: constexpr = SPEC.value_tiles // SPEC.scanners
    row = gl.program_id(0) % EACH * (SPEC.scanners * SPEC.value_tile)
    piece = find_piece(gl.program_id(0) // EACH, piece_size, cu_seqlens, sequences, length, SPEC)
    if piece.left < 0:
        return
    tokens = key_buffers(SPEC.stages, SPEC), key_buffers(SPEC.stages, SPEC)  # type: tl.tuple
    for _ in gl.static_range(SPEC.scanners):
        values = gl.allocate_shared_memory(
            gl.bfloat16, [SPEC.stages, CHUNK, SPEC.value_tile], OPERAND
        )
        tokens = tokens + (values,)
    SETS: constexpr = 1 + SPEC.preparers
    results = (
        gl.allocate_shared_memory(gl.bfloat16, [SETS, CHUNK, CHUNK], OPERAND),
        gl.allocate_shared_memory(gl.float16, [SETS, CHUNK, CHUNK], OPERAND),
        gl.allocate_shared_memory(gl.float32, [SETS, TABLE_ROWS * CHUNK], VECTOR),
    )
    ready = gl.allocate_shared_memory(gl.int64, [SETS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SETS, 1], mbarrier.MBarrierLayout())
    for turn in gl.static_range(SETS):
        mbarrier.init(ready.index(turn), 1)
        mbarrier.init(free.index(turn), SPEC.scanners)

    chunks = gl.cdiv(gl.minimum(piece.left, piece_size), CHUNK)
    work = tokens, results, ready, free, piece, chunks, row
    scan, sources = (
        (starts, outputs, prepared, piece_size, sequences),
        (prepared[0], prepared[1], v),
    )
    if SPEC.scanners == 2:
        gl.warp_specialize(
            [
                (scan_chunks, (work, scan, constexpr(SPEC), BORDER_ROWS, constexpr(0))),
                (scan_chunks, (work, scan, constexpr(SPEC), BORDER_ROWS, constexpr(1))),
                (prepare_chunks, (work, numbers, sources, constexpr(SPEC), constexpr(0))),
            ],
            [4, 4],
            [SCANNER_REGISTERS, PREPARER_REGISTERS],
        )
    elif SPEC.preparers == 2:
        gl.warp_specialize(
            [
                (scan_chunks, (work, scan, constexpr(SPEC), BORDER_ROWS, constexpr(0))),
                (prepare_chunks, (work, numbers, sources, constexpr(SPEC), constexpr(0))),
                (prepare_chunks, (work, numbers, sources, constexpr(SPEC), constexpr(1))),
            ],
            [4, 4],
            [PREPARER_REGISTERS, PREPARER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (scan_chunks, (work, scan, constexpr(SPEC), BORDER_ROWS, constexpr(0))),
                (prepare_chunks, (work, numbers, sources, constexpr(SPEC), constexpr(0))),
            ],
            [4],
            [256],
        )
