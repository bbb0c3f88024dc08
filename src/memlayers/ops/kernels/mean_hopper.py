"""`mean_scan` for Hopper, in Gluon, for bfloat16 inputs. Summaries stay with the portable kernel.

The mathematics is the same. A step has three phases: it multiplies the state by some key-space
operands, works on [values, tokens] tiles, and adds a product with others to the state. Each phase's
buffers are refilled as soon as it ends, so every copy has most of a step to arrive, and one set of
buffers is enough.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from memlayers.ops.kernels.chunks import CHUNK, Chunk, chunk_ahead, find_piece
from memlayers.ops.kernels.gluon_tiles import (
    OPERAND,
    VECTOR,
    by_column,
    coalesced,
    copy_in,
    copy_square,
    copy_table,
    finish,
    grid,
    keys_at,
    last_of,
    left,
    product,
    shared,
    start,
    store_turned,
    tokens_at,
    turned,
)
from memlayers.ops.kernels.mean_prepare import READ, WRITE
from memlayers.ops.kernels.products import two_parts
from memlayers.ops.kernels.tiles import SIZES, TABLE_ROWS

NARROW = constexpr(product(4, CHUNK.value))


@gluon.jit
def values_at(x: tensor, chunk: Chunk, row: tensor, SPEC: constexpr) -> tuple[tensor, tensor]:
    return tokens_at(x, chunk, row, SPEC.heads, 1, SPEC.value_dim, SPEC.value_tile)


@gluon.jit
def refill(
    buffers: tl.tuple,
    stage: tensor,
    sources: tl.tuple,
    chunk: Chunk,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    PHASE: constexpr,
) -> None:
    """Start copying in what one phase reads. Keys that are also w take turns in two buffers."""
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
        copy_in(queries, keys_at(q, chunk, SPEC, GROUP))
        if SPEC.erase and not KEYS_WRITE:
            copy_in(keys.index(0), keys_at(k, chunk, SPEC, GROUP))
    elif writes is not None:
        copy_in(w, keys_at(writes, chunk, SPEC))
        if remainder is not None:
            copy_in(w_low, keys_at(remainder, chunk, SPEC))
    elif not KEYS_WRITE:
        copy_in(w, keys_at(k, chunk, SPEC, GROUP))
    if KEYS_WRITE and PHASE == 0:
        copy_in(keys.index(stage), keys_at(k, chunk, SPEC, GROUP))
    async_copy.commit_group()


@gluon.jit
def scaled(x: tensor, table: tensor, ROW: constexpr, SPEC: constexpr) -> tensor:
    return x if SPEC.diagonal else x * by_column(table, ROW, NARROW)


@gluon.jit
def decayed(state: tensor, table: tensor, SPEC: constexpr) -> tensor:
    if SPEC.diagonal:
        return (
            state
            * table.slice(0, SPEC.key_tile).load(gl.SliceLayout(0, state.type.layout))[None, :]
        )
    else:
        return state * last_of(table, READ, constexpr(state.type.layout))


@gluon.jit
def fit_rows(x: tensor) -> tuple[tensor, tensor]:
    """`triangular.fit_rows`."""
    largest = gl.maximum(gl.max(gl.abs(x), 1), 1e-30)[:, None]
    return left(x * (1.0 / largest), NARROW, gl.float16), largest


@gluon.jit
def record(history_out: tensor, state: tensor, chunk: Chunk, row: tensor, SPEC: constexpr) -> None:
    """Store the state from shared memory, a few rows at a time to spare registers."""
    if history_out is not None:
        LAYOUT: constexpr = coalesced(4, SPEC.key_tile)
        rows, columns = grid(16, SPEC.key_tile, LAYOUT)
        first = history_out + (chunk.entry * SPEC.value_dim + row) * SPEC.key_dim
        for top in gl.static_range(0, SPEC.value_tile, 16):
            mask = (rows < SPEC.value_dim - row - top) & (columns < SPEC.key_dim)
            gl.store(
                first + ((rows + top) * SPEC.key_dim + columns),
                state.slice(top, 16).load(LAYOUT),
                mask,
            )


@gluon.jit(do_not_specialize=SIZES)
def mean_scan(
    prepared: tl.tuple,
    source: tensor,
    derrors: tensor,
    initial: tensor,
    borders: tensor,
    out: tensor,
    errors_out: tensor,
    history_out: tensor,
    final_out: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    BORDER_ROWS: constexpr,
) -> None:
    WIDE: constexpr = product(4, SPEC.key_tile)
    KEYS_WRITE: constexpr = SPEC.erase and prepared[2] is None
    row = gl.program_id(0) % SPEC.value_tiles * SPEC.value_tile
    piece = find_piece(
        gl.program_id(0) // SPEC.value_tiles, piece_size, cu_seqlens, sequences, length, SPEC
    )
    if piece.left < 0:
        return
    begins, ends = piece.index == 0, piece.left <= piece_size
    first, last = (ends, begins) if BACKWARD else (begins, ends)
    chunks = gl.cdiv(gl.minimum(piece.left, piece_size), CHUNK)

    queries = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SPEC.key_tile], OPERAND)
    keys = gl.allocate_shared_memory(gl.bfloat16, [1 + KEYS_WRITE, CHUNK, SPEC.key_tile], OPERAND)
    writes = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SPEC.key_tile], OPERAND)
    remainder = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SPEC.key_tile], OPERAND)
    values = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, SPEC.value_tile], OPERAND)
    scores = gl.allocate_shared_memory(gl.bfloat16, [CHUNK, CHUNK], OPERAND)
    solve = gl.allocate_shared_memory(gl.float16, [CHUNK, CHUNK], OPERAND)
    table = gl.allocate_shared_memory(gl.float32, [TABLE_ROWS * CHUNK], VECTOR)
    buffers, sources = (
        (queries, keys, writes, values, (scores, solve), table, remainder),
        prepared + (source,),
    )
    opening = chunk_ahead(piece, chunks - 1 if BACKWARD else chunks * 0, SPEC)
    for phase in gl.static_range(3):
        refill(buffers, 0, sources, opening, row, SPEC, BACKWARD, phase)

    rows, columns = grid(SPEC.value_tile, SPEC.key_tile, WIDE)
    inside = (row + rows < SPEC.value_dim) & (columns < SPEC.key_dim)
    public = (piece.sequence * SPEC.heads + piece.head) * (SPEC.key_dim * SPEC.value_dim) + row
    state = gl.zeros([SPEC.value_tile, SPEC.key_tile], gl.float32, WIDE)
    if not first:
        border = (piece.token // piece_size + BACKWARD) * SPEC.heads + piece.head
        state = gl.load(
            borders + (border * BORDER_ROWS + row) * SPEC.key_dim + (rows * SPEC.key_dim + columns),
            inside,
            0.0,
        )
    elif initial is not None:
        state = gl.load(initial + public + (columns * SPEC.value_dim + rows), inside, 0.0).to(
            gl.float32
        )

    zero = gl.zeros([SPEC.value_tile, CHUNK], gl.float32, NARROW)
    for step in tl.range(chunks, disable_licm=True):
        index = chunks - 1 - step if BACKWARD else step
        chunk = chunk_ahead(piece, index, SPEC)
        ahead = chunk_ahead(piece, index - 1 if BACKWARD else index + 1, SPEC)
        k = keys.index(step % 2 * KEYS_WRITE)
        w = k if KEYS_WRITE else writes

        rounded = shared(state)
        async_copy.wait_group(2)
        result = start(zero, (rounded,), (turned(w if BACKWARD else k if SPEC.erase else queries),))
        record(history_out, rounded, chunk, row, SPEC)
        result = finish(result, (rounded,))
        async_copy.wait_group(1)
        if not BACKWARD:
            errors = turned(values).load(NARROW)
            if SPEC.erase:
                # One float32 tile at a time: beside a state of 256 keys, two would spill.
                errors -= scaled(result, table, READ, SPEC)
                fitted, largest = fit_rows(errors)
                errors = errors.to(gl.bfloat16)
                result = finish(start(zero, (rounded,), (turned(queries),)), (rounded,))
        refill(buffers, 1 - step % 2, sources, ahead, row, SPEC, BACKWARD, 0)

        if BACKWARD:
            result = scaled(result, table, WRITE, SPEC)
            if SPEC.erase:
                fitted, largest = fit_rows(result)
                result = finish(start(zero, (fitted,), (solve,)), (fitted,)) * largest
            result = finish(start(result, (turned(values),), (scores,), False), (values,))
            lefts = (left(scaled(turned(values).load(NARROW), table, READ, SPEC), WIDE),)
            rights = (queries,)
            if SPEC.erase:
                lefts, rights = (
                    lefts + (left(scaled(-result, table, READ, SPEC), WIDE),),
                    (queries, k),
                )
        else:
            lefts = (left(errors, NARROW),)
            result = start(scaled(result, table, READ, SPEC), lefts, (turned(scores),), False)
            result = finish(result, lefts).to(gl.bfloat16)
            if SPEC.erase:
                errors = finish(start(zero, (fitted,), (turned(solve),)), (fitted,)) * largest
                high, low = two_parts(scaled(errors, table, WRITE, SPEC))
                lefts, rights = (left(low, WIDE), left(high, WIDE)), (w, w)
                if prepared[6] is not None:
                    lefts, rights = lefts + (lefts[1],), rights + (remainder,)  # type: ignore[misc]
                errors = errors.to(gl.bfloat16)
            else:
                lefts, rights = (left(scaled(errors, table, WRITE, SPEC), WIDE),), (w,)
        state = decayed(state, table, SPEC)
        refill(buffers, 0, sources, ahead, row, SPEC, BACKWARD, 1)

        async_copy.wait_group(2)
        pending = start(state, lefts, rights, False)
        store_turned(values_at(out, chunk, row, SPEC), result)
        if errors_out is not None:
            store_turned(values_at(errors_out, chunk, row, SPEC), errors)
        state = finish(pending, lefts)
        refill(buffers, 0, sources, ahead, row, SPEC, BACKWARD, 2)
    async_copy.wait_group(0)
    if final_out is not None:
        gl.store(final_out + public + (columns * SPEC.value_dim + rows), state, inside & last)
