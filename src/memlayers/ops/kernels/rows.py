"""What the kernels around the recurrence share. Their tensors are [rows, channels]."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from memlayers.ops.kernels.tiles import kernel


def launch(function: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Run on the device of the first argument, unless the compiler is only asking for shapes."""
    if not isinstance(args[0], FakeTensor):
        with torch.cuda.device_of(args[0]):
            function[(programs,)](*args, **constants)


def launch_early(function: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Launch a kernel that calls `wait_for_inputs`. It may start before the last one has ended.

    A decoding step is a chain of kernels so short that starting them takes much of its time.
    """
    early = _can_start_early(args[0].device)
    launch(function, programs, *args, EARLY=early, launch_pdl=early, **constants)


@functools.cache
def _can_start_early(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@triton.jit
def wait_for_inputs(EARLY: constexpr) -> None:
    """Before this, a kernel may read only weights, and write nothing."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


def power_of_2(count: int) -> int:
    return 1 << (int(count) - 1).bit_length()


@triton.jit
def load_rows(x: tensor, start: tensor, present: tensor, channel: tensor, inside: tensor) -> tensor:
    """A float32 tile whose rows begin at the offsets `start`, and are zero unless `present`."""
    mask = present[:, None] & inside[None, :]
    return tl.load(x + start[:, None] + channel[None, :], mask, other=0.0).to(tl.float32)


@triton.jit
def store_rows(
    x: tensor, start: tensor, present: tensor, channel: tensor, inside: tensor, tile: tensor
) -> None:
    tl.store(x + start[:, None] + channel[None, :], tile, present[:, None] & inside[None, :])


@triton.jit
def look_up(index: tensor, at: tensor, present: tensor) -> tensor:
    """`index[at]`, where a missing index is the identity."""
    if index is not None:
        at = tl.load(index + at, present, other=0)
    return at.to(tl.int64)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp(-x))


@triton.jit
def silu_slope(x: tensor, gate: tensor) -> tensor:
    """The derivative of x · gate, where gate is sigmoid(x)."""
    return gate * (1 + x * (1 - gate))


@kernel
def collect_rows(
    x: tensor,
    inverse: tensor,
    segment: tensor,
    taps: tensor,
    out: tensor,
    length: tensor,
    WIDTH: constexpr,
    STRIDE: constexpr,
    OUT_STRIDE: constexpr,
    SLOTS: constexpr,
    SIZE: constexpr,
    TOKENS: constexpr,
    BLOCK: constexpr,
) -> None:
    """Add up each token's rows. With `taps`, first convolve them backward in time."""
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    present, inside = token < length, channel < WIDTH
    total = tl.zeros([TOKENS, BLOCK], tl.float32)
    for slot in range(SLOTS):
        row = look_up(inverse, token * SLOTS + slot, present)
        if taps is None:
            total += load_rows(x, row * STRIDE, present, channel, inside)
        else:
            own = tl.load(segment + row, present, other=-1)
            for lag in tl.static_range(SIZE):
                reached = tl.load(segment + row + lag, row + lag < length * SLOTS, other=-2) == own
                tap = tl.load(taps + (SIZE - 1 - lag) * STRIDE + channel, inside, other=0.0)
                later = load_rows(x, (row + lag) * STRIDE, reached, channel, inside)
                total += later * tap.to(tl.float32)[None, :]
    store_rows(out, token * OUT_STRIDE, present, channel, inside, total)


COLLECT_TILE = 8, 256  # tokens, channels


def collect(
    x: Tensor, inverse: Tensor | None, segment: Tensor | None, taps: Tensor | None, out: Tensor
) -> None:
    """Fill `out`, [tokens, C], from `x`, [rows, C]. `taps` is [size, C], with the strides of x."""
    (length, width), (tokens, block) = out.shape, COLLECT_TILE
    constants = width, x.stride(0), out.stride(0), x.shape[0] // length
    size = 1 if taps is None else taps.shape[0]
    programs = blocks(length, tokens) * blocks(width, block)
    tensors = x, inverse, segment, taps, out
    launch(collect_rows, programs, *tensors, length, *constants, size, tokens, block)
