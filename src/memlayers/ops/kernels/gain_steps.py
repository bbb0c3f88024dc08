"""One chunk of the covariance recursion, and of its gradient's, in the symbols of docs/kernels.md.

Tiles are [channels, tokens], so that the matrix is the left operand of its products. A matrix of
one tile is `held` in registers. A larger one is streamed, tile by tile, through `working`, which
stays in the L2 cache; and the [channels, tokens] tiles that outlive their loop go through `stash`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK, Chunk
from memlayers.ops.kernels.decay import (
    add_mix,
    add_scores,
    between,
    load_running,
    load_steps,
    to_border,
)
from memlayers.ops.kernels.gain_prepare import (
    GATHERED,
    LEAST_SPREAD,
    OBS_VAR,
)
from memlayers.ops.kernels.products import (
    diagonal_of,
    dot,
    lower,
    operand,
    two_parts,
    with_diagonal,
)
from memlayers.ops.kernels.tiles import (
    load_channel_row,
    load_channels,
    load_keys,
    load_matrix,
    load_numbers,
    load_row,
    matrix_tile,
    square_of,
    store_channels,
    store_matrix,
    store_numbers,
    table_row,
)
from memlayers.ops.kernels.triangular import factor_gram


@triton.jit
def stash_tile(stash: tensor, start: tensor, SPEC: constexpr) -> tensor:
    return matrix_tile(stash, 0, start, 0, SPEC.key_rows, CHUNK, SPEC.key_tile, CHUNK)[0]


@triton.jit
def put(stash: tensor, start: tensor, tile: tensor, SPEC: constexpr) -> None:
    if SPEC.key_tiles > 1:
        tl.store(stash_tile(stash, start, SPEC), tile)


@triton.jit
def take(stash: tensor, start: tensor, held: tensor, SPEC: constexpr) -> tensor:
    """The tile that was `put`, which is still `held` if it is the only one."""
    return tl.load(stash_tile(stash, start, SPEC)) if SPEC.key_tiles > 1 else held


@triton.jit
def publish(SPEC: constexpr) -> None:
    """Let every thread see what has been streamed out."""
    if SPEC.key_tiles > 1:
        tl.debug_barrier()


@triton.jit
def border_decay(
    decays: tl.tuple, chunk: Chunk, start: tensor, SPEC: constexpr, END: constexpr
) -> tensor:
    """Φ between each token and the chunk's start, or its END."""
    log_decay, table, _ = decays
    if SPEC.diagonal:
        return to_border(load_steps(log_decay, chunk, start, SPEC), SPEC, END, False)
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
    _, table, across = decays
    if SPEC.diagonal:
        tile *= load_channel_row(across, chunk, row, SPEC)[:, None]
        return tile * load_channel_row(across, chunk, column, SPEC)[None, :]
    else:
        return tile * tl.exp2(2 * load_running(table, chunk)[1])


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
        tokens = inner(tokens, border_decay(decays, chunk, column, SPEC, BACKWARD), SPEC)
        total = dot(tile, tokens, total, SPEC, SPLIT=not BACKWARD)
        if history_out is not None:
            store_matrix(history_out, chunk.entry, row, column, operand(tile, SPEC), SPEC)
    return outer(total, border_decay(decays, chunk, row, SPEC, BACKWARD), SPEC)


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
    log_decay, table, _ = decays
    noise, freshes, writes_out, spread_out, solves_out, remainder_out = tensors
    zero = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)

    z = zero
    gram = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        keys = load_keys(k, chunk, row, SPEC, SPEC.group)
        z = matrix_times_tokens((held, working), history_out, k, decays, chunk, row, SPEC, False)
        if SPEC.diagonal:
            z += load_channels(noise, chunk, row, SPEC)
            steps = load_steps(log_decay, chunk, row, SPEC)
            gram = add_scores((gram,), (tl.trans(keys),), z, steps, SPEC, False, True)[0]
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
        u = take(stash, row, z, SPEC)
        if SPEC.diagonal:
            steps = load_steps(log_decay, chunk, row, SPEC)
            u = add_mix(zero, solve, u, steps, SPEC, False)
        else:
            u = dot(
                u, tl.trans(solve * between(load_running(table, chunk)[0])), None, SPEC, SPLIT=True
            )
        u *= root_precision
        w = u * root_precision
        if remainder_out is not None:
            w, remainder = two_parts(w)
            store_channels(remainder_out, chunk, row, remainder, SPEC)
        store_channels(writes_out, chunk, row, w, SPEC)
        z = u * border_decay(decays, chunk, row, SPEC, True)
        put(stash, row, z, SPEC)
    publish(SPEC)

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        if SPEC.diagonal:
            fresh = load_channel_row(freshes, chunk, row, SPEC)[:, None]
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
def missing_along(exact: tensor, along: tensor, square: tensor) -> tensor:
    """The multiple of w that brings w · dw to its `exact` value; see `Gains.stretch`. For a very
    short w, that value is itself lost in rounding."""
    return tl.where(square > 1e-6, (exact - along) / tl.maximum(square, 1e-6), 0.0)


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

    Each token adds the symmetric part of dz kᵀ to it. Their traces nearly cancel, so they are kept
    from before dz is rounded. `pull` is the weight of −w in dk.
    """
    log_decay, table, _ = decays
    writes, dwrites, solves, spreads, dspreads, dz_out, dobs_var_out, pull_out, trace_out, exact = (
        tensors
    )
    zero = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    variance = load_row(table, chunk, OBS_VAR)
    pivots = load_numbers(spreads, chunk, SPEC) + variance
    dspread = load_numbers(dspreads, chunk, SPEC)
    solve = tl.load(square_of(solves, chunk))

    du = zero
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    along, square = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for row in range(0, SPEC.key_dim, SPEC.key_tile):
        w = load_keys(writes, chunk, row, SPEC).to(tl.float32)
        along += tl.sum(w * load_keys(dwrites, chunk, row, SPEC), 1)
        square += tl.sum(w * w, 1)
    if exact is not None:
        missing = missing_along(load_numbers(exact, chunk, SPEC), along, square)
        along += missing * square
    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        w, dw = load_keys(writes, chunk, row, SPEC), load_keys(dwrites, chunk, row, SPEC)
        if exact is not None:
            dw += missing[:, None] * w
        du = matrix_times_tokens(
            (held, working), history_out, writes, decays, chunk, row, SPEC, True
        )
        du = tl.trans(dw) * (1.0 / pivots)[None, :] - 2 * du
        if SPEC.diagonal:
            steps = load_steps(log_decay, chunk, row, SPEC)
            scores = add_scores((scores,), (du,), tl.trans(w), steps, SPEC, False)[0]
        else:
            scores = dot(du, tl.trans(w), scores, SPEC, TURN=True)
        put(stash, row, du, SPEC)
    if not SPEC.diagonal:
        scores *= between(load_running(table, chunk)[0])
    publish(SPEC)

    # The backward of the factorisation: dG = L⁻ᵀ N L⁻¹, where N's diagonal is the pivots' gradient.
    direct = dspread - 0.5 * along / pivots
    factors = with_diagonal(-scores, direct[:, None] - 0.5 * scores)
    dgram = dot(factors, solve, dot(factors, solve, None, SPEC), SPEC, TURN=True)
    dgram = dot(solve, dgram, None, SPEC, TURN=True)
    dpivots = 0.5 * diagonal_of(dgram)
    dgram = lower(with_diagonal(dgram, 0.5 * dgram))
    store_numbers(dobs_var_out, chunk, dpivots - dspread, SPEC)
    store_numbers(pull_out, chunk, variance * dpivots + along - 2 * dspread * pivots, SPEC)

    trace = tl.zeros([CHUNK], tl.float32)
    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        keys = load_channels(k, chunk, row, SPEC, SPEC.group)
        du = take(stash, row, du, SPEC)
        # Rounded once, dG would cost the process noise's gradient its tolerance.
        if SPEC.diagonal:
            steps = load_steps(log_decay, chunk, row, SPEC)
            dz = add_mix(zero, solve, du, steps, SPEC, False, BACKWARD=True, SPLIT=False)
            dz = add_mix(dz, dgram, keys, steps, SPEC, False, BACKWARD=True)
        else:
            within = between(load_running(table, chunk)[0])
            dz = dot(keys, dgram * within, dot(du, solve * within, None, SPEC), SPEC, SPLIT=True)
        trace += tl.sum(dz * keys, 0)
        store_channels(dz_out, chunk, row, dz, SPEC)
        du = 0.5 * outer(dz, border_decay(decays, chunk, row, SPEC, False), SPEC)
        put(stash, row, du, SPEC)
    store_numbers(trace_out, chunk, trace, SPEC)
    publish(SPEC)

    for row in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        row_keys = load_channels(k, chunk, row, SPEC, SPEC.group)
        row_keys = inner(row_keys, border_decay(decays, chunk, row, SPEC, False), SPEC)
        for column in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
            keys = load_channels(k, chunk, column, SPEC, SPEC.group)
            keys = inner(keys, border_decay(decays, chunk, column, SPEC, False), SPEC)
            tile = held if SPEC.key_tiles == 1 else load_matrix(working, 0, row, column, SPEC)
            tile = decayed(tile, decays, chunk, row, column, SPEC)
            tile = dot(take(stash, row, du, SPEC), tl.trans(keys), tile, SPEC, SPLIT=True)
            tile = dot(row_keys, tl.trans(take(stash, column, du, SPEC)), tile, SPEC, SPLIT=True)
            if SPEC.key_tiles == 1:
                held = tile
            else:
                store_matrix(working, 0, row, column, tile, SPEC)
    publish(SPEC)
    return held
