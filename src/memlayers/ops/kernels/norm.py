"""RMS norm, with the mixture of each token's reads before it and the output gate after it.

The plain form is `Norm` in layers/norm.py.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, opaque
from memlayers.ops.kernels.rows import load_rows, look_up, sigmoid, silu_slope, store_rows
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.modes import first_order_only

TILE = 1024  # elements
BACKWARD_STEPS = 8  # tiles that share one partial sum of the scale's gradient


@kernel
def mix_and_norm(
    y: tensor,
    scale: tensor,
    gate: tensor,
    weights: tensor,
    inverse: tensor,
    out: tensor,
    gradients: tl.tuple,
    length: tensor,
    EPS: constexpr,
    HEADS: constexpr,
    DIM: constexpr,
    SLOTS: constexpr,
    GATE_STRIDE: constexpr,
    TOKENS: constexpr,
    STEPS: constexpr,
    BACKWARD: constexpr = False,
    EARLY: constexpr = False,
) -> None:
    """The backward fills `gradients`, and finds the output's gradient in `out`."""
    BLOCK: constexpr = triton.next_power_of_2(DIM)
    WIDTH: constexpr = HEADS * DIM
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    head, inside = tl.program_id(0) % HEADS, column < DIM
    channel = head * DIM + column
    rows.wait_for_inputs(EARLY)
    scales = tl.load(scale + column, inside, other=0.0).to(tl.float32)[None, :]
    dscales = tl.zeros([TOKENS, BLOCK], tl.float32)
    for step in range(STEPS):
        token = (program // HEADS * STEPS + step) * TOKENS + tl.arange(0, TOKENS)
        present = token < length
        mixed, reads = tl.zeros([TOKENS, BLOCK], tl.float32), ()
        for slot in tl.static_range(SLOTS):
            start = look_up(inverse, token * SLOTS + slot, present) * WIDTH
            read, weight = load_rows(y, start, present, channel, inside), 1.0
            if weights is not None:
                weight = tl.load(weights + token * SLOTS + slot, present, other=0.0)[:, None]
            mixed += read * weight
            reads = reads + ((start, read, weight),)
        opening = 1.0
        if gate is not None:
            logit = load_rows(gate, token * GATE_STRIDE, present, channel, inside)
            share = sigmoid(logit)
            opening = logit * share
        if BACKWARD:
            dout = load_rows(out, token * WIDTH, present, channel, inside)
        shrink = tl.rsqrt(tl.sum(mixed * mixed, 1) * (1 / DIM) + EPS)[:, None]
        unit = mixed * shrink
        if not BACKWARD:
            store_rows(out, token * WIDTH, present, channel, inside, unit * scales * opening)
        else:
            if gate is not None:
                dgate = dout * unit * scales * silu_slope(logit, share)
                store_rows(gradients[2], token * WIDTH, present, channel, inside, dgate)
            dscales += dout * opening * unit
            dunit = dout * opening * scales
            dmixed = (dunit - unit * (tl.sum(dunit * unit, 1) * (1 / DIM))[:, None]) * shrink
            for slot in tl.static_range(SLOTS):
                start, read, weight = reads[slot]
                store_rows(gradients[0], start, present, channel, inside, dmixed * weight)
                if weights is not None:
                    at = (token * SLOTS + slot) * HEADS + head
                    tl.store(gradients[3] + at, tl.sum(dmixed * read, 1), present)
    if BACKWARD:
        tl.store(gradients[1] + program * DIM + column, tl.sum(dscales, 0), inside)


def _plan(y: Tensor, gate: Any, weights: Any, eps: float, steps: int) -> tuple[int, tuple]:
    """The number of programs, and the kernel's arguments from `length` on."""
    slots, (heads, dim) = 1 if weights is None else weights.shape[1], y.shape[-2:]
    length, tokens = y.numel() // (heads * dim * slots), max(TILE // rows.power_of_2(dim), 1)
    stride = 0 if gate is None else gate.stride(0)
    programs = blocks(length, tokens * steps) * heads
    return programs, (length, eps, heads, dim, slots, stride, tokens, steps)


@opaque
def norm_forward(
    y: Tensor,
    scale: Tensor,
    gate: Tensor | None,
    weights: Tensor | None,
    inverse: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> Tensors:
    programs, shape = _plan(y, gate, weights, eps, 1)
    out = y.new_empty(shape[0], y.shape[-2] * y.shape[-1], dtype=dtype)
    rows.launch_early(mix_and_norm, programs, y, scale, gate, weights, inverse, out, None, *shape)
    return (out,)


@opaque
def norm_backward(
    y: Tensor,
    scale: Tensor,
    gate: Tensor | None,
    weights: Tensor | None,
    inverse: Tensor | None,
    eps: float,
    dout: Tensor,
) -> Tensors:
    programs, shape = _plan(y, gate, weights, eps, BACKWARD_STEPS)
    dy, dscale = torch.empty_like(y), y.new_empty(programs, y.shape[-1], dtype=torch.float32)
    dgate = None if gate is None else gate.new_empty(gate.shape)
    dweights = None if weights is None else weights.new_empty(*weights.shape, y.shape[-2])
    tensors = y, scale, gate, weights, inverse, dout, (dy, dscale, dgate, dweights)
    rows.launch(mix_and_norm, programs, *tensors, *shape, BACKWARD=True)
    return (
        dy,
        rows.add_up(dscale, scale.dtype),
        dgate,
        None if dweights is None else dweights.sum(2),
    )


class MixAndNorm(torch.autograd.Function):
    """`norm_forward`, from contiguous [..., heads, width] to [tokens, heads · width]."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:5])
        ctx.eps = args[5]
        return norm_forward(*args)[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> Tensors:
        return *norm_backward(*ctx.saved_tensors, ctx.eps, dout.contiguous()), None, None, None
