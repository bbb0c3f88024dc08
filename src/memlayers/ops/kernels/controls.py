"""A scalar decay and the write's numbers, from their projections, in one launch each way.

The plain forms are `Dynamics` and `WriteRule` in layers/recurrence.py.
"""

# A tuple's length depends on RULE.
# mypy: disable-error-code="misc"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import rows
from memlayers.ops.kernels.launch import Tensors, contiguous, opaque
from memlayers.ops.kernels.rows import load_rows, sigmoid, store_rows
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import blocks
from memlayers.ops.modes import first_order_only

ROWS = constexpr(32)


@triton.jit
def _softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))  # below 0.01, 1 + small would round much of it away
    series = small * (1 - small * (1 / 2 - small / 3))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _per_head(x: tensor, head: tensor, inside: tensor) -> tensor:
    return tl.load(x + head, inside, other=0.0).to(tl.float32)[None, :]


@kernel
def control_rows(
    x: tensor,
    parameters: tl.tuple,
    out: tl.tuple,
    dx: tensor,
    partials: tensor,
    length: tensor,
    STRIDE: constexpr,
    WIDTH: constexpr,
    HEADS: constexpr,
    RULE: constexpr,
    MIN_PROCESS_VAR: constexpr,
    MAX_WRITE_LOGIT: constexpr,
    EARLY: constexpr = False,
) -> None:
    """Given `dx` this is the backward, and `out` holds the outputs' gradients."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head = tl.arange(0, triton.next_power_of_2(HEADS))
    present, inside = row < length, head < HEADS
    rows.wait_for_inputs(EARLY)
    rate = tl.exp(_per_head(parameters[0], head, inside))
    decay = load_rows(x, row * STRIDE, present, head, inside)
    decay += _per_head(parameters[1], head, inside)
    step = _softplus(decay)
    results = (-rate * step, step)
    if RULE != "additive":
        write = load_rows(x + HEADS, row * STRIDE, present, head, inside)
        results = (results[0], sigmoid(write))
    if RULE == "bayesian":
        write += _per_head(parameters[2], head, inside)
        noise = load_rows(x + 2 * HEADS, row * STRIDE, present, head, inside)
        noise += _per_head(parameters[3], head, inside)
        variance = MIN_PROCESS_VAR + _softplus(noise)
        limited = tl.clamp(write, -MAX_WRITE_LOGIT, MAX_WRITE_LOGIT, tl.PropagateNan.ALL)
        ratio = tl.exp(-limited)
        results = (results[0], variance, variance * ratio)
    pulls = ()
    for index in tl.static_range(len(results)):
        if dx is None:
            store_rows(out[index], row * HEADS, present, head, inside, results[index])
        else:
            pulls = pulls + (load_rows(out[index], row * HEADS, present, head, inside),)
    if dx is not None:
        # Each part's gradient, which is also that of its bias.
        parts = (-rate * pulls[0] * sigmoid(decay),)
        if RULE == "additive":
            parts = (parts[0] + pulls[1] * sigmoid(decay),)
        elif RULE == "delta":
            parts = parts + (pulls[1] * results[1] * sigmoid(-write),)
        else:
            dwrite = tl.where(write == limited, -pulls[2] * results[2], 0.0)
            parts = parts + (dwrite, (pulls[1] + pulls[2] * ratio) * sigmoid(noise))
        partials += tl.program_id(0).to(tl.int64) * ((len(parts) + 1) * HEADS) + head
        tl.store(partials, tl.sum(pulls[0] * results[0], 0), inside)
        for index in tl.static_range(len(parts)):
            store_rows(dx + index * HEADS, row * WIDTH, present, head, inside, parts[index])
            tl.store(partials + (index + 1) * HEADS, tl.sum(parts[index], 0), inside)
        unused = len(parts) * HEADS + tl.arange(0, triton.next_power_of_2(WIDTH))
        store_rows(dx, row * WIDTH, present, unused, unused < WIDTH, 0.0)


def _shape(x: Tensor, parameters: list[Tensor]) -> tuple[int, ...]:
    return x.shape[0], x.stride(0), x.shape[1], parameters[0].shape[0]


@opaque
def controls_forward(
    x: Tensor, parameters: list[Tensor], rule: str, limits: list[float], out_shape: list[int]
) -> Tensors:
    shape = _shape(x, parameters)
    count, programs = 3 if rule == "bayesian" else 2, blocks(shape[0], ROWS.value)
    out = tuple(x.new_empty(out_shape, dtype=torch.float32) for _ in range(count))
    tensors = x, tuple(parameters), out, None, None
    rows.launch_early(control_rows, programs, *tensors, *shape, rule, *limits)
    return out


@opaque
def controls_backward(
    x: Tensor, parameters: list[Tensor], rule: str, limits: list[float], dout: list[Tensor]
) -> Tensors:
    shape = _shape(x, parameters)
    count, programs = len(dout) + (rule != "additive"), blocks(shape[0], ROWS.value)
    dx, partials = x.new_empty(x.shape), dout[0].new_empty(programs, count, shape[3])
    tensors = x, tuple(parameters), tuple(dout), dx, partials
    rows.launch(control_rows, programs, *tensors, *shape, rule, *limits)
    return dx, rows.add_up(partials, parameters[0].dtype)


class Controls(torch.autograd.Function):
    """The decay's logarithm, and then the step size, the delta rule's rate, or ℓ² and r².

    `x` starts with the projections: decay, write, noise. The parameters are A_log and the biases.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        x, rule, limits, out_shape, *parameters = args
        ctx.save_for_backward(x, *parameters)
        ctx.settings = rule, limits
        return controls_forward(x, parameters, rule, limits, out_shape)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *dout: Tensor) -> Tensors:
        x, *parameters = ctx.saved_tensors
        dx, sums = controls_backward(x, parameters, *ctx.settings, list(contiguous(*dout)))
        return dx, None, None, None, *sums.unbind()[: len(parameters)]
