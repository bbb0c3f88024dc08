"""The gain pass, last step of the backward: the gradients of the keys, the noise and the decay.

With P and Λ as they stand after token t,

    dk = P dz − pull · w        dℓ² = trace(Λ + dz kᵀ)

and a decay's gradient is twice the sum of Λ ∘ P over the paths that pass it.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    add_score_gradients,
    add_scores,
    channel_decay,
    decay_gradient,
    scalar_decay,
    squared,
)
from memlayers.ops.kernels.gain_scan import load_cov
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    diagonal_of,
    dot,
    find_chunk,
    kernel,
    load_keys,
    load_numbers,
    lower,
    operand,
    store_keys,
    store_numbers,
    with_diagonal,
)


@triton.jit
def scalar_gradients(
    tokens: tl.tuple,
    numbers: tl.tuple,
    matrices: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    part: tensor,
    SPEC: constexpr,
) -> None:
    k, log_decay, writes, dzs = tokens
    noise, pivots, pull, trace = numbers
    history, dhistory = matrices
    dk_out, dnoise_out, ddecay_out = outputs
    start = part * SPEC.key_tile
    cov_dz = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dcov_w = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dz_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    dacross = tl.zeros([SPEC.key_tile], tl.float32)
    for row in range(0, SPEC.key_dim, SPEC.key_tile):
        cov = load_cov(history, chunk.entry, row, start, SPEC)
        dcov = load_cov(dhistory, chunk.entry, row, start, SPEC)
        row_dz = load_keys(dzs, chunk, row, SPEC)
        row_w = load_keys(writes, chunk, row, SPEC)
        cov_dz = dot(row_dz, cov, cov_dz, SPEC)
        dcov_w = dot(row_w, dcov, dcov_w, SPEC)
        dz_w = dot(row_dz, tl.trans(row_w), dz_w, SPEC)
        dacross += tl.sum(cov.to(tl.float32) * dcov.to(tl.float32), 1)

    keys = load_keys(k, chunk, start, SPEC, SPEC.group)
    w = load_keys(writes, chunk, start, SPEC)
    dz = load_keys(dzs, chunk, start, SPEC).to(tl.float32)
    decay = scalar_decay(log_decay, chunk, SPEC)
    between = decay.within * decay.within
    until = decay.until * decay.until
    added = between * noise[None, :]
    removed = -between * dz_w * pivots[None, :]
    cov_dz *= (decay.since * decay.since)[:, None]
    dk = cov_dz + tl.sum(added, 1)[:, None] * dz
    dk = dot(with_diagonal(removed, removed - pull[:, None]), w, dk, SPEC)
    store_keys(dk_out, chunk, start, dk, SPEC)

    dz_k = tl.sum(dz * keys, 1)[:, None]
    dnoise = until * tl.sum(trace) + tl.sum(between * dz_k, 0)
    store_numbers(dnoise_out, chunk, dnoise, SPEC, part, SPEC.key_tiles)
    if log_decay is not None:
        paths = lower(added * dz_k + removed * dot(keys, tl.trans(w), None, SPEC), -1)
        flow = tl.sum(cov_dz * keys, 1) + tl.sum(paths, 1) - tl.sum(paths, 0)
        dsent = until * (noise * tl.sum(trace) - pivots * tl.sum(dcov_w * w, 1))
        ddecay = decay_gradient(flow, dsent, tl.sum(dacross) * decay.across * decay.across, SPEC)
        store_numbers(ddecay_out, chunk, 2 * ddecay, SPEC, part, SPEC.key_tiles)


@triton.jit
def gradients_by_channel(
    tokens: tl.tuple,
    numbers: tl.tuple,
    matrices: tl.tuple,
    outputs: tl.tuple,
    chunk: Chunk,
    part: tensor,
    SPEC: constexpr,
) -> None:
    k, log_decay, writes, dzs = tokens
    noise, pivots, pull, trace = numbers
    history, dhistory = matrices
    dk_out, dnoise_out, ddecay_out = outputs
    start = part * SPEC.key_tile
    cov_dz = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    cov_k = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dcov_w = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
    dacross = tl.zeros([SPEC.key_tile], tl.float32)
    for row in range(0, SPEC.key_dim, SPEC.key_tile):
        rows = channel_decay(log_decay, chunk, row, SPEC)
        cov = load_cov(history, chunk.entry, row, start, SPEC)
        dcov = load_cov(dhistory, chunk.entry, row, start, SPEC)
        cov_dz = dot(load_keys(dzs, chunk, row, SPEC) * rows.since, cov, cov_dz, SPEC)
        cov_k = dot(load_keys(k, chunk, row, SPEC, SPEC.group) * rows.since, cov, cov_k, SPEC)
        dcov_w = dot(load_keys(writes, chunk, row, SPEC) * rows.until, dcov, dcov_w, SPEC)
        dacross += tl.sum(rows.across[:, None] * cov * dcov, 0)

    keys = load_keys(k, chunk, start, SPEC, SPEC.group)
    w = load_keys(writes, chunk, start, SPEC)
    dz = load_keys(dzs, chunk, start, SPEC)
    decay = channel_decay(log_decay, chunk, start, SPEC)
    dk = cov_dz * decay.since
    flow = dk * keys + cov_k * decay.since * dz
    sent = decay.until * decay.until * trace[None, :]
    dsent = 2 * (noise[:, None] * sent - pivots[:, None] * decay.until * dcov_w * w)

    # Process noise, which decays twice over.
    zero = tl.zeros_like(dk)
    dz_k = dz.to(tl.float32) * keys
    pairs = lower(tl.full([CHUNK, CHUNK], 1.0, tl.float32), -1)
    added = noise[:, None] + zero
    added, dnoise, half_flow = add_score_gradients(
        added, sent + dz_k, zero, pairs, dz_k, added, squared(decay.within), SPEC
    )
    store_numbers(dnoise_out, chunk, tl.sum(dnoise, 1), SPEC, part, SPEC.key_tiles)
    dk += added * dz
    flow += 2 * half_flow

    # What the chunk's own writes took out of P.
    dz_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    k_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    for row in range(0, SPEC.key_dim, SPEC.key_tile):
        steps = channel_decay(log_decay, chunk, row, SPEC).within
        row_w = load_keys(writes, chunk, row, SPEC)
        dz_w = add_scores(dz_w, load_keys(dzs, chunk, row, SPEC), row_w, steps, SPEC)
        k_w = add_scores(k_w, load_keys(k, chunk, row, SPEC, SPEC.group), row_w, steps, SPEC)
    dk -= (pull + diagonal_of(dz_w) * pivots)[:, None] * w
    dz_w = operand(lower(-dz_w * pivots[None, :], -1), SPEC)
    k_w = operand(lower(-k_w * pivots[None, :], -1), SPEC)
    dk, _, flow = add_score_gradients(dk, zero, flow, dz_w, keys, w, decay.within, SPEC)
    store_keys(dk_out, chunk, start, dk, SPEC)
    _, _, flow = add_score_gradients(zero, zero, flow, k_w, dz, w, decay.within, SPEC)
    ddecay = decay_gradient(flow, dsent, 2 * dacross * decay.across, SPEC)
    store_keys(ddecay_out, chunk, start, ddecay, SPEC)


@kernel
def gain_gradients(
    tokens: tl.tuple,
    process_var: tensor,
    obs_var: tensor,
    spreads: tensor,
    pulls: tensor,
    matrices: tl.tuple,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """One chunk and one tile of the keys, from P before the chunk and Λ after it."""
    part = tl.program_id(0) % SPEC.key_tiles
    chunk = find_chunk(tl.program_id(0) // SPEC.key_tiles, cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    channels = part * SPEC.key_tile + tl.arange(0, SPEC.key_tile)
    at = matrices[1] + chunk.entry * (SPEC.key_dim * SPEC.key_dim) + channels * (SPEC.key_dim + 1)
    numbers = (
        load_numbers(process_var, chunk, SPEC),
        load_numbers(spreads, chunk, SPEC) + load_numbers(obs_var, chunk, SPEC),
        load_numbers(pulls, chunk, SPEC),
        tl.load(at, channels < SPEC.key_dim, other=0.0).to(tl.float32),
    )
    if SPEC.diagonal:
        gradients_by_channel(tokens, numbers, matrices, outputs, chunk, part, SPEC)
    else:
        scalar_gradients(tokens, numbers, matrices, outputs, chunk, part, SPEC)
