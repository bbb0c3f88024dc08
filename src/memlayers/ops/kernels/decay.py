"""Decay within a chunk, on the device. Φₜₛ is the decay from token s to a later token t.

Scalar decay makes Φ a [CHUNK, CHUNK] mask. With a decay for each channel, Φ must be folded into the
operands, as Φₜₛ = 2^(gₜ − a) · 2^(a − gₛ) about an anchor a. One anchor serves the whole chunk
while neither factor can overflow. Otherwise the chunk is halved: between the halves both exponents
are at most 0, and within them the same question is asked again.

Tiles are [tokens, channels] if BY_ROW, and otherwise [channels, tokens].
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import CHUNK, Chunk
from memlayers.ops.kernels.products import dot, lower, operand
from memlayers.ops.kernels.tiles import load_keys, load_row, table_row

LOG2_E = constexpr(1.4426950408889634)
# exp(-30) is zero beside 1 in float32, and a floor keeps differences of sums exact enough.
FLOOR = constexpr(-30.0 * LOG2_E.value)
# Leaves half of float32's exponent range to the operands. One floored token always fits.
LARGEST_EXPONENT = constexpr(60.0)
RUNNING = constexpr(0)  # the row of a chunk's table that holds g, the running sum of log₂ decays


@triton.jit
def floored(steps: tensor) -> tensor:
    return tl.maximum(steps, FLOOR, tl.PropagateNan.ALL)


@triton.jit
def running_decay(log_decay: tensor) -> tuple[tensor, tensor]:
    """Scalar decay's g, and its last value."""
    running = tl.cumsum(floored(log_decay * LOG2_E), 0)
    return running, tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, running, 0.0), 0)


@triton.jit
def load_running(table: tensor, chunk: Chunk) -> tuple[tensor, tensor]:
    """What `running_decay` gave, from a chunk's table."""
    return load_row(table, chunk, RUNNING), tl.load(table_row(table, chunk, RUNNING) + CHUNK - 1)


@triton.jit
def between(running: tensor) -> tensor:
    """Scalar decay's Φ, lower triangular."""
    return lower(tl.exp2(running[:, None] - running[None, :]))


@triton.jit
def load_steps(log_decay: tensor, chunk: Chunk, start: tensor, SPEC: constexpr) -> tensor:
    """The log₂ decays, [tokens, channels]."""
    return floored(load_keys(log_decay, chunk, start, SPEC).to(tl.float32) * LOG2_E)


@triton.jit
def token_pairs(BY_ROW: constexpr) -> tuple[tensor, tensor]:
    """Indices of the token that a sum is for, and of the tokens that it adds up."""
    tokens = tl.arange(0, CHUNK)
    if BY_ROW:
        return tokens[:, None], tokens[None, :]
    else:
        return tokens[None, :], tokens[:, None]


@triton.jit
def span_sums(signs: tensor, x: tensor, SPEC: constexpr, BY_ROW: constexpr) -> tensor:
    """Add up the tokens of x, [tokens, channels], that `signs` picks. This uses the tensor cores.

    The result is [tokens, channels] if BY_ROW, and otherwise [channels, tokens].
    """
    signs = operand(signs, SPEC)
    if BY_ROW:
        return dot(signs, x, None, SPEC, SPLIT=True)
    else:
        return dot(x, signs, None, SPEC, SPLIT=True, TURN=True)


@triton.jit
def to_border(steps: tensor, SPEC: constexpr, END: constexpr, BY_ROW: constexpr) -> tensor:
    """Φ from before the chunk to each token; or from each token to the chunk's END."""
    t, s = token_pairs(BY_ROW)
    return tl.exp2(span_sums(tl.where(s > t if END else s <= t, 1.0, 0.0), steps, SPEC, BY_ROW))


@triton.jit
def anchor_blocks(
    steps: tensor, half: tensor, SPEC: constexpr, BY_ROW: constexpr, DIAGONAL: constexpr = 0
) -> tuple[tensor, tensor, tensor]:
    """Anchor each block of 2 · half tokens at its middle.

    Returns gₜ − a, the pairs (t, s) up to a DIAGONAL that this serves, and the next `half`, which
    is 0 if no pair is left.
    """
    t, s = token_pairs(BY_ROW)
    signs = tl.where(s <= t, 1.0, 0.0) - tl.where(s < (t & -(2 * half)) + half, 1.0, 0.0)
    exponent = span_sums(signs, steps, SPEC, BY_ROW)
    whole = (tl.max(tl.max(tl.abs(exponent), 1), 0) <= LARGEST_EXPONENT) | (half == 1)
    t, s = token_pairs(True)
    first = t & -(2 * half)
    served = tl.where(whole, t - first + 1 + DIAGONAL, t & half)
    return exponent, (s - first).to(tl.uint32) < served.to(tl.uint32), tl.where(whole, 0, half // 2)


@triton.jit
def factor(exponent: tensor) -> tensor:
    """The cap touches only tokens that are in no served pair, and keeps them finite."""
    return tl.exp2(tl.minimum(exponent, LARGEST_EXPONENT))


@triton.jit
def add_scores(
    totals: tl.tuple,
    readers: tl.tuple,
    b: tensor,
    steps: tensor,
    SPEC: constexpr,
    BY_ROW: constexpr,
    SPLIT: constexpr = False,
) -> tl.tuple:
    """total[t, s] + aₜᵀ Φₜₛ bₛ for t ≥ s, for each total and its reader a."""
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        exponent, pairs, half = anchor_blocks(steps, half, SPEC, BY_ROW)
        earlier = b * factor(-exponent)
        earlier = tl.trans(earlier) if BY_ROW else earlier
        added = ()
        for i in tl.static_range(len(totals)):
            scores = dot(readers[i] * factor(exponent), earlier, None, SPEC, SPLIT, not BY_ROW)
            added = added + (totals[i] + tl.where(pairs, scores, 0.0),)
        totals = added
    return totals


@triton.jit
def add_mix(
    total: tensor,
    weights: tensor,
    x: tensor,
    steps: tensor,
    SPEC: constexpr,
    BY_ROW: constexpr,
    BACKWARD: constexpr = False,
    DIAGONAL: constexpr = 0,
    SPLIT: constexpr = True,
) -> tensor:
    """total + Σ weights[t, s] Φₜₛ xₛ over s ≤ t; BACKWARD, Σ weights[t, s] Φₜₛ xₜ over t ≥ s."""
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        exponent, pairs, half = anchor_blocks(steps, half, SPEC, BY_ROW, DIAGONAL)
        exponent = -exponent if BACKWARD else exponent
        served = tl.where(pairs, weights, tl.zeros_like(weights))
        anchored = x * factor(-exponent)
        if BY_ROW:
            mixed = dot(served, anchored, None, SPEC, SPLIT, TURN=BACKWARD)
        else:
            mixed = dot(anchored, served if BACKWARD else tl.trans(served), None, SPEC, SPLIT)
        total += factor(exponent) * mixed
    return total


@triton.jit
def decay_gradient(flow: tensor, dsent: tensor, dacross: tensor, SPEC: constexpr) -> tensor:
    """A token's log decay lies on every path that passes it: sum the paths' gradients.

    `flow` holds the paths that end at each token, less those that start there and end within the
    chunk. `dsent` holds those from each token to the chunk's end, and `dacross` those right
    through.
    """
    t, s = token_pairs(SPEC.diagonal)
    if SPEC.diagonal:
        passing = span_sums(tl.where(s >= t, 1.0, 0.0), flow, SPEC, True)
        return passing + span_sums(tl.where(s < t, 1.0, 0.0), dsent, SPEC, True) + dacross[None, :]
    else:
        return tl.sum(tl.where(s >= t, flow[:, None], dsent[:, None]), 0) + dacross
