"""The mean pass, first step: all that a chunk can work out without knowing the state."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.decay import (
    RUNNING,
    Channels,
    Source,
    add_scores,
    between,
    load_steps,
    running_decay,
    since_start,
    until_end,
)
from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    dot,
    find_chunk,
    kernel,
    load_channels,
    load_keys,
    load_numbers,
    lower,
    prefetch_tokens,
    square_of,
    store_channels,
    store_row,
)
from memlayers.ops.kernels.triangular import fit_rows, invert_unit_lower, solve_dot

# Rows of the table for scalar decay: a token's scale when it reads the incoming state, and when it
# writes to the outgoing one.
READ, WRITE = constexpr(1), constexpr(2)


@triton.jit
def scalar_pairs(
    inputs: tl.tuple, table: tensor, chunk: Chunk, SPEC: constexpr
) -> tuple[tensor, tensor]:
    q, k, writes, strength, log_decay = inputs
    weight = load_numbers(strength, chunk, SPEC, 1.0)
    running, total = running_decay(log_decay, chunk, SPEC)
    store_row(table, chunk, RUNNING, running)
    store_row(table, chunk, READ, tl.exp2(running))
    store_row(table, chunk, WRITE, tl.exp2(total - running) * weight)
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in range(0, SPEC.key_dim, SPEC.key_tile):
        keys = load_keys(k, chunk, start, SPEC, SPEC.group)
        w = keys if writes is None else load_keys(writes, chunk, start, SPEC)
        scores = dot(load_keys(q, chunk, start, SPEC, SPEC.group), tl.trans(w), scores, SPEC)
        overlap = dot(keys, tl.trans(w), overlap, SPEC)
    pair_weight = between(running) * weight[None, :]
    return scores * pair_weight, overlap * pair_weight


@triton.jit
def pairs_by_channel(
    inputs: tl.tuple,
    across_out: tensor,
    folded: tl.tuple,
    chunk: Chunk,
    SPEC: constexpr,
    SOLVING: constexpr,
) -> tuple[tensor, tensor]:
    q, k, writes, strength, log_decay = inputs
    q_out, k_out, writes_out = folded
    weight = load_numbers(strength, chunk, SPEC, 1.0)[None, :]
    scores = tl.zeros([CHUNK, CHUNK], tl.float32)
    overlap = tl.zeros([CHUNK, CHUNK], tl.float32)
    for start in tl.range(0, SPEC.key_dim, SPEC.key_tile, disable_licm=True):
        decay = Channels(log_decay, chunk, start)
        queries, keys = (
            load_channels(q, chunk, start, SPEC, SPEC.group),
            load_channels(k, chunk, start, SPEC, SPEC.group),
        )
        w = keys if writes is None else load_channels(writes, chunk, start, SPEC)
        channels = start + tl.arange(0, SPEC.key_tile)
        at = across_out + chunk.entry * SPEC.key_dim + channels
        tl.store(at, tl.exp2(tl.sum(load_steps(decay, SPEC), 0)), channels < SPEC.key_dim)
        since = since_start(decay, SPEC)
        store_channels(q_out, chunk, start, queries * since, SPEC)
        if SPEC.erase:
            store_channels(k_out, chunk, start, keys * since, SPEC)
        store_channels(writes_out, chunk, start, w * until_end(decay, SPEC) * weight, SPEC)
        scores = add_scores(scores, Source(queries), Source(w), decay, SPEC)
        if SOLVING:
            overlap = add_scores(overlap, Source(keys), Source(w), decay, SPEC)
    return scores * weight, overlap * weight


@kernel
def mean_prepare(
    inputs: tl.tuple,
    scores_out: tensor,
    solves: tensor,
    scales_out: tensor,
    folded: tl.tuple,
    cu_seqlens: tensor,
    sequences: tensor,
    length: tensor,
    SPEC: constexpr,
    SOLVING: constexpr,
) -> None:
    """Store the solve (I + strictly lower kₜᵀΦₜₛwₛ)⁻¹, the scores qₜᵀΦₜₛwₛ times it, and the decays.

    Scalar decay is stored as a table. Decay by channel is `folded` into copies of q, k and w, and
    the scales are then the state's own decay.
    """
    chunk = find_chunk(tl.program_id(0), cu_seqlens, sequences, length, SPEC)
    if chunk.left <= 0:
        return
    if SPEC.ahead > 0:
        prefetch_tokens(inputs[0], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[1], chunk, SPEC.key_dim, SPEC, SPEC.group)
        prefetch_tokens(inputs[2], chunk, SPEC.key_dim, SPEC)
    if SPEC.diagonal:
        prefetch_tokens(inputs[4], chunk, SPEC.key_dim, SPEC)
        scores, overlap = pairs_by_channel(inputs, scales_out, folded, chunk, SPEC, SOLVING)
    else:
        scores, overlap = scalar_pairs(inputs, scales_out, chunk, SPEC)
    if SPEC.erase:
        scores, scale = fit_rows(scores, SPEC)
        if SOLVING:
            solve = invert_unit_lower(lower(overlap, -1), SPEC)
            tl.store(square_of(solves, chunk), solve)
        else:
            solve = tl.load(square_of(solves, chunk))
        scores = solve_dot(scores, solve, SPEC) * scale
    tl.store(square_of(scores_out, chunk), scores)
