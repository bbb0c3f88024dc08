"""Decay within a chunk, on the device. Φₜₛ is the decay from token s to a later token t.

Scalar decay makes Φ a [CHUNK, CHUNK] mask. With a decay for each channel, Φ must be folded into the
operands, as Φₜₛ = 2^(gₜ − a) · 2^(a − gₛ) about an anchor a. One anchor serves the whole chunk while
neither factor can overflow. Otherwise the chunk is halved: between the halves both exponents are
at most 0, and within them the same question is asked again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    dot,
    load_keys,
    load_numbers,
    lower,
    operand,
)

LOG2_E = constexpr(1.4426950408889634)
# exp(-30) is zero beside 1 in float32, and a floor keeps differences of sums exact enough.
FLOOR = constexpr(-30.0)
# Leaves half of float32's exponent range to the operands. One floored token always fits.
LARGEST_EXPONENT = constexpr(60.0)


class Decay(NamedTuple):
    """With decay by channel, each field has a last axis of channels."""

    since: tensor  # from before the chunk to each token
    until: tensor  # from each token to the chunk's end
    across: tensor  # over the whole chunk
    within: tensor  # scalar decay: Φ, lower triangular; by channel: each token's log₂ decay


@triton.jit
def scalar_decay(log_decay: tensor, chunk: Chunk, SPEC: constexpr) -> Decay:
    steps = tl.maximum(load_numbers(log_decay, chunk, SPEC), FLOOR, tl.PropagateNan.ALL) * LOG2_E
    if log_decay is None:
        running, total = steps, 0.0
    else:
        running = tl.cumsum(steps, 0)
        # Not a sum of its own: rounded another way, it would disagree with the differences.
        total = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, running, 0.0), 0)
    between = lower(tl.exp2(running[:, None] - running[None, :]))
    return Decay(tl.exp2(running), tl.exp2(total - running), tl.exp2(total), between)


@triton.jit
def span_sums(signs: tensor, steps: tensor, SPEC: constexpr) -> tensor:
    """Sum the log decays that each row of `signs` picks, on the tensor cores."""
    return dot(operand(signs.to(tl.float32), SPEC), steps, None, SPEC, SPLIT=True)


@triton.jit
def channel_decay(log_decay: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> Decay:
    steps = load_keys(log_decay, chunk, start, SPEC).to(tl.float32)
    steps = tl.maximum(steps, FLOOR, tl.PropagateNan.ALL) * LOG2_E
    tokens = tl.arange(0, CHUNK)
    since = span_sums(tokens[:, None] >= tokens[None, :], steps, SPEC)
    until = span_sums(tokens[:, None] < tokens[None, :], steps, SPEC)
    across = tl.sum(tl.where(tokens[:, None] == CHUNK - 1, since, 0.0), 0)
    return Decay(tl.exp2(since), tl.exp2(until), tl.exp2(across), steps)


@triton.jit
def squared(steps: tensor) -> tensor:
    """The log decays of Φ²."""
    return tl.maximum(2 * steps, FLOOR * LOG2_E, tl.PropagateNan.ALL)


@triton.jit
def factor_blocks(
    steps: tensor, half: tensor, SPEC: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Anchor each block of 2 · half tokens at its middle.

    Returns the factors for later and for earlier tokens, the pairs (t, s) that they serve, and the
    next `half`, which is 0 when no pair is left.
    """
    t = tl.arange(0, CHUNK)[:, None]
    s = tl.arange(0, CHUNK)[None, :]
    anchor = (t & -(2 * half)) + half - 1
    exponent = span_sums((s <= t).to(tl.int32) - (s <= anchor).to(tl.int32), steps, SPEC)
    whole = (tl.max(tl.abs(exponent)) <= LARGEST_EXPONENT) | (half == 1)
    later = tl.exp2(tl.minimum(exponent, LARGEST_EXPONENT))
    earlier = tl.exp2(tl.minimum(-exponent, LARGEST_EXPONENT))
    pairs = (t >= s) & ((t ^ s) < 2 * half) & ((t ^ s) >= tl.where(whole, 0, half))
    return later, earlier, pairs, tl.where(whole, 0, half // 2)


@triton.jit
def add_scores(
    total: tensor, a: tensor, b: tensor, steps: tensor, SPEC: constexpr, SPLIT: constexpr = False
) -> tensor:
    """total[t, s] + aₜᵀ Φₜₛ bₛ for t ≥ s."""
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        later, earlier, pairs, half = factor_blocks(steps, half, SPEC)
        total += tl.where(pairs, dot(a * later, tl.trans(b * earlier), None, SPEC, SPLIT), 0.0)
    return total


@triton.jit
def mix(
    weights: tensor,
    x: tensor,
    steps: tensor,
    SPEC: constexpr,
    SPLIT: constexpr = False,
    BACKWARD: constexpr = False,
) -> tensor:
    """Σ weights[t, s] Φₜₛ xₛ over s ≤ t; or, BACKWARD, Σ weights[t, s] Φₜₛ xₜ over t ≥ s."""
    total = tl.zeros(x.shape, tl.float32)
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        later, earlier, pairs, half = factor_blocks(steps, half, SPEC)
        served = tl.where(pairs, weights, tl.zeros_like(weights))
        if BACKWARD:
            total += earlier * dot(tl.trans(served), x * later, None, SPEC, SPLIT)
        else:
            total += later * dot(served, x * earlier, None, SPEC, SPLIT)
    return total


@triton.jit
def add_score_gradients(
    da: tensor,
    db: tensor,
    flow: tensor,
    dscores: tensor,
    a: tensor,
    b: tensor,
    steps: tensor,
    SPEC: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """The backward of `add_scores`, for strictly lower `dscores`.

    `flow` is the gradient of the running sum of log decays. A pair adds at t what it takes at s;
    both use the same rounded operands, so that they cancel outside the pair's span.
    """
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        later, earlier, pairs, half = factor_blocks(steps, half, SPEC)
        served = operand(tl.where(pairs, dscores, tl.zeros_like(dscores)), SPEC)
        a_anchored = operand(a * later, SPEC)
        b_anchored = operand(b * earlier, SPEC)
        from_earlier = dot(served, b_anchored, None, SPEC)
        da += later * from_earlier
        flow += a_anchored * from_earlier
        from_later = dot(tl.trans(served), a_anchored, None, SPEC)
        db += earlier * from_later
        flow -= b_anchored * from_later
    return da, db, flow


@triton.jit
def decay_gradient(flow: tensor, dsent: tensor, dacross: tensor, SPEC: constexpr) -> tensor:
    """A token's log decay lies on every path that passes it: sum the paths' gradients.

    `flow` holds the paths that end at each token, less those that start there and end within the
    chunk. `dsent` holds those from each token to the chunk's end, and `dacross` those right through.
    """
    tokens = tl.arange(0, CHUNK)
    later = tokens[:, None] <= tokens[None, :]
    if SPEC.diagonal:
        return span_sums(later, flow, SPEC) + span_sums(~later, dsent, SPEC) + dacross[None, :]
    else:
        return tl.sum(tl.where(later, flow[None, :], dsent[None, :]), 1) + dacross
