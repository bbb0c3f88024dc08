"""The gain pass, last step of the backward: the gradients of the keys, the noise and the decay.

With P and Λ as they stand after token t,

    dk = P dz − pull · w        dℓ² = trace(Λ + dz kᵀ)

and a decay's gradient is twice the sum of Λ ∘ P over the paths that pass it.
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
    decay_gradient,
    fetch,
    load_running,
    since_start,
    until_end,
)
from memlayers.ops.kernels.gain_prepare import ACROSS, GATHERED, OBS_VAR, channel_row
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    diagonal_of,
    dot,
    find_chunk,
    kernel,
    load_keys,
    load_matrix,
    load_numbers,
    load_row,
    lower,
    operand,
    prefetch_entry,
    prefetch_tokens,
    store_channels,
    store_keys,
    store_numbers,
    with_diagonal,
)


@triton.jit
def load_diagonal(
    x: tensor, chunk: Chunk, start: tensor, COUNT: constexpr, SPEC: constexpr
) -> tensor:
    channels = start + tl.arange(0, COUNT)
    at = x + chunk.entry * (SPEC.key_dim * SPEC.key_dim) + channels * (SPEC.key_dim + 1)
    return tl.load(at, channels < SPEC.key_dim, other=0.0).to(tl.float32)


@triton.jit
def scalar_gradients(
    tokens: tl.tuple,
    decays: tl.tuple,
    numbers: tl.tuple,
    matrices: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
) -> None:
    k, writes, dzs = tokens
    log_decay, table, _ = decays
    noise, pivots, pull = numbers
    history, dhistory = matrices
    dk_out, dnoise_out, ddecay_out = outputs
    running, total = load_running(table, chunk)
    since, until = tl.exp2(2 * running), tl.exp2(2 * (total - running))
    trace = tl.sum(load_diagonal(dhistory, chunk, 0, triton.next_power_of_2(SPEC.key_dim), SPEC))

    # Paths from token to token.
    dz_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    k_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    dz_k = tl.zeros([CHUNK], tl.float32)
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        w = tl.trans(load_keys(writes, chunk, start, SPEC))
        keys, dz = load_keys(k, chunk, start, SPEC, SPEC.group), load_keys(dzs, chunk, start, SPEC)
        dz_w, k_w = dot(dz, w, dz_w, SPEC), dot(keys, w, k_w, SPEC)
        dz_k += tl.sum(dz.to(tl.float32) * keys.to(tl.float32), 1)
    decay = between(2 * running)
    removed = -decay * dz_w * pivots[None, :]
    decay *= dz_k[:, None]
    store_numbers(dnoise_out, chunk, until * trace + tl.sum(decay, 0), SPEC)
    paths = lower(decay * noise[None, :] + removed * k_w, -1)
    flow = tl.sum(paths, 1) - tl.sum(paths, 0)
    removed = operand(with_diagonal(removed, removed - pull[:, None]), SPEC)

    # Paths through the chunk's borders.
    gathered = load_row(table, chunk, GATHERED)[:, None]
    spent = tl.zeros([CHUNK], tl.float32)
    through = tl.zeros([SPEC.key_tile], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        dk = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        dcov_w = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            cov = load_matrix(history, chunk.entry, row, start, SPEC)
            dk = dot(load_keys(dzs, chunk, row, SPEC), cov, dk, SPEC)
            if log_decay is not None:
                dcov = load_matrix(dhistory, chunk.entry, row, start, SPEC)
                dcov_w = dot(load_keys(writes, chunk, row, SPEC), dcov, dcov_w, SPEC)
                through += tl.sum(cov.to(tl.float32) * dcov.to(tl.float32), 1)
        w = load_keys(writes, chunk, start, SPEC)
        dk *= since[:, None]
        flow += tl.sum(dk * load_keys(k, chunk, start, SPEC, SPEC.group), 1)
        spent += tl.sum(dcov_w * w, 1)
        dk += gathered * load_keys(dzs, chunk, start, SPEC)
        store_keys(dk_out, chunk, start, dot(removed, w, dk, SPEC), SPEC)
    if log_decay is not None:
        dsent = until * (noise * trace - pivots * spent)
        ddecay = decay_gradient(flow, dsent, tl.sum(through) * tl.exp2(2 * total), SPEC)
        store_numbers(ddecay_out, chunk, 2 * ddecay, SPEC)


@triton.jit
def through_matrix(
    history: tensor, x: Source, decay: Channels, SPEC: constexpr, END: constexpr
) -> tensor:
    """A tile of Φ P Φ x from the chunk's start, or of Φ Λ Φ x from its END."""
    total = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
    for column in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        inner = Channels(decay.log_decay, decay.chunk, column)
        matrix = load_matrix(history, decay.chunk.entry, decay.start, column, SPEC)
        tokens = fetch(x, inner, SPEC) * (
            until_end(inner, SPEC) if END else since_start(inner, SPEC)
        )
        total = dot(matrix, tokens, total, SPEC)
    return total * (until_end(decay, SPEC) if END else since_start(decay, SPEC))


@triton.jit
def gradients_by_channel(
    tokens: tl.tuple,
    decays: tl.tuple,
    numbers: tl.tuple,
    matrices: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
) -> None:
    keys, w, dz = Source(tokens[0], SPEC.group), Source(tokens[1]), Source(tokens[2])
    log_decay, channels = decays[0], decays[2]
    noise, pivots, pull = numbers
    history, dhistory = matrices
    dk_out, dnoise_out, ddecay_out = outputs

    # What the chunk's own writes took out of P.
    dz_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    k_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        dz_w = add_scores(dz_w, dz, w, Channels(log_decay, chunk, start), SPEC)
        k_w = add_scores(k_w, keys, w, Channels(log_decay, chunk, start), SPEC)
    pull += diagonal_of(dz_w) * pivots
    dz_w = operand(lower(-dz_w * pivots[None, :], -1), SPEC)
    k_w = operand(lower(-k_w * pivots[None, :], -1), SPEC)

    dnoise = tl.zeros([CHUNK], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        decay = Channels(log_decay, chunk, start)

        # Process noise, which decays twice over.
        twice = Channels(log_decay, chunk, start, 2)
        pairs = operand(lower(tl.full([CHUNK, CHUNK], 1.0, tl.float32), -1), SPEC)
        added, dz_k = Source(noise[None, :]), Source(tokens[0], SPEC.group, tokens[2])
        flow = tl.zeros([SPEC.key_tile, CHUNK], tl.float32)
        reach, flow = add_mix(
            fetch(dz_k, decay, SPEC), pairs, dz_k, twice, SPEC, True, False, flow, added
        )
        dnoise += tl.sum(reach, 0)
        gathered = tl.broadcast_to(noise[None, :], [SPEC.key_tile, CHUNK])
        gathered, flow = add_mix(gathered, pairs, added, twice, SPEC, False, False, flow, dz_k)

        dk = gathered * fetch(dz, decay, SPEC) - pull[None, :] * fetch(w, decay, SPEC)
        cov_dz = through_matrix(history, dz, decay, SPEC, False)
        flow = 2 * flow + cov_dz * fetch(keys, decay, SPEC)
        dk, flow = add_mix(dk + cov_dz, dz_w, w, decay, SPEC, False, False, flow, keys)
        store_channels(dk_out, chunk, start, dk, SPEC)

        flow += through_matrix(history, keys, decay, SPEC, False) * fetch(dz, decay, SPEC)
        flow = add_mix(None, dz_w, keys, decay, SPEC, True, False, flow, w)[1]
        flow = add_mix(None, k_w, w, decay, SPEC, False, False, flow, dz)[1]
        flow = add_mix(None, k_w, dz, decay, SPEC, True, False, flow, w)[1]

        through = tl.zeros([SPEC.key_tile], tl.float32)
        for column in range(0, SPEC.key_dim, SPEC.key_tile):
            both = load_matrix(history, chunk.entry, start, column, SPEC).to(tl.float32)
            both *= load_matrix(dhistory, chunk.entry, start, column, SPEC)
            through += tl.sum(
                both * tl.load(channel_row(channels, chunk, ACROSS, column, SPEC))[None, :], 1
            )
        through *= tl.load(channel_row(channels, chunk, ACROSS, start, SPEC))
        ddecay = decay_gradient(flow, None, 2 * through[:, None], SPEC)

        spent = through_matrix(dhistory, w, decay, SPEC, True) * fetch(w, decay, SPEC)
        sent = until_end(decay, SPEC)
        sent *= sent * load_diagonal(dhistory, chunk, start, SPEC.key_tile, SPEC)[:, None]
        dnoise += tl.sum(sent, 0)
        dsent = 2 * (noise[None, :] * sent - pivots[None, :] * spent)
        store_channels(ddecay_out, chunk, start, decay_gradient(None, dsent, ddecay, SPEC), SPEC)
    store_numbers(dnoise_out, chunk, dnoise, SPEC)


@kernel
def gain_gradients(
    tokens: tl.tuple,
    decays: tl.tuple,
    process_var: tensor,
    spreads: tensor,
    pulls: tensor,
    matrices: tl.tuple,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """One chunk, from P before it and Λ after it."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    if SPEC.ahead > 0:
        prefetch_tokens(tokens[0], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(tokens[1], chunk, SPEC.key_dim, SPEC)
        prefetch_tokens(tokens[2], chunk, SPEC.key_dim, SPEC)
    if SPEC.ahead > 1:
        for i in tl.static_range(2):
            prefetch_entry(matrices[i], chunk, SPEC.key_dim * SPEC.key_dim)
    numbers = (
        load_numbers(process_var, chunk, SPEC),
        load_numbers(spreads, chunk, SPEC) + load_row(decays[1], chunk, OBS_VAR),
        load_numbers(pulls, chunk, SPEC),
    )
    if SPEC.diagonal:
        gradients_by_channel(tokens, decays, numbers, matrices, outputs, chunk, SPEC)
    else:
        scalar_gradients(tokens, decays, numbers, matrices, outputs, chunk, SPEC)
