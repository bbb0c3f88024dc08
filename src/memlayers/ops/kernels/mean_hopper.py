"""`mean_scan` for Hopper, in Gluon, for bfloat16 inputs. Summaries stay with the portable kernel.

The mathematics is the same. A step has three phases: it multiplies the state by some key-space
operands, works on [values, tokens] tiles, and adds a product with others to the state. Each phase's
buffers are refilled as soon as it ends, so every copy has most of a step to arrive, and one set of
buffers is enough. The state and the key-space buffers are tuples, with a tile for some of the keys.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from memlayers.ops.kernels.chunks import (
    CHUNK,
    Chunk,
    Piece,
    chunk_ahead,
    chunk_of,
    find_piece,
    find_record,
)
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    VECTOR,
    by_column,
    copy_in,
    copy_square,
    copy_table,
    finish,
    finish_all,
    grid,
    keys_at,
    last_of,
    left,
    packed,
    product,
    publish,
    start,
    store_turned,
    tile_at,
    tokens_at,
    turned,
    unpublished,
    widened,
)
from memlayers.ops.kernels.mean_prepare import READ, WRITE
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import SIZES, TABLE_ROWS

NARROW = constexpr(product(4, CHUNK.value))


@gluon.jit
def values_at(x: tensor, chunk: Chunk, row: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    return tokens_at(x, chunk, row, SPEC.heads, 1, SPEC.value_dim, SPEC.value_tile)


@gluon.jit
def key_buffers(STAGES: constexpr, SPEC: constexpr) -> tl.tuple:
    buffers = ()
    for _ in gl.static_range(SPEC.key_tiles):
        buffer = gl.allocate_shared_memory(gl.bfloat16, [STAGES, CHUNK, SPEC.key_tile], OPERAND)
        buffers = buffers + (buffer,)
    return buffers


@gluon.jit
def at_stage(buffers: tl.tuple, stage: tensor) -> tl.tuple:
    return [buffer.index(stage) for buffer in buffers]


@gluon.jit
def all_turned(buffers: tl.tuple) -> tl.tuple:
    return [turned(buffer) for buffer in buffers]


@gluon.jit
def copy_keys(
    buffers: tl.tuple, x: tensor, chunk: Chunk, SPEC: constexpr, SHARED_BY: constexpr = 1
) -> None:
    for i in gl.static_range(SPEC.key_tiles):
        copy_in(buffers[i], keys_at(x, chunk, SPEC, SHARED_BY, i * SPEC.key_tile))


@gluon.jit
def refill(
    copies: tl.tuple, row: tensor, SPEC: constexpr, BACKWARD: constexpr, PHASE: constexpr
) -> None:
    """Start copying in what one phase reads. Keys that are also w take turns in two buffers."""
    buffers, stage, sources, chunk = copies
    queries, keys, w, values, squares, table, w_low = buffers
    q, k, writes, scores, solves, scales, remainder, source = sources
    GROUP: constexpr = 1 if SPEC.diagonal else SPEC.group
    KEYS_WRITE: constexpr = SPEC.erase and writes is None
    if PHASE == 1:
        copy_in(values, values_at(source, chunk, row, SPEC))
        copy_square(squares[0], scores, chunk)
        if SPEC.erase:
            copy_square(squares[1], solves, chunk)
        copy_table(table, scales, chunk, SPEC.key_dim if SPEC.diagonal else TABLE_ROWS * CHUNK)
    elif (PHASE == 2) == BACKWARD:
        copy_keys(queries, q, chunk, SPEC, GROUP)
        if SPEC.erase and not KEYS_WRITE:
            copy_keys(at_stage(keys, 0), k, chunk, SPEC, GROUP)
    elif writes is not None:
        copy_keys(w, writes, chunk, SPEC)
        if remainder is not None:
            copy_keys(w_low, remainder, chunk, SPEC)
    elif not KEYS_WRITE:
        copy_keys(w, k, chunk, SPEC, GROUP)
    if KEYS_WRITE and PHASE == 0:
        copy_keys(at_stage(keys, stage), k, chunk, SPEC, GROUP)
    async_copy.commit_group()


@gluon.jit
def scaled(x: tensor, table: tensor, ROW: constexpr, SPEC: constexpr) -> tensor:
    return x if SPEC.diagonal else x * by_column(table, ROW, NARROW)


@gluon.jit
def decayed(state: tl.tuple, table: tensor, SPEC: constexpr) -> tl.tuple:
    WIDE: constexpr = product(4, SPEC.key_tile)
    tiles = ()
    for i in gl.static_range(SPEC.key_tiles):
        if SPEC.diagonal:
            decay = table.slice(i * SPEC.key_tile, SPEC.key_tile).load(gl.SliceLayout(0, WIDE))
            tiles = tiles + (state[i] * decay[None, :],)
        else:
            tiles = tiles + (state[i] * last_of(table, READ, WIDE),)
    return tiles


@gluon.jit
def fit_rows(x: tensor) -> tuple[tensor, tensor]:
    """`triangular.fit_rows`."""
    largest = gl.maximum(gl.max(gl.abs(x), 1), 1e-30)[:, None]
    return left(packed(x * (1.0 / largest), gl.float16), NARROW, gl.float16), largest


@gluon.jit
def record(
    history_out: tensor, state: tl.tuple, where: tl.tuple, row: tensor, SPEC: constexpr
) -> None:
    """Store the state from shared memory, a few rows at a time to spare registers."""
    if history_out is not None:
        first = history_out + (where[0] * SPEC.value_dim + row) * SPEC.key_dim
        height = gl.where(where[1], SPEC.value_dim - row, 0)
        for i in gl.static_range(SPEC.key_tiles):
            for top in gl.static_range(0, SPEC.value_tile, 16):
                at, mask = tile_at(
                    first + top * SPEC.key_dim + i * SPEC.key_tile,
                    height - top,
                    SPEC.key_dim - i * SPEC.key_tile,
                    SPEC.key_dim,
                    16,
                    SPEC.key_tile,
                )
                gl.store(at, state[i].slice(top, 16).load(at.type.layout), mask)


@gluon.jit
def step(
    state: tl.tuple,
    ready: tl.tuple,
    copies: tl.tuple,
    outputs: tl.tuple,
    where: tl.tuple,
    chunk: Chunk,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    COPYING: constexpr,
) -> tl.tuple:
    """Take the state through one chunk. `copies` is for `refill`, if these warps are COPYING.

    `ready` ends with what rounding took off w, if there is any.
    """
    queries, k, w, values, scores, solve, table = ready[:7]
    out, errors_out, history_out, _ = outputs
    WIDE: constexpr = product(4, SPEC.key_tile)
    zero = gl.zeros([SPEC.value_tile, CHUNK], gl.float32, NARROW)

    rounded = [unpublished(tile) for tile in state]
    publish()
    if COPYING:
        async_copy.wait_group(2)
    result = start(zero, rounded, all_turned(w if BACKWARD else k if SPEC.erase else queries))
    record(history_out, rounded, where, row, SPEC)
    result = finish(result, rounded)
    if COPYING:
        async_copy.wait_group(1)
    if not BACKWARD:
        errors = turned(values).load(NARROW)
        if SPEC.erase:
            # One float32 tile at a time: beside a state of 256 keys, two would spill.
            errors = widened(errors) - scaled(result, table, READ, SPEC)
            if SPEC.key_tile < 256:
                result = start(zero, rounded, all_turned(queries))
            fitted, largest = fit_rows(errors)
            errors = packed(errors)
            if SPEC.key_tile == 256:
                result = start(zero, rounded, all_turned(queries))
            result = finish(result, rounded)
    if COPYING:
        refill(copies, row, SPEC, BACKWARD, 0)

    if BACKWARD:
        result = scaled(result, table, WRITE, SPEC)
        if SPEC.erase:
            fitted, largest = fit_rows(result)
            result = finish(start(zero, (fitted,), (solve,)), (fitted,)) * largest
        result = finish(start(result, (turned(values),), (scores,), False), (values,))
        lefts = (left(scaled(widened(turned(values).load(NARROW)), table, READ, SPEC), WIDE),)
        rights = (queries,)
        if SPEC.erase:
            lefts, rights = lefts + (left(scaled(-result, table, READ, SPEC), WIDE),), (queries, k)
    else:
        lefts = (left(errors, NARROW),)
        result = start(scaled(result, table, READ, SPEC), lefts, (turned(scores),), False)
        result = packed(finish(result, lefts))
        if SPEC.erase:
            errors = finish(start(zero, (fitted,), (turned(solve),)), (fitted,)) * largest
            high, low = two_parts(scaled(errors, table, WRITE, SPEC))
            lefts, rights = (left(low, WIDE), left(high, WIDE)), (w, w)
            if len(ready) == 8:
                lefts, rights = lefts + (lefts[1],), rights + (ready[7],)  # type: ignore[misc]
            if errors_out is not None:
                errors = packed(errors)
        else:
            lefts, rights = (left(scaled(widened(errors), table, WRITE, SPEC), WIDE),), (w,)
    state = decayed(state, table, SPEC)
    if COPYING:
        refill(copies, row, SPEC, BACKWARD, 1)
        async_copy.wait_group(2)

    pending = ()
    for i in gl.static_range(SPEC.key_tiles):
        pending = pending + (start(state[i], lefts, [x[i] for x in rights], False),)
    store_turned(values_at(out, chunk, row, SPEC), result)
    if errors_out is not None:
        store_turned(values_at(errors_out, chunk, row, SPEC), errors)
    state = finish_all(pending, lefts)
    if COPYING:
        refill(copies, row, SPEC, BACKWARD, 2)
    return state


@gluon.jit
def state_grid(TILE: constexpr, SPEC: constexpr) -> tuple[tensor, tensor]:
    rows, columns = grid(SPEC.value_tile, SPEC.key_tile, product(4, SPEC.key_tile))
    return rows, columns + TILE * SPEC.key_tile


@gluon.jit
def public_at(
    x: tensor, piece: Piece, row: tensor, TILE: constexpr, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """`mean_scan.public_tile`."""
    rows, columns = state_grid(TILE, SPEC)
    first = x + (piece.sequence * SPEC.heads + piece.head) * (SPEC.key_dim * SPEC.value_dim) + row
    inside = (row + rows < SPEC.value_dim) & (columns < SPEC.key_dim)
    return first + (columns * SPEC.value_dim + rows), inside


@gluon.jit
def first_state(
    starts: tl.tuple,
    piece: Piece,
    piece_size: tensor,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    BORDER_ROWS: constexpr,
) -> tl.tuple:
    """`starts` holds the sequences' own states, if any, and those at the borders of pieces."""
    initial, borders = starts
    state = ()
    for i in gl.static_range(SPEC.key_tiles):
        tile = gl.zeros([SPEC.value_tile, SPEC.key_tile], gl.float32, product(4, SPEC.key_tile))
        if piece.left > piece_size if BACKWARD else piece.index > 0:
            rows, columns = state_grid(i, SPEC)
            border = (piece.token // piece_size + BACKWARD) * SPEC.heads + piece.head
            first = borders + (border * BORDER_ROWS + row) * SPEC.key_dim
            inside = (row + rows < SPEC.value_dim) & (columns < SPEC.key_dim)
            tile = gl.load(first + (rows * SPEC.key_dim + columns), inside, 0.0)
        elif initial is not None:
            at, mask = public_at(initial, piece, row, i, SPEC)
            tile = gl.load(at, mask, 0.0).to(gl.float32)
        state = state + (tile,)
    return state


@gluon.jit
def keep_last_state(
    out: tensor,
    state: tl.tuple,
    piece: Piece,
    piece_size: tensor,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> None:
    if out is not None:
        due = piece.index == 0 if BACKWARD else piece.left <= piece_size
        for i in gl.static_range(SPEC.key_tiles):
            at, mask = public_at(out, piece, row, i, SPEC)
            gl.store(at, state[i], mask & due)


@gluon.jit(do_not_specialize=SIZES)
def mean_scan(
    prepared: tl.tuple,
    source: tensor,
    starts: tl.tuple,
    outputs: tl.tuple,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    BORDER_ROWS: constexpr,
) -> None:
    KEYS_WRITE: constexpr = SPEC.erase and prepared[2] is None
    program = gl.program_id(0) // SPEC.value_tiles
    row = gl.program_id(0) % SPEC.value_tiles * SPEC.value_tile
    piece = find_piece(program, piece_size, cu_seqlens, sequences, length, SPEC)
    if piece.left < 0:
        return
    chunks = gl.cdiv(gl.minimum(piece.left, piece_size), CHUNK)

    queries, keys = at_stage(key_buffers(1, SPEC), 0), key_buffers(1 + KEYS_WRITE, SPEC)
    writes, remainder = at_stage(key_buffers(1, SPEC), 0), at_stage(key_buffers(1, SPEC), 0)
    values = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SPEC.value_tile], OPERAND)
    scores = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], OPERAND)
    solve = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], OPERAND)
    table = gl.allocate_shared_memory(gl.float32, [TABLE_ROWS * CHUNK], VECTOR)
    buffers = queries, keys, writes, values, (scores, solve), table, remainder
    sources = prepared + (source,)
    opening = chunk_ahead(piece, chunks - 1 if BACKWARD else chunks * 0, SPEC)
    for phase in gl.static_range(3):
        refill((buffers, 0, sources, opening), row, SPEC, BACKWARD, phase)

    state = first_state(starts, piece, piece_size, row, SPEC, BACKWARD, BORDER_ROWS)
    for done in tl.range(chunks, disable_licm=True):
        index = chunks - 1 - done if BACKWARD else done
        k = at_stage(keys, done % 2 * KEYS_WRITE)
        ready = queries, k, k if KEYS_WRITE else writes, values, scores, solve, table
        if prepared[6] is not None:
            ready = ready + (remainder,)  # type: ignore[assignment]
        ahead = chunk_ahead(piece, index - 1 if BACKWARD else index + 1, SPEC)
        copies, chunk = (buffers, 1 - done % 2, sources, ahead), chunk_of(piece, index, SPEC)
        where = find_record(piece, index, sequences, SPEC, BACKWARD, starts[0] is not None)
        state = step(state, ready, copies, outputs, where, chunk, row, SPEC, BACKWARD, COPYING=True)
    async_copy.wait_group(0)
    keep_last_state(outputs[3], state, piece, piece_size, row, SPEC, BACKWARD)
