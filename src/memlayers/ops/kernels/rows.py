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

from memlayers.ops.kernels.decay import LOG2_E
from memlayers.ops.kernels.launch import Tensors, opaque
from memlayers.ops.kernels.launch import launch as start_kernel
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks

COLLECT_TOKENS, COLLECT_CHANNELS = constexpr(8), constexpr(256)
SUMMED_COLUMNS = constexpr(16)


def launch(function: Any, programs: int, *args: Any, **constants: Any) -> None:
    """Launch, unless the compiler is only asking for shapes. The first argument is a tensor."""
    if not isinstance(args[0], FakeTensor):
        start_kernel(function, programs, *args, **constants)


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
    # Unlike exp and division, these are one instruction each.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu_slope(x: tensor, gate: tensor) -> tensor:
    """The derivative of x · gate, where gate is sigmoid(x)."""
    return gate * (1 + x * (1 - gate))


@kernel
def collect_rows(
    x: tensor,
    inverse: tensor,
    out: tensor,
    length: tensor,
    WIDTH: constexpr,
    OUT_STRIDE: constexpr,
    SLOTS: constexpr,
) -> None:
    BLOCKS: constexpr = (WIDTH + COLLECT_CHANNELS - 1) // COLLECT_CHANNELS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64) * COLLECT_TOKENS + tl.arange(
        0, COLLECT_TOKENS
    )
    channel = tl.program_id(0) % BLOCKS * COLLECT_CHANNELS + tl.arange(0, COLLECT_CHANNELS)
    present, inside = token < length, channel < WIDTH
    total = tl.zeros([COLLECT_TOKENS, COLLECT_CHANNELS], tl.float32)
    for slot in tl.static_range(SLOTS):
        row = look_up(inverse, token * SLOTS + slot, present)
        total += load_rows(x, row * WIDTH, present, channel, inside)
    store_rows(out, token * OUT_STRIDE, present, channel, inside, total)


def collect(x: Tensor, inverse: Tensor, out: Tensor) -> None:
    """Fill the first C columns of `out` with the sum of each token's rows of `x`, [rows, C]."""
    length, (count, width) = out.shape[0], x.shape
    programs = blocks(length, COLLECT_TOKENS.value) * blocks(width, COLLECT_CHANNELS.value)
    launch(collect_rows, programs, x, inverse, out, length, width, out.stride(0), count // length)


@opaque
def sum_rows(x: Tensor, inverse: Tensor, slots: int) -> Tensors:
    """The gradient of copying each token to its rows."""
    out = x.new_empty(x.shape[0] // slots, x.shape[1])
    collect(x.contiguous(), inverse, out)
    return (out,)


@kernel
def add_partials(partials: tensor, out: tensor, length: tensor, WIDTH: constexpr) -> None:
    ROWS: constexpr = 512
    column = tl.program_id(0) * SUMMED_COLUMNS + tl.arange(0, SUMMED_COLUMNS)
    total = tl.zeros([ROWS, SUMMED_COLUMNS], tl.float32)
    for start in range(0, length, ROWS):
        row = start + tl.arange(0, ROWS)
        total += load_rows(partials, row.to(tl.int64) * WIDTH, row < length, column, column < WIDTH)
    tl.store(out + column, tl.sum(total, 0), column < WIDTH)


def add_up(partials: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter's gradient, from each program's share of it. One launch both adds and rounds."""
    out = partials.new_empty(partials.shape[1:], dtype=dtype)
    width = out.numel()
    launch(
        add_partials, blocks(width, SUMMED_COLUMNS.value), partials, out, partials.shape[0], width
    )
    return out
