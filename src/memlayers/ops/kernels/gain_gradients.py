"""The gain pass, last step of the backward: the gradients of the keys, the noise and the decay.

With P and Λ as they stand after token t,

    dk = P dz − pull · w        dℓ² = trace(Λ + dz kᵀ)

and a decay's gradient is twice the sum of Λ ∘ P over the paths that pass it.
"""

import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.by_channel import fold_and_score
from memlayers.ops.kernels.chunks import CHUNK, find_chunk
from memlayers.ops.kernels.decay import (
    between,
    decay_gradient,
    load_running,
)
from memlayers.ops.kernels.gain_prepare import GATHERED, OBS_VAR
from memlayers.ops.kernels.products import (
    add_products,
    diagonal_of,
    dot,
    lower,
    operand,
    with_diagonal,
)
from memlayers.ops.kernels.tiles import (
    kernel,
    load_keys,
    load_matrix,
    load_numbers,
    load_row,
    prefetch_tokens,
    square_of,
    store_keys,
    store_numbers,
)
from memlayers.ops.kernels.twist import store_twist_gradient, torque_of, torque_through


@kernel
def gain_gradients(
    tokens: tl.tuple,
    table: tensor,
    process_var: tensor,
    spreads: tensor,
    pulls: tensor,
    traces: tensor,
    history: tensor,
    dhistory: tensor,
    outputs: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """With scalar decay: one chunk, from P before it and Λ after it."""
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    k, writes, dzs = tokens
    if SPEC.key_tiles == 2:
        prefetch_tokens(k, chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(writes, chunk, SPEC.key_dim, SPEC)
        prefetch_tokens(dzs, chunk, SPEC.key_dim, SPEC)
    noise, pull = load_numbers(process_var, chunk, SPEC), load_numbers(pulls, chunk, SPEC)
    pivots = load_numbers(spreads, chunk, SPEC) + load_row(table, chunk, OBS_VAR)
    dk_out, dnoise_out, ddecay_out, dtwist_out = outputs
    running, total = load_running(table, chunk)
    since, until = tl.exp2(2 * running), tl.exp2(2 * (total - running))
    channels = tl.arange(0, SPEC.key_rows)
    at = dhistory + chunk.entry * (SPEC.key_dim * SPEC.key_dim) + channels * (SPEC.key_dim + 1)
    trace = tl.sum(tl.load(at, channels < SPEC.key_dim, other=0.0).to(tl.float32))

    # Paths from token to token.
    dz_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    k_w = tl.zeros([CHUNK, CHUNK], tl.float32)
    dz_k = load_numbers(traces, chunk, SPEC)
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        w = tl.trans(load_keys(writes, chunk, start, SPEC))
        keys, dz = load_keys(k, chunk, start, SPEC, SPEC.group), load_keys(dzs, chunk, start, SPEC)
        dz_w, k_w = dot(dz, w, dz_w, SPEC), dot(keys, w, k_w, SPEC)
    decay = between(2 * running)
    removed = -decay * dz_w * pivots[None, :]
    if dtwist_out is not None:  # the noise has no torque
        by_dz = operand(lower(removed, -1), SPEC)
        by_k = operand(lower(-decay * k_w * pivots[None, :], -1), SPEC)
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
        cov_k = tl.zeros([CHUNK, SPEC.key_tile], tl.float32)
        both = tl.zeros([SPEC.key_tile, SPEC.key_tile], tl.float32)
        for row in range(0, SPEC.key_dim, SPEC.key_tile):
            cov = load_matrix(history, chunk.entry, row, start, SPEC)
            dk = dot(load_keys(dzs, chunk, row, SPEC), cov, dk, SPEC)
            if dtwist_out is not None:
                cov_k = dot(load_keys(k, chunk, row, SPEC, SPEC.group), cov, cov_k, SPEC)
            if ddecay_out is not None or dtwist_out is not None:
                dcov = load_matrix(dhistory, chunk.entry, row, start, SPEC)
                dcov_w = dot(load_keys(writes, chunk, row, SPEC), dcov, dcov_w, SPEC)
                both = add_products(both, cov, dcov, SPEC)
        through += diagonal_of(both)
        at_end = torque_through(both) * (2 * tl.exp2(2 * total))
        w = load_keys(writes, chunk, start, SPEC)
        dk *= since[:, None]
        flow += tl.sum(dk * load_keys(k, chunk, start, SPEC, SPEC.group), 1)
        spent += tl.sum(dcov_w * w, 1)
        if dtwist_out is not None:
            dw = dcov_w * (-2 * until * pivots)[:, None]
            at_end += tl.sum(torque_of(w, dw), 0)
            dz = load_keys(dzs, chunk, start, SPEC)
            torque = torque_of(dz, dot(by_k, w, cov_k * since[:, None], SPEC))
            dw = dot(tl.trans(by_k), dz, dw, SPEC)
            keys = load_keys(k, chunk, start, SPEC, SPEC.group)
            torque += torque_of(w, dot(tl.trans(by_dz), keys, dw, SPEC))
            torque += torque_of(keys, dot(by_dz, w, dk, SPEC))
            store_twist_gradient(dtwist_out, chunk, start, torque, at_end, SPEC)
        dk += gathered * load_keys(dzs, chunk, start, SPEC)
        store_keys(dk_out, chunk, start, dot(removed, w, dk, SPEC), SPEC)
    if ddecay_out is not None:
        dsent = until * (noise * trace - pivots * spent)
        ddecay = decay_gradient(flow, dsent, tl.sum(through) * tl.exp2(2 * total), SPEC)
        store_numbers(ddecay_out, chunk, 2 * ddecay, SPEC)


@kernel
def fold_or_score(
    inputs: tl.tuple,
    folded: tl.tuple,
    pairs_out: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
) -> None:
    """With decay by channel, dz takes the place of q in the kernels of `by_channel`.

    The paths through P̄ pair dz with k: the scores of each weigh the other's pairs.
    """
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    READERS: constexpr = 0 if pairs_out is None else 2
    dz_w, k_w = fold_and_score(inputs, None, folded, chunk, SPEC, READERS, 1)
    if pairs_out is not None:
        tl.store(square_of(pairs_out[0], chunk), k_w)
        tl.store(square_of(pairs_out[1], chunk), dz_w)
