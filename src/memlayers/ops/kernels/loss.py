"""Cross-entropy that reads the logits as they are, with no float32 copy of them."""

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

BLOCK = constexpr(4096)


@triton.jit
def log_sum_rows(logits: tensor, log_sums: tensor, WIDTH: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, total = -3e38, 0.0  # finite, so that a block of −inf makes no NaN
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * WIDTH + column, column < WIDTH, other=-float("inf"))
        higher = tl.maximum(peak, tl.max(x.to(tl.float32)))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x.to(tl.float32) - higher))
        peak = higher
    tl.store(log_sums + row, peak + tl.log(total))


@triton.jit
def softmax_errors(
    logits: tensor, targets: tensor, log_sums: tensor, dloss: tensor, out: tensor, WIDTH: constexpr
) -> None:
    BLOCKS: constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
    target = tl.load(targets + row).to(tl.int32)
    error = tl.exp(x - tl.load(log_sums + row)) - tl.where(column == target, 1.0, 0.0)
    error = tl.where(target >= 0, error * tl.load(dloss), 0.0)
    tl.store(out + row * WIDTH + column, error, column < WIDTH)


@opaque
def log_sum_exp(logits: Tensor) -> Tensors:
    log_sums = logits.new_empty(logits.shape[0], dtype=torch.float32)
    rows.launch(log_sum_rows, logits.shape[0], logits, log_sums, logits.shape[1])
    return (log_sums,)


@opaque
def loss_backward(logits: Tensor, targets: Tensor, log_sums: Tensor, dloss: Tensor) -> Tensors:
    out, (length, width) = torch.empty_like(logits), logits.shape
    programs = length * blocks(width, BLOCK.value)
    rows.launch(softmax_errors, programs, logits, targets, log_sums, dloss, out, width)
    return (out,)


class TotalCrossEntropy(torch.autograd.Function):
    """The sum over contiguous [tokens, vocabulary] logits. `ignored` is a negative target."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        (log_sums,), counted = log_sum_exp(logits), targets != ignored
        ctx.save_for_backward(logits, targets, log_sums)
        # The gather also refuses a target outside the vocabulary.
        chosen = logits.gather(1, (targets * counted)[:, None]).squeeze(1)
        return torch.where(counted, log_sums - chosen, 0).sum()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dloss: Tensor) -> Tensors:
        return *loss_backward(*ctx.saved_tensors, dloss), None, None
