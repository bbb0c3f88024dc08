"""The mean pass, second step: carry the state through the chunks, or its gradient back.

Everything is transposed, to [values, keys] or [values, tokens]. The state and all that follows from
it are then the left operands of their products, which stay in registers; the right operands go
straight from global to shared memory. The state is a tuple of tiles along the keys.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import (
    CHUNK,
    Chunk,
    chunk_ahead,
    chunk_of,
    find_cut,
    find_piece,
    find_record,
)
from memlayers.ops.kernels.forgetting import far_border
from memlayers.ops.kernels.mean_prepare import READ, WRITE
from memlayers.ops.kernels.products import dot, operand
from memlayers.ops.kernels.tiles import (
    TABLE_ROWS,
    kernel,
    load_channel_row,
    load_keys,
    load_row,
    load_values,
    matrix_tile,
    only_if,
    prefetch_entry,
    prefetch_tokens,
    square_of,
    state_tile,
    store_values,
    table_row,
    transposed,
)
from memlayers.ops.kernels.triangular import times_solve


@triton.jit
def public_tile(
    x: tensor, entry: tensor, row: tensor, column: tensor, SPEC: constexpr
) -> tuple[tensor, tensor]:
    """`state_tile`, of a state as users hold it, [keys, values]."""
    return matrix_tile(
        x, entry, column, row, SPEC.key_dim, SPEC.value_dim, SPEC.key_tile, SPEC.value_tile
    )


@triton.jit
def scaled(x: tensor, scales: tensor, chunk: Chunk, ROW: constexpr, SPEC: constexpr) -> tensor:
    """Apply each token's read or write scale, unless the keys already hold it."""
    if SPEC.diagonal:
        return x
    else:
        return x * load_row(scales, chunk, ROW)[None, :]


@triton.jit
def load_across(scales: tensor, chunk: Chunk, SPEC: constexpr) -> tl.tuple:
    """The decay of each tile of the state over the chunk."""
    across = ()
    for i in tl.static_range(SPEC.key_tiles):
        if SPEC.diagonal:
            across = across + (load_channel_row(scales, chunk, i * SPEC.key_tile, SPEC)[None, :],)
        else:
            across = across + (tl.load(table_row(scales, chunk, READ) + CHUNK - 1),)
    return across


@triton.jit
def step_forward(
    state: tl.tuple,
    prepared: tl.tuple,
    v: tensor,
    y_out: tensor,
    errors_out: tensor,
    chunk: Chunk,
    row: tensor,
    given: Chunk,
    SPEC: constexpr,
) -> tl.tuple:
    q, k, writes, scores, solves, scales, remainder = prepared
    GROUP: constexpr = 1 if SPEC.diagonal else SPEC.group
    across = load_across(scales, chunk, SPEC)
    recalled, read, keys = None, None, ()
    for i in tl.static_range(SPEC.key_tiles):
        if SPEC.erase or writes is None:
            keys = keys + (load_keys(k, chunk, i * SPEC.key_tile, SPEC, GROUP),)
        if SPEC.erase:
            recalled = dot(state[i], tl.trans(keys[i]), recalled, SPEC)
        if y_out is not None:
            queries = load_keys(q, chunk, i * SPEC.key_tile, SPEC, GROUP)
            read = dot(state[i], tl.trans(queries), read, SPEC)

    errors = tl.trans(load_values(v, given, row, SPEC))
    if SPEC.erase:
        errors = errors - scaled(recalled, scales, chunk, READ, SPEC)
    if y_out is not None:
        read = scaled(read, scales, chunk, READ, SPEC)
        read = dot(errors, tl.trans(tl.load(square_of(scores, chunk))), read, SPEC)
        store_values(y_out, chunk, row, transposed(read, y_out), SPEC)
    if SPEC.erase:
        errors = times_solve(errors, tl.trans(tl.load(square_of(solves, chunk))), SPEC)
    if errors_out is not None:
        store_values(errors_out, chunk, row, transposed(errors, errors_out), SPEC)

    errors = scaled(errors, scales, chunk, WRITE, SPEC)
    updated = ()
    for i in tl.static_range(SPEC.key_tiles):
        w = keys[i] if writes is None else load_keys(writes, chunk, i * SPEC.key_tile, SPEC)
        kept = state[i] * across[i]
        if remainder is not None:
            kept = dot(errors, load_keys(remainder, chunk, i * SPEC.key_tile, SPEC), kept, SPEC)
        updated = updated + (dot(errors, w, kept, SPEC, SPLIT=SPEC.erase),)
    return updated


@triton.jit
def step_backward(
    dstate: tl.tuple,
    prepared: tl.tuple,
    dy: tensor,
    derrors: tensor,
    dv_out: tensor,
    chunk: Chunk,
    row: tensor,
    given: Chunk,
    SPEC: constexpr,
) -> tl.tuple:
    q, k, writes, scores, solves, scales, _ = prepared
    GROUP: constexpr = 1 if SPEC.diagonal else SPEC.group
    across = load_across(scales, chunk, SPEC)
    dv, keys = None, ()
    for i in tl.static_range(SPEC.key_tiles):
        if SPEC.erase or writes is None:
            keys = keys + (load_keys(k, chunk, i * SPEC.key_tile, SPEC, GROUP),)
        w = keys[i] if writes is None else load_keys(writes, chunk, i * SPEC.key_tile, SPEC)
        dv = dot(dstate[i], tl.trans(w), dv, SPEC)

    dv = scaled(dv, scales, chunk, WRITE, SPEC)
    if derrors is not None:
        dv += tl.trans(load_values(derrors, given, row, SPEC))
    if SPEC.erase:
        dv = times_solve(dv, tl.load(square_of(solves, chunk)), SPEC)
    dread = tl.trans(load_values(dy, given, row, SPEC))
    dv = dot(dread, tl.load(square_of(scores, chunk)), dv, SPEC)
    if dv_out is not None:
        store_values(dv_out, chunk, row, transposed(dv, dv_out), SPEC)

    dread = scaled(dread, scales, chunk, READ, SPEC)
    drecalled = scaled(-dv, scales, chunk, READ, SPEC)
    updated = ()
    for i in tl.static_range(SPEC.key_tiles):
        tile = dstate[i] * across[i]
        tile = dot(dread, load_keys(q, chunk, i * SPEC.key_tile, SPEC, GROUP), tile, SPEC)
        if SPEC.erase:
            tile = dot(drecalled, keys[i], tile, SPEC)
        updated = updated + (tile,)
    return updated


@triton.jit
def prefetch_step(prepared: tl.tuple, source: tensor, chunk: Chunk, SPEC: constexpr) -> None:
    q, k, writes, scores, solves, scales, remainder = prepared
    GROUP: constexpr = 1 if SPEC.diagonal else SPEC.group
    prefetch_tokens(q, chunk, SPEC.key_dim, SPEC, GROUP)
    prefetch_tokens(k, chunk, SPEC.key_dim, SPEC, GROUP)
    prefetch_tokens(writes, chunk, SPEC.key_dim, SPEC)
    prefetch_tokens(remainder, chunk, SPEC.key_dim, SPEC)
    prefetch_tokens(source, chunk, SPEC.value_dim, SPEC)
    prefetch_entry(scores, chunk, CHUNK * CHUNK)
    prefetch_entry(solves, chunk, CHUNK * CHUNK)
    prefetch_entry(scales, chunk, SPEC.key_dim if SPEC.diagonal else TABLE_ROWS * CHUNK)


@kernel
def mean_scan(
    prepared: tl.tuple,
    source: tensor,
    derrors: tensor,
    initial: tensor,
    borders: tensor,
    skips: tensor,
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
) -> None:
    """Scan one piece for one tile of the values: from v to y, or BACKWARD from dy to dv.

    With no `out`, summarise the piece instead. A piece maps a state M to F M + M₀, and `borders`
    takes M₀ and F, at the token where the piece ends. F is found as more value channels, which
    start as the identity and are given no values. A sequence's first piece starts from its true
    state. `skips` comes from `find_tails`.
    """
    SUMMARY: constexpr = out is None
    ROWS: constexpr = SPEC.summary_rows if SUMMARY else SPEC.value_rows
    program = tl.program_id(0) // (ROWS // SPEC.value_tile)
    row = tl.program_id(0) % (ROWS // SPEC.value_tile) * SPEC.value_tile
    if SUMMARY:
        piece = find_cut(program, piece_size, cu_seqlens, sequences, length, SPEC, BACKWARD)
    else:
        piece = find_piece(program, piece_size, cu_seqlens, sequences, length, SPEC)
    has_values = row < SPEC.value_rows
    if BACKWARD:
        first, last = piece.left <= piece_size, piece.index == 0
    else:
        first, last = piece.index == 0, piece.left <= piece_size
    if (piece.left < 0) | (SUMMARY & first & ~has_values):
        return
    entry = piece.sequence * SPEC.heads + piece.head
    border = piece.token // piece_size * SPEC.heads + piece.head

    state = ()
    for i in tl.static_range(SPEC.key_tiles):
        if SUMMARY:
            rows = row - SPEC.value_rows + tl.arange(0, SPEC.value_tile)
            columns = i * SPEC.key_tile + tl.arange(0, SPEC.key_tile)
            tile = (rows[:, None] == columns[None, :]).to(tl.float32)
        else:
            incoming = border + SPEC.heads * BACKWARD
            at, mask = state_tile(
                borders, incoming, row, i * SPEC.key_tile, SPEC.summary_rows, SPEC
            )
            tile = tl.load(at, only_if(~first, mask), other=0.0)
        if initial is not None:
            at, mask = public_tile(initial, entry, row, i * SPEC.key_tile, SPEC)
            tile += tl.trans(tl.load(at, only_if(first & has_values, mask), other=0.0))
        state = state + (tile,)

    chunks = tl.cdiv(tl.minimum(piece.left, piece_size), CHUNK)
    skipped = 0
    if skips is not None:
        skipped = tl.load(skips + far_border(piece, piece_size, SPEC, BACKWARD))
    for step in range(skipped, chunks):
        index = chunks - 1 - step if BACKWARD else step
        chunk = chunk_of(piece, index, SPEC)
        if SPEC.prefetch:
            ahead = chunk_ahead(piece, index - 1 if BACKWARD else index + 1, SPEC)
            prefetch_step(prepared, source, ahead, SPEC)
        if history_out is not None:
            record, due = find_record(piece, index, sequences, SPEC, BACKWARD, initial is not None)
            for i in tl.static_range(SPEC.key_tiles):
                kept, inside = state_tile(
                    history_out, record, row, i * SPEC.key_tile, SPEC.value_dim, SPEC
                )
                tl.store(kept, operand(state[i], SPEC), only_if(due, inside))
        given = chunk
        if SUMMARY:  # the rows that make up F are given no values
            given = Chunk(chunk.head, chunk.token, chunk.left * has_values, chunk.entry)
        if BACKWARD:
            state = step_backward(state, prepared, source, derrors, out, chunk, row, given, SPEC)
        else:
            state = step_forward(state, prepared, source, out, errors_out, chunk, row, given, SPEC)

    for i in tl.static_range(SPEC.key_tiles):
        if SUMMARY:
            outgoing = far_border(piece, piece_size, SPEC, BACKWARD)
            at, mask = state_tile(
                borders, outgoing, row, i * SPEC.key_tile, SPEC.summary_rows, SPEC
            )
            tl.store(at, state[i], mask)
        elif final_out is not None:
            at, mask = public_tile(final_out, entry, row, i * SPEC.key_tile, SPEC)
            tl.store(at, tl.trans(state[i]), only_if(last, mask))


@kernel
def join_pieces(
    borders: tensor,
    skips: tensor,
    piece_size: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SCAN: constexpr,
    BACKWARD: constexpr,
) -> None:
    """Turn each border's M₀ into its true state, F M + M₀, in the order of the scan.

    Rounded once, a slow decay in F would be wrong the same way at every border.
    """
    HEIGHT: constexpr = SCAN.summary_rows
    program = tl.program_id(0) // SPEC.value_tiles
    row = tl.program_id(0) % SPEC.value_tiles * SPEC.value_tile
    sequence = find_cut(program, piece_size, cu_seqlens, sequences, length, SPEC, False)
    count = (sequence.left - 1) // piece_size
    if (sequence.index != 0) | (count < 2):
        return
    border = (
        sequence.token // piece_size + (count if BACKWARD else 1)
    ) * SPEC.heads + sequence.head
    if skips is not None:  # if every piece forgets, each F is nothing
        fewest = piece_size
        for start in range(1, count, CHUNK):
            later = start + tl.arange(0, CHUNK)
            at = skips + border + later * (-SPEC.heads if BACKWARD else SPEC.heads)
            fewest = tl.minimum(fewest, tl.min(tl.load(at, later < count, other=1)))
        if fewest > 0:
            return
    state = ()
    for i in tl.static_range(SPEC.key_tiles):
        at, mask = state_tile(borders, border, row, i * SPEC.key_tile, HEIGHT, SPEC)
        state = state + (tl.load(at, mask, other=0.0),)
    for _ in range(1, count):
        border += -SPEC.heads if BACKWARD else SPEC.heads
        joined = ()
        for j in tl.static_range(SPEC.key_tiles):
            tile = None
            for i in tl.static_range(SPEC.key_tiles):
                first = SCAN.value_rows + i * SPEC.key_tile
                transition, inside = state_tile(
                    borders, border, first, j * SPEC.key_tile, HEIGHT, SPEC
                )
                tile = dot(state[i], tl.load(transition, inside, other=0.0), tile, SPEC, SPLIT=True)
            own, valid = state_tile(borders, border, row, j * SPEC.key_tile, HEIGHT, SPEC)
            joined = joined + (tile + tl.load(own, valid, other=0.0),)
            tl.store(own, joined[j], valid)
        state = joined
