"""The MLP's activation in one pass. The plain form is in `MLP.forward`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, opaque
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.modes import first_order_only

BLOCK = constexpr(1024)


@triton.jit
def gate_halves(x: tensor, out: tensor, dout: tensor, WIDTH: constexpr) -> None:
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    start = (tl.program_id(0) // BLOCKS).to(tl.int64) * WIDTH
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside, at = column < WIDTH, 2 * start + column
    logit = tl.load(x + at, inside, other=0.0).to(tl.float32)
    up = tl.load(x + at + WIDTH, inside, other=0.0).to(tl.float32)
    share = rows.sigmoid(logit)
    if dout is None:
        tl.store(out + start + column, logit * share * up, inside)
    else:
        dy = tl.load(dout + start + column, inside, other=0.0).to(tl.float32)
        tl.store(out + at, dy * up * rows.silu_slope(logit, share), inside)
        tl.store(out + at + WIDTH, dy * logit * share, inside)


@opaque
def swiglu(x: Tensor, dout: Tensor | None) -> Tensors:
    """SiLU of the first half times the second; or, given that product's gradient, the one of x."""
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width) if dout is None else torch.empty_like(x)
    programs = x.numel() // x.shape[-1] * blocks(width, BLOCK.value)
    rows.launch(gate_halves, programs, x, out, dout, width)
    return (out,)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return swiglu(x, None)[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor) -> Tensor:
        return swiglu(*ctx.saved_tensors, dout.contiguous())[0]
