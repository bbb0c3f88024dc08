"""All that lies between a layer's two projections, as one autograd node with one replay each way.

Gated DeltaNet's and Mamba-2's kernels take less time than four nodes take on the host. This chains
the same launchers, for whole rows that start from an empty state.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from memlayers.ops.kernels.controls import controls_backward, controls_forward
from memlayers.ops.kernels.convolution import convolve_backward, convolve_forward
from memlayers.ops.kernels.launch import Tensors, contiguous, replayed
from memlayers.ops.kernels.mean import mean_backward, mean_forward
from memlayers.ops.kernels.norm import norm_backward, norm_forward
from memlayers.ops.kernels.rehearsal import rehearse_once
from memlayers.ops.modes import first_order_only, needs_gradients


class Block(NamedTuple):
    heads: tuple[int, ...]  # Hk, D, H, m
    widths: tuple[int, ...]  # of the projection's parts: q, k and v; the gate; the controls
    rule: str  # "delta", or "additive" with the step size as its weight
    limits: tuple[float, ...]  # of `Controls`
    unit_eps: float
    norm_eps: float
    return_state: bool


@replayed
def _forward(
    by_token: Tensor, weights: Tensors, shape: tuple[int, int], block: Block, training: bool
) -> Tensors:
    taps, scale, *parameters = weights
    gate = by_token.narrow(1, block.widths[0], block.widths[1])
    controls = by_token.narrow(1, sum(block.widths[:2]), block.widths[2])
    q, k, v = convolve_forward(
        by_token, None, taps, None, None, None, [*shape, *block.heads], block.unit_eps
    )
    log_decay, strength = controls_forward(
        controls, parameters, block.rule, block.limits, v.shape[:3]
    )
    erase = block.rule == "delta"
    flags = erase, False, block.return_state, training, False  # no errors, and no twist
    y, errors, final, history, scores, solves, scales, *_ = mean_forward(
        q, k, v, None, strength, log_decay, None, None, None, None, *flags
    )
    saved: Tensors = ()
    if training:  # from q on, in the order of `mean_backward`'s arguments
        saved = gate, controls, y, scores, solves, q, k, None, strength, log_decay
        saved += errors if erase else v, history, scales
    del q, k, v, scores, solves, scales
    return *norm_forward(y, scale, gate, None, None, block.norm_eps, gate.dtype), final, *saved


@replayed
def _backward(dout: Tensor, dfinal: Tensor | None, saved: list[Any], block: Block) -> Tensors:
    """`saved` is emptied, so that each part is freed once its launcher has read it."""
    by_token, taps, scale, a_log, dt_bias, gate, controls, y, scores, solves, *scanned = saved
    parameters, prepared = [a_log, dt_bias], [scores, solves]
    del saved[:], scores, solves
    dy, dscale, dgate, _ = norm_backward(y, scale, gate, None, None, block.norm_eps, dout)
    del y
    flags = block.rule == "delta", False, False, False  # no given mean, twist or stretch
    _, _, *dqkv, _, dstrength, ddecay, _ = mean_backward(
        *scanned, prepared, dy, None, dfinal, None, *flags
    )
    del scanned, dy
    dcontrols, sums = controls_backward(
        controls, parameters, block.rule, block.limits, [ddecay, dstrength]
    )
    dby_token, _, dtaps = convolve_backward(
        by_token, None, taps, None, None, None, None, [*dqkv, dgate, dcontrols], block.unit_eps
    )
    return dby_token, dtaps, dscale, sums[0], sums[1]


class _OneNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensors:
        shape, ctx.block, training, by_token, *weights = args
        out, final, *saved = _forward(by_token, weights, shape, ctx.block, training)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(by_token, *weights, *saved)
        return out, final

    @staticmethod
    @first_order_only
    def backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None) -> Tensors:
        saved = list(ctx.saved_tensors)
        if not torch.compiler.is_compiling():  # as compiled autograd may be
            ctx.maybe_clear_saved_tensors()
        if unread := dout is None:
            dout = saved[0].new_zeros(saved[0].shape[0], ctx.block.widths[1])
        dby_token, dtaps, dscale, *rest = _backward(*contiguous(dout, dfinal), saved, ctx.block)
        return None, None, None, dby_token, dtaps, None if unread else dscale, *rest


def run_block(block: Block, shape: tuple[int, ...], by_token: Tensor, *weights: Tensor) -> Any:
    """The gated reads, [B · T, H · m], and the final means. `shape` is B and T.

    The weights are the convolution's, the norm's, `A_log` and `dt_bias`.
    """
    tensors = contiguous(by_token, *weights)
    training = needs_gradients(*tensors)

    def on_one_token() -> Tensor:
        first = tensors[0].detach()[:1].requires_grad_(training)
        return _OneNode.apply((1, 1), block, training, first, *(x.detach() for x in tensors[1:]))[0]

    rehearse_once((block, training, by_token.dtype), by_token, on_one_token)
    return _OneNode.apply(shape, block, training, *tensors)
