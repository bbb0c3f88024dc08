"""The mean pass, first step: all that a chunk can work out without knowing the state."""

import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import add_scores, channel_decay, scalar_decay
from memlayers.ops.kernels.tiles import (
    CHUNK,
    dot,
    find_chunk,
    kernel,
    load_keys,
    load_numbers,
    lower,
    square_of,
    store_keys,
)
from memlayers.ops.kernels.triangular import invert_unit_lower, times_solve


@kernel
def mean_prepare(
    q: tensor,
    k: tensor,
    writes: tensor,
    strength: tensor,
    log_decay: tensor,
    scores_out: tensor,
    solves: tensor,
    scales_out: tensor,
    q_out: tensor,
    k_out: tensor,
    writes_out: tensor,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SOLVED: constexpr,
) -> None:
    """Store the solve (I + strictly lower kₜᵀΦₜₛwₛ)⁻¹, the scores qₜᵀΦₜₛwₛ times it, and the decays.

    Scalar decay is stored as two scales a token: for its reads of the incoming state, and for its
    write to the outgoing one. Decay by channel is folded into copies of q, k and w, and the scales
    are the state's own decay.
    """
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    weight = load_numbers(strength, chunk, SPEC, 1.0)
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        queries = load_keys(q, chunk, start, SPEC, SPEC.group)
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
        if SPEC.diagonal:
            decay = channel_decay(log_decay, chunk, start, SPEC)
            channels = start + tl.arange(0, SPEC.key_tile)
            at = scales_out + chunk.entry * SPEC.key_dim + channels
            tl.store(at, decay.across, channels < SPEC.key_dim)
            store_keys(q_out, chunk, start, queries * decay.since, SPEC)
            store_keys(writes_out, chunk, start, w * decay.until * weight[:, None], SPEC)
            if SPEC.erase:
                store_keys(k_out, chunk, start, keys * decay.since, SPEC)
            scores = add_scores(scores, queries, w, decay.within, SPEC)
            if SPEC.erase and not SOLVED:
                overlap = add_scores(overlap, keys, w, decay.within, SPEC)
        else:
            scores = dot(queries, tl.trans(w), scores, SPEC)
            if SPEC.erase and not SOLVED:
                overlap = dot(keys, tl.trans(w), overlap, SPEC)

    if SPEC.diagonal:
        pair_weight = weight[None, :]
    else:
        scalar = scalar_decay(log_decay, chunk, SPEC)
        pair_weight = scalar.within * weight[None, :]
        scales = scales_out + chunk.entry * (2 * CHUNK) + tl.arange(0, CHUNK)
        tl.store(scales, scalar.since)
        tl.store(scales + CHUNK, scalar.until * weight)
    scores = lower(scores * pair_weight)
    if SPEC.erase:
        if SOLVED:
            solve = tl.load(square_of(solves, chunk))
        else:
            solve = invert_unit_lower(lower(overlap * pair_weight, -1), SPEC)
            tl.store(square_of(solves, chunk), solve)
        scores = times_solve(scores, solve, SPEC)
    tl.store(square_of(scores_out, chunk), scores)
