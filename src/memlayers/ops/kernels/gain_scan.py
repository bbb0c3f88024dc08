"""The gain pass: carry the covariance P through the chunks, or its gradient Λ back.

Tiles are transposed, to [channels, tokens], so that the matrix is the left operand of its products.
A matrix of one tile stays in registers. A larger one is streamed, tile by tile, through a buffer
that stays in the L2 cache, and so are the [channels, tokens] tiles that outlive their loop.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import Decay, add_scores, channel_decay, mix, scalar_decay, squared
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    chunk_of,
    diagonal_of,
    dot,
    find_piece,
    kernel,
    load_keys,
    load_numbers,
    lower,
    matrix_tile,
    operand,
    square_of,
    store_keys,
    store_numbers,
    transposed,
    with_diagonal,
)
from memlayers.ops.kernels.triangular import factor_gram


@triton.jit
def cov_tile(
    x: tensor, entry: tensor, row: tensor, column: tensor, SPEC: constexpr
) -> tuple[tensor, tensor]:
    DIM: constexpr = SPEC.key_dim
    return matrix_tile(x, entry, row, column, DIM, DIM, SPEC.key_tile, SPEC.key_tile)


@triton.jit
def load_cov(x: tensor, entry: tensor, row: tensor, column: tensor, SPEC: constexpr) -> tensor:
    at, mask = cov_tile(x, entry, row, column, SPEC)
    return tl.load(at, mask, other=0.0)


@triton.jit
def store_cov(
    x: tensor, entry: tensor, row: tensor, column: tensor, tile: tensor, SPEC: constexpr
) -> None:
    at, mask = cov_tile(x, entry, row, column, SPEC)
    tl.store(at, tile, mask)


@triton.jit
def stash_tile(stash: tensor, entry: tensor, start: tensor, SPEC: constexpr) -> tensor:
    HEIGHT: constexpr = SPEC.key_tiles * SPEC.key_tile
    return matrix_tile(stash, entry, start, 0, HEIGHT, CHUNK, SPEC.key_tile, CHUNK)[0]


@triton.jit
def put(stash: tensor, entry: tensor, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    if SPEC.key_tiles > 1:
        tl.store(stash_tile(stash, entry, start, SPEC), tile)


@triton.jit
def take(stash: tensor, entry: tensor, start: tensor, held: tensor, SPEC: constexpr) -> tensor:
    """The tile that was `put`, which is still `held` if it is the only one."""
    if SPEC.key_tiles > 1:
        return tl.load(stash_tile(stash, entry, start, SPEC))
    else:
        return held


@triton.jit
def publish(SPEC: constexpr) -> None:
    """Let every thread see what has been streamed out."""
    if SPEC.key_tiles > 1:
        tl.debug_barrier()


@triton.jit
def tile_decay(
    scalar: Decay, log_decay: tensor, chunk: Chunk, start: tensor, SPEC: constexpr
) -> Decay:
    """The decay of a tile's channels, shaped to multiply [channels, tokens] tiles."""
    if SPEC.diagonal:
        decay = channel_decay(log_decay, chunk, start, SPEC)
        return Decay(tl.trans(decay.since), tl.trans(decay.until), decay.across, decay.within)
    else:
        return Decay(scalar.since[None, :], scalar.until[None, :], scalar.across, scalar.within)


@triton.jit
def inner(x: tensor, factor: tensor, SPEC: constexpr) -> tensor:
    """The inner factor of Φ (P (Φ x)). A scalar joins the outer one, and x stays exact."""
    return x * factor if SPEC.diagonal else x


@triton.jit
def outer(x: tensor, factor: tensor, SPEC: constexpr) -> tensor:
    return x * factor if SPEC.diagonal else x * (factor * factor)


@triton.jit
def decayed(tile: tensor, rows: Decay, columns: Decay, SPEC: constexpr) -> tensor:
    if SPEC.diagonal:
        return tile * (rows.across[:, None] * columns.across[None, :])
    else:
        return tile * (rows.across * columns.across)


@triton.jit
def mix_tokens(
    total: tensor, weights: tensor, x: tensor, decay: Decay, SPEC: constexpr, BACKWARD: constexpr
) -> tensor:
    """total + `decay.mix`, for [channels, tokens] tiles. The forward pass needs split operands."""
    if SPEC.diagonal:
        mixed = tl.trans(mix(weights, tl.trans(x), decay.within, SPEC, not BACKWARD, BACKWARD))
        return mixed if total is None else total + mixed
    elif BACKWARD:
        return dot(x, weights * decay.within, total, SPEC)
    else:
        return dot(x, tl.trans(weights * decay.within), total, SPEC, SPLIT=True)


@triton.jit
def begin_scan(
    initial: tensor, offset: tensor, working: tensor, entry: tensor, SPEC: constexpr
) -> tensor:
    """The matrix if it is one tile; otherwise it is copied to `working`. None is zero."""
    tile = tl.zeros([SPEC.key_tile, SPEC.key_tile], tl.float32)
    for row in range(0, SPEC.key_dim, SPEC.key_tile):
        for column in range(0, SPEC.key_dim, SPEC.key_tile):
            if initial is not None:
                tile = load_cov(initial + offset, 0, row, column, SPEC)
            if SPEC.key_tiles > 1:
                store_cov(working, entry, row, column, tile, SPEC)
    publish(SPEC)
    return tile


@triton.jit
def matrix_times_tokens(
    held: tensor,
    working: tensor,
    entry: tensor,
    history_out: tensor,
    x: tensor,
    scalar: Decay,
    log_decay: tensor,
    chunk: Chunk,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> tensor:
    """A tile of P Φₜ₀ k, or BACKWARD of Λ Φ_Ct w. Records the matrix as it goes by."""
    total = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    for column in range(0, SPEC.key_dim, SPEC.key_tile):
        tile = held if SPEC.key_tiles == 1 else load_cov(working, entry, row, column, SPEC)
        if history_out is not None:
            store_cov(history_out, chunk.entry, row, column, operand(tile, SPEC), SPEC)
        decay = tile_decay(scalar, log_decay, chunk, column, SPEC)
        tokens = tl.trans(load_keys(x, chunk, column, SPEC, 1 if BACKWARD else SPEC.group))
        tokens = inner(tokens, decay.until if BACKWARD else decay.since, SPEC)
        total = dot(tile, tokens, total, SPEC, not BACKWARD)
    return total


@kernel
def gain_scan(
    k: tensor,
    log_decay: tensor,
    process_var: tensor,
    obs_var: tensor,
    initial: tensor,
    sequence_stride: tl.int64,
    head_stride: tl.int64,
    cov: tensor,
    stash: tensor,
    writes_out: tensor,
    spread_out: tensor,
    solves_out: tensor,
    history_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """One sequence and head, in the symbols of docs/kernels.md. `cov` ends as the final P."""
    sequence = find_piece(tl.program_id(0), length + 1, cu_seqlens, sequences, length, SPEC)
    entry = sequence.sequence * SPEC.heads + sequence.head
    offset = sequence.sequence * sequence_stride + sequence.head * head_stride
    held = begin_scan(initial, offset, cov, entry, SPEC)
    for index in range(tl.cdiv(sequence.left, CHUNK)):
        chunk = chunk_of(sequence, index, SPEC)
        noise = load_numbers(process_var, chunk, SPEC)
        variance = load_numbers(obs_var, chunk, SPEC, 1.0)
        scalar = scalar_decay(None if SPEC.diagonal else log_decay, chunk, SPEC)
        gathered = tl.sum(scalar.within * scalar.within * noise[None, :], 1)[None, :]

        z = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
        gram = tl.zeros([CHUNK, CHUNK], tl.float32)
        norms = tl.zeros([CHUNK], tl.float32)
        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            z = matrix_times_tokens(
                held, cov, entry, history_out, k, scalar, log_decay, chunk, row, SPEC, False
            )
            keys = load_keys(k, chunk, row, SPEC, SPEC.group)
            norms += tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1)
            decay = tile_decay(scalar, log_decay, chunk, row, SPEC)
            z = outer(z, decay.since, SPEC)
            if SPEC.diagonal:
                added = tl.broadcast_to(noise[:, None], keys.shape)
                ones = operand(tl.full([CHUNK, CHUNK], 1.0, tl.float32), SPEC)
                added = mix(ones, added, squared(decay.within), SPEC, SPLIT=True)
                z += tl.trans(added * keys)
                gram = add_scores(gram, keys, tl.trans(z), decay.within, SPEC, SPLIT=True)
            else:
                z += gathered * tl.trans(keys)
                gram = dot(keys, z, gram, SPEC, SPLIT=True)
            put(stash, entry, row, z, SPEC)
        if not SPEC.diagonal:
            gram *= scalar.within
        publish(SPEC)

        solve, spread = factor_gram(gram, variance, noise * norms, SPEC)
        solve = tl.trans(solve)
        tl.store(square_of(solves_out, chunk), solve)
        store_numbers(spread_out, chunk, spread, SPEC)
        precision = 1.0 / (spread + variance)

        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            decay = tile_decay(scalar, log_decay, chunk, row, SPEC)
            u = mix_tokens(None, solve, take(stash, entry, row, z, SPEC), decay, SPEC, False)
            store_keys(writes_out, chunk, row, transposed(u * precision[None, :], writes_out), SPEC)
            z = u * (decay.until * tl.sqrt(precision)[None, :])
            put(stash, entry, row, z, SPEC)
        publish(SPEC)

        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            rows = tile_decay(scalar, log_decay, chunk, row, SPEC)
            fresh = tl.sum(rows.until * rows.until * noise[None, :], 1)[:, None]
            learned = -take(stash, entry, row, z, SPEC)
            for column in range(0, SPEC.key_dim, SPEC.key_tile):
                tile = held if SPEC.key_tiles == 1 else load_cov(cov, entry, row, column, SPEC)
                tile = decayed(tile, rows, tile_decay(scalar, log_decay, chunk, column, SPEC), SPEC)
                tile = with_diagonal(tile, tile + tl.where(row == column, fresh, 0.0))
                other = tl.trans(take(stash, entry, column, z, SPEC))
                held = dot(learned, other, tile, SPEC, SPLIT=True)
                if SPEC.key_tiles > 1:
                    store_cov(cov, entry, row, column, held, SPEC)
        publish(SPEC)
    if SPEC.key_tiles == 1 and cov is not None:
        store_cov(cov, entry, 0, 0, held, SPEC)


@kernel
def gain_scan_backward(
    k: tensor,
    log_decay: tensor,
    obs_var: tensor,
    writes: tensor,
    spreads: tensor,
    solves: tensor,
    dwrites: tensor,
    dspreads: tensor,
    dfinal: tensor,
    dcov: tensor,
    stash: tensor,
    dz_out: tensor,
    dobs_var_out: tensor,
    pull_out: tensor,
    history_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """Given w, Λ follows a linear recursion that needs neither P nor another factorisation.

    Each token adds the symmetric part of dz kᵀ to it. `pull` is the weight of −w in dk.
    """
    sequence = find_piece(tl.program_id(0), length + 1, cu_seqlens, sequences, length, SPEC)
    entry = sequence.sequence * SPEC.heads + sequence.head
    held = begin_scan(dfinal, entry * (SPEC.key_dim * SPEC.key_dim), dcov, entry, SPEC)
    chunks = tl.cdiv(sequence.left, CHUNK)
    for step in range(chunks):
        chunk = chunk_of(sequence, chunks - 1 - step, SPEC)
        variance = load_numbers(obs_var, chunk, SPEC, 1.0)
        pivots = load_numbers(spreads, chunk, SPEC) + variance
        dspread = load_numbers(dspreads, chunk, SPEC)
        scalar = scalar_decay(None if SPEC.diagonal else log_decay, chunk, SPEC)

        du = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
        scores = tl.zeros([CHUNK, CHUNK], tl.float32)
        along = tl.zeros([CHUNK], tl.float32)
        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            du = matrix_times_tokens(
                held, dcov, entry, history_out, writes, scalar, log_decay, chunk, row, SPEC, True
            )
            w = load_keys(writes, chunk, row, SPEC)
            dw = load_keys(dwrites, chunk, row, SPEC)
            along += tl.sum(w.to(tl.float32) * dw.to(tl.float32), 1)
            decay = tile_decay(scalar, log_decay, chunk, row, SPEC)
            du = tl.trans(dw) * (1.0 / pivots)[None, :] - 2 * outer(du, decay.until, SPEC)
            if SPEC.diagonal:
                scores = add_scores(scores, tl.trans(du), w, decay.within, SPEC)
            else:
                scores = dot(tl.trans(du), tl.trans(w), scores, SPEC)
            put(stash, entry, row, du, SPEC)
        if not SPEC.diagonal:
            scores *= scalar.within
        publish(SPEC)

        # The backward of the factorisation: dG = L⁻ᵀ N L⁻¹, where N's diagonal is the pivots'.
        direct = dspread - 0.5 * along / pivots
        factors = with_diagonal(-scores, direct[:, None] - 0.5 * scores)
        solve = tl.load(square_of(solves, chunk))
        dgram = dot(tl.trans(solve), dot(factors, solve, None, SPEC), None, SPEC)
        dpivots = diagonal_of(dgram)
        dgram = lower(with_diagonal(dgram + tl.trans(dgram), dgram))
        store_numbers(dobs_var_out, chunk, dpivots - dspread, SPEC)
        store_numbers(pull_out, chunk, variance * dpivots + along - 2 * dspread * pivots, SPEC)

        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            decay = tile_decay(scalar, log_decay, chunk, row, SPEC)
            dz = mix_tokens(None, solve, take(stash, entry, row, du, SPEC), decay, SPEC, True)
            keys = tl.trans(load_keys(k, chunk, row, SPEC, SPEC.group))
            dz = mix_tokens(dz, dgram, keys, decay, SPEC, True)
            store_keys(dz_out, chunk, row, transposed(dz, dz_out), SPEC)
            du = 0.5 * outer(dz, decay.since, SPEC)
            put(stash, entry, row, du, SPEC)
        publish(SPEC)

        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            rows = tile_decay(scalar, log_decay, chunk, row, SPEC)
            row_dz = take(stash, entry, row, du, SPEC)
            row_keys = inner(tl.trans(load_keys(k, chunk, row, SPEC, SPEC.group)), rows.since, SPEC)
            for column in range(0, SPEC.key_dim, SPEC.key_tile):
                columns = tile_decay(scalar, log_decay, chunk, column, SPEC)
                keys = tl.trans(load_keys(k, chunk, column, SPEC, SPEC.group))
                tile = held if SPEC.key_tiles == 1 else load_cov(dcov, entry, row, column, SPEC)
                tile = decayed(tile, rows, columns, SPEC)
                tile = dot(row_dz, tl.trans(inner(keys, columns.since, SPEC)), tile, SPEC)
                held = dot(row_keys, tl.trans(take(stash, entry, column, du, SPEC)), tile, SPEC)
                if SPEC.key_tiles > 1:
                    store_cov(dcov, entry, row, column, held, SPEC)
        publish(SPEC)
    if SPEC.key_tiles == 1 and dcov is not None:
        store_cov(dcov, entry, 0, 0, held, SPEC)
