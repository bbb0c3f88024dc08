"""One chunk of the covariance recursion, and of its gradient's, in the symbols of docs/kernels.md.

Tiles are [channels, tokens], so that the matrix is the left operand of its products. A matrix of one
tile is `held` in registers. A larger one is streamed, tile by tile, through `working`, which stays
in the L2 cache; and the [channels, tokens] tiles that outlive their loop go through `stash`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    Channels,
    Source,
    add_mix,
    add_scores,
    between,
    load_running,
    since_start,
    until_end,
)
from memlayers.ops.kernels.gain_prepare import (
    ACROSS,
    FRESH,
    GATHERED,
    LEAST_SPREAD,
    OBS_VAR,
    channel_row,
    channel_tile,
)
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    diagonal_of,
    dot,
    load_channels,
    load_keys,
    load_matrix,
    load_numbers,
    load_row,
    lower,
    operand,
    square_of,
    store_channels,
    store_matrix,
    store_numbers,
    table_row,
    with_diagonal,
)
from memlayers.ops.kernels.triangular import factor_gram


@triton.jit
def put(stash: tensor, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    if SPEC.key_tiles > 1:
        tl.store(channel_tile(stash, 0, start, SPEC), tile)


@triton.jit
def take(stash: tensor, start: tensor, held: tensor, SPEC: constexpr) -> tensor:
    """The tile that was `put`, which is still `held` if it is the only one."""
    return tl.load(channel_tile(stash, 0, start, SPEC)) if SPEC.key_tiles > 1 else held


@triton.jit
def publish(SPEC: constexpr) -> None:
    """Let every thread see what has been streamed out."""
    if SPEC.key_tiles > 1:
        tl.debug_barrier()


@triton.jit
def to_border(
    decays: tl.tuple, chunk: Chunk, start: tensor, SPEC: constexpr, END: constexpr
) -> tensor:
    """Φ between each token and the chunk's start, or its END."""
    log_decay, table, _ = decays
    if SPEC.diagonal:
        decay = Channels(log_decay, chunk, start)
        return until_end(decay, SPEC) if END else since_start(decay, SPEC)
    else:
        running, total = load_running(table, chunk)
        return tl.exp2(total - running if END else running)[None, :]


@triton.jit
def inner(x: tensor, factor: tensor, SPEC: constexpr) -> tensor:
    """The inner factor of Φ (P (Φ x)). A scalar joins the outer one, so that x stays exact."""
    return x * factor if SPEC.diagonal else x


@triton.jit
def outer(x: tensor, factor: tensor, SPEC: constexpr) -> tensor:
    return x * factor if SPEC.diagonal else x * (factor * factor)


@triton.jit
def decayed(
    tile: tensor, decays: tl.tuple, chunk: Chunk, row: tensor, column: tensor, SPEC: constexpr
) -> tensor:
    """A tile of Φ P Φ over the whole chunk."""
    _, table, channels = decays
    if SPEC.diagonal:
        tile *= tl.load(channel_row(channels, chunk, ACROSS, row, SPEC))[:, None]
        return tile * tl.load(channel_row(channels, chunk, ACROSS, column, SPEC))[None, :]
    else:
        return tile * tl.exp2(2 * load_running(table, chunk)[1])


@triton.jit
def mix_tokens(
    total: tensor,
    weights: tensor,
    x: tensor,
    decays: tl.tuple,
    chunk: Chunk,
    start: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
    SPLIT: constexpr,
) -> tensor:
    """`add_mix` for either kind of decay."""
    log_decay, table, _ = decays
    if SPEC.diagonal:
        return add_mix(
            total, weights, Source(x), Channels(log_decay, chunk, start), SPEC, BACKWARD, SPLIT
        )[0]
    else:
        weights *= between(load_running(table, chunk)[0])
        return dot(x, weights if BACKWARD else tl.trans(weights), total, SPEC, SPLIT)


@triton.jit
def matrix_times_tokens(
    matrix: tl.tuple,
    history_out: tensor,
    x: tensor,
    decays: tl.tuple,
    chunk: Chunk,
    row: tensor,
    SPEC: constexpr,
    BACKWARD: constexpr,
) -> tensor:
    """A tile of Φ P Φ k from the chunk's start, or BACKWARD of Φ Λ Φ w from its end.

    Records the matrix as it goes by.
    """
    held, working = matrix
    total = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    for column in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        tokens = load_channels(x, chunk, column, SPEC, 1 if BACKWARD else SPEC.group)
        tile = held if SPEC.key_tiles == 1 else load_matrix(working, 0, row, column, SPEC)
        tokens = inner(tokens, to_border(decays, chunk, column, SPEC, BACKWARD), SPEC)
        total = dot(tile, tokens, total, SPEC, S1 if BACKWARD else True)
        if history_out is not None:
            store_matrix(history_out, chunk.entry, row, column, operand(tile, SPEC), SPEC)
    return outer(total, to_border(decays, chunk, row, SPEC, BACKWARD), SPEC)


S1, S2, S3, S4 = constexpr(False), constexpr(False), constexpr(False), constexpr(False)


@triton.jit
def step_forward(
    held: tensor,
    working: tensor,
    stash: tensor,
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    chunk: Chunk,
    SPEC: constexpr,
) -> tensor:
    log_decay, table, channels = decays
    noise, writes_out, spread_out, solves_out = tensors
    zero = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)

    z = zero
    gram = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        keys = load_keys(k, chunk, row, SPEC, SPEC.group)
        z = matrix_times_tokens((held, working), history_out, k, decays, chunk, row, SPEC, False)
        if SPEC.diagonal:
            z += tl.load(channel_tile(noise, chunk.entry, row, SPEC))
            decay = Channels(log_decay, chunk, row)
            gram = add_scores(gram, Source(k, SPEC.group), Source(z), decay, SPEC, SPLIT=True)
        else:
            z += load_row(table, chunk, GATHERED)[None, :] * tl.trans(keys)
            gram = dot(keys, z, gram, SPEC, SPLIT=True)
        put(stash, row, z, SPEC)
    if not SPEC.diagonal:
        gram *= between(load_running(table, chunk)[0])
    publish(SPEC)

    obs_vars = table_row(table, chunk, OBS_VAR)
    solve, spread = factor_gram(gram, obs_vars, table_row(table, chunk, LEAST_SPREAD), SPEC)
    solve = tl.trans(solve)
    tl.store(square_of(solves_out, chunk), solve)
    store_numbers(spread_out, chunk, spread, SPEC)
    root_precision = tl.rsqrt(spread + load_row(table, chunk, OBS_VAR))[None, :]

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        u = mix_tokens(
            zero, solve, take(stash, row, z, SPEC), decays, chunk, row, SPEC, False, True
        )
        u *= root_precision
        store_channels(writes_out, chunk, row, u * root_precision, SPEC)
        z = u * to_border(decays, chunk, row, SPEC, True)
        put(stash, row, z, SPEC)
    publish(SPEC)

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        if SPEC.diagonal:
            fresh = tl.load(channel_row(channels, chunk, FRESH, row, SPEC))[:, None]
        else:
            fresh = tl.load(table_row(table, chunk, GATHERED) + CHUNK - 1)
        learned = -take(stash, row, z, SPEC)
        for column in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
            tile = held if SPEC.key_tiles == 1 else load_matrix(working, 0, row, column, SPEC)
            tile = decayed(tile, decays, chunk, row, column, SPEC)
            tile = with_diagonal(tile, tile + tl.where(row == column, fresh, 0.0))
            tile = dot(learned, tl.trans(take(stash, column, z, SPEC)), tile, SPEC, SPLIT=True)
            if SPEC.key_tiles == 1:
                held = tile
            else:
                store_matrix(working, 0, row, column, tile, SPEC)
    publish(SPEC)
    return held


@triton.jit
def step_backward(
    held: tensor,
    working: tensor,
    stash: tensor,
    k: tensor,
    decays: tl.tuple,
    tensors: tl.tuple,
    history_out: tensor,
    chunk: Chunk,
    SPEC: constexpr,
) -> tensor:
    """Given w, Λ follows a linear recursion that needs neither P nor another factorisation.

    Each token adds the symmetric part of dz kᵀ to it. `pull` is the weight of −w in dk.
    """
    log_decay, table, _ = decays
    writes, dwrites, solves, spreads, dspreads, dz_out, dobs_var_out, pull_out = tensors
    zero = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    variance = load_row(table, chunk, OBS_VAR)
    pivots = load_numbers(spreads, chunk, SPEC) + variance
    dspread = load_numbers(dspreads, chunk, SPEC)
    solve = tl.load(square_of(solves, chunk))

    du = zero
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    along = tl.zeros([CHUNK], tl.float32)
    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        w, dw = load_keys(writes, chunk, row, SPEC), load_keys(dwrites, chunk, row, SPEC)
        along += tl.sum(w.to(tl.float32) * dw.to(tl.float32), 1)
        du = matrix_times_tokens(
            (held, working), history_out, writes, decays, chunk, row, SPEC, True
        )
        du = tl.trans(dw) * (1.0 / pivots)[None, :] - 2 * du
        if SPEC.diagonal:
            decay = Channels(log_decay, chunk, row)
            scores = add_scores(scores, Source(du), Source(writes), decay, SPEC, S2)
        else:
            scores = dot(du, tl.trans(w), scores, SPEC, S2, TURN=True)
        put(stash, row, du, SPEC)
    if not SPEC.diagonal:
        scores *= between(load_running(table, chunk)[0])
    publish(SPEC)

    # The backward of the factorisation: dG = L⁻ᵀ N L⁻¹, where N's diagonal is the pivots' gradient.
    direct = dspread - 0.5 * along / pivots
    factors = with_diagonal(-scores, direct[:, None] - 0.5 * scores)
    dgram = dot(factors, solve, dot(factors, solve, None, SPEC, S3), SPEC, S3, TURN=True)
    dgram = dot(solve, dgram, None, SPEC, S3, TURN=True)
    dpivots = 0.5 * diagonal_of(dgram)
    dgram = lower(with_diagonal(dgram, 0.5 * dgram))
    store_numbers(dobs_var_out, chunk, dpivots - dspread, SPEC)
    store_numbers(pull_out, chunk, variance * dpivots + along - 2 * dspread * pivots, SPEC)

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        keys = load_channels(k, chunk, row, SPEC, SPEC.group)
        dz = mix_tokens(zero, solve, take(stash, row, du, SPEC), decays, chunk, row, SPEC, True, S4)
        dz = mix_tokens(dz, dgram, keys, decays, chunk, row, SPEC, True, S4)
        store_channels(dz_out, chunk, row, dz, SPEC)
        du = 0.5 * outer(dz, to_border(decays, chunk, row, SPEC, False), SPEC)
        put(stash, row, du, SPEC)
    publish(SPEC)

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        row_keys = load_channels(k, chunk, row, SPEC, SPEC.group)
        row_keys = inner(row_keys, to_border(decays, chunk, row, SPEC, False), SPEC)
        for column in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
            keys = load_channels(k, chunk, column, SPEC, SPEC.group)
            keys = inner(keys, to_border(decays, chunk, column, SPEC, False), SPEC)
            tile = held if SPEC.key_tiles == 1 else load_matrix(working, 0, row, column, SPEC)
            tile = decayed(tile, decays, chunk, row, column, SPEC)
            tile = dot(take(stash, row, du, SPEC), tl.trans(keys), tile, SPEC)
            tile = dot(row_keys, tl.trans(take(stash, column, du, SPEC)), tile, SPEC)
            if SPEC.key_tiles == 1:
                held = tile
            else:
                store_matrix(working, 0, row, column, tile, SPEC)
    publish(SPEC)
    return held
