"""Decay within a chunk, on the device. Φₜₛ is the decay from token s to a later token t.

Scalar decay makes Φ a [CHUNK, CHUNK] mask. With a decay for each channel, Φ must be folded into the
operands, as Φₜₛ = 2^(gₜ − a) · 2^(a − gₛ) about an anchor a. One anchor serves the whole chunk while
neither factor can overflow. Otherwise the chunk is halved: between the halves both exponents are
at most 0, and within them the same question is asked again.

The functions for decay by channel take [channels, tokens] tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from memlayers.ops.kernels.tiles import (
    CHUNK,
    Chunk,
    dot,
    load_channels,
    load_keys,
    load_numbers,
    load_row,
    lower,
    operand,
    table_row,
)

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
def running_decay(log_decay: tensor, chunk: Chunk, SPEC: constexpr) -> tuple[tensor, tensor]:
    """Scalar decay's g, and its last value."""
    running = tl.cumsum(floored(load_numbers(log_decay, chunk, SPEC) * LOG2_E), 0)
    return running, tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, running, 0.0), 0)


@triton.jit
def load_running(table: tensor, chunk: Chunk) -> tuple[tensor, tensor]:
    """What `running_decay` gave, from a chunk's table."""
    return load_row(table, chunk, RUNNING), tl.load(table_row(table, chunk, RUNNING) + CHUNK - 1)


@triton.jit
def between(running: tensor) -> tensor:
    """Scalar decay's Φ, lower triangular."""
    return lower(tl.exp2(running[:, None] - running[None, :]))


class Channels(NamedTuple):
    """A tile's channels within a chunk, and their decay."""

    log_decay: tensor
    chunk: Chunk
    start: tensor
    power: tensor = 1  # 2 for Φ², which variances decay by


class Source(NamedTuple):
    """A [channels, tokens] tile, or the token tensor that it is to be loaded from."""

    x: tensor
    shared_by: tensor = 1
    times: tensor = 1.0  # a factor, or another token tensor


@triton.jit
def fetch(source: Source, decay: Channels, SPEC: constexpr) -> tensor:
    """Tiles are loaded again wherever they are used: kept, they would spill the registers."""
    tile = source.x
    if tile.dtype.is_ptr():
        tile = load_channels(source.x, decay.chunk, decay.start, SPEC, source.shared_by)
    times = source.times
    if times.dtype.is_ptr():
        times = load_channels(source.times, decay.chunk, decay.start, SPEC)
    return tile.to(tl.float32) * times


@triton.jit
def load_steps(decay: Channels, SPEC: constexpr) -> tensor:
    """The log₂ decays, [tokens, channels]."""
    steps = load_keys(decay.log_decay, decay.chunk, decay.start, SPEC).to(tl.float32)
    return floored(steps * LOG2_E * decay.power)


@triton.jit
def span_sums(x: tensor, signs: tensor, SPEC: constexpr, TURN: constexpr = True) -> tensor:
    """Sum the tokens that each column of `signs` picks, on the tensor cores."""
    return dot(x, operand(signs.to(tl.float32), SPEC), None, SPEC, True, TURN)


@triton.jit
def since_start(decay: Channels, SPEC: constexpr) -> tensor:
    """Φ from before the chunk to each token."""
    tokens = tl.arange(0, CHUNK)
    return tl.exp2(span_sums(load_steps(decay, SPEC), tokens[:, None] <= tokens[None, :], SPEC))


@triton.jit
def until_end(decay: Channels, SPEC: constexpr) -> tensor:
    """Φ from each token to the chunk's last."""
    tokens = tl.arange(0, CHUNK)
    return tl.exp2(span_sums(load_steps(decay, SPEC), tokens[:, None] > tokens[None, :], SPEC))


@triton.jit
def anchor_blocks(steps: tensor, half: tensor, SPEC: constexpr) -> tuple[tensor, tensor, tensor]:
    """Anchor each block of 2 · half tokens at its middle.

    Returns gₜ − a, the pairs (t, s) that this serves, and the next `half`: 0 if no pair is left.
    """
    tokens = tl.arange(0, CHUNK)
    first = tokens & -(2 * half)
    anchor = first + half - 1
    signs = tl.where(tokens[:, None] <= tokens[None, :], 1.0, 0.0)
    signs -= tl.where(tokens[:, None] <= anchor[None, :], 1.0, 0.0)
    exponent = span_sums(steps, signs, SPEC)
    whole = (tl.max(tl.max(tl.abs(exponent), 1), 0) <= LARGEST_EXPONENT) | (half == 1)
    served = tl.where(whole, tokens - first + 1, tokens & half).to(tl.uint32)
    pairs = (tokens[None, :] - first[:, None]).to(tl.uint32) < served[:, None]
    return exponent, pairs, tl.where(whole, 0, half // 2)


@triton.jit
def factor(exponent: tensor) -> tensor:
    """The cap touches only tokens that are in no served pair, and keeps them finite."""
    return tl.exp2(tl.minimum(exponent, LARGEST_EXPONENT))


@triton.jit
def add_scores(
    total: tensor, a: Source, b: Source, decay: Channels, SPEC: constexpr, SPLIT: constexpr = False
) -> tensor:
    """total[t, s] + aₜᵀ Φₜₛ bₛ for t ≥ s."""
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        steps, later, earlier = (
            load_steps(decay, SPEC),
            fetch(a, decay, SPEC),
            fetch(b, decay, SPEC),
        )
        exponent, pairs, half = anchor_blocks(steps, half, SPEC)
        later, earlier = later * factor(exponent), earlier * factor(-exponent)
        total += tl.where(pairs, dot(later, earlier, None, SPEC, SPLIT, TURN=True), 0.0)
    return total


@triton.jit
def add_mix(
    total: tensor,
    weights: tensor,
    x: Source,
    decay: Channels,
    SPEC: constexpr,
    BACKWARD: constexpr,
    SPLIT: constexpr = False,
    flow: tensor = None,
    partner: Source = None,
) -> tuple[tensor, tensor]:
    """Add Σ weights[t, s] Φₜₛ xₛ over s ≤ t to `total`; or, BACKWARD, Σ weights[t, s] Φₜₛ xₜ over t ≥ s.

    The two directions are the backward of `add_scores`, for a and for b. Given that tensor as the
    `partner`, they also add to `flow`, the gradient of g. A pair adds at t what it takes at s, with
    the same rounded operands both times, so that the two cancel outside the pair's span.
    Either sum may be None.
    """
    half = tl.full([], CHUNK // 2, tl.int32)
    while half > 0:
        steps, tile = load_steps(decay, SPEC), fetch(x, decay, SPEC)
        exponent, pairs, half = anchor_blocks(steps, half, SPEC)
        served = tl.where(pairs, weights, tl.zeros_like(weights))
        if BACKWARD:
            exponent = -exponent
        else:
            served = tl.trans(served)
        if flow is not None:
            other = fetch(partner, decay, SPEC)
        mixed = dot(tile * factor(-exponent), served, None, SPEC, SPLIT)
        if total is not None:
            total += factor(exponent) * mixed
        if flow is not None:
            flow += operand(other * factor(exponent), SPEC) * (-mixed if BACKWARD else mixed)
    return flow if total is None else total, total if flow is None else flow


@triton.jit
def decay_gradient(flow: tensor, dsent: tensor, dacross: tensor, SPEC: constexpr) -> tensor:
    """A token's log decay lies on every path that passes it: sum the paths' gradients.

    `flow` holds the paths that end at each token, less those that start there and end within the
    chunk. `dsent` holds those from each token to the chunk's end, and `dacross` those right through.
    By channel this is linear in each, and a caller may leave `flow` or `dsent` for another call.
    """
    tokens = tl.arange(0, CHUNK)
    later = tokens[:, None] >= tokens[None, :]
    if not SPEC.diagonal:
        return tl.sum(tl.where(later, flow[:, None], dsent[:, None]), 0) + dacross
    elif flow is None:
        return span_sums(dsent, ~later, SPEC, False) + dacross
    else:
        return span_sums(flow, later, SPEC, False) + dacross
