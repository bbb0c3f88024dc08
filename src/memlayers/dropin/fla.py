"""FLA's most used calls, with its names, order and defaults. See docs/fla.md."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from memlayers import ops
from memlayers.layers.convolution import to_length
from memlayers.layers.linear import widen

Result = tuple[Tensor, Tensor | None]

# These steer FLA's kernels, and do not change the result.
_HINTS = (
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
)
_UNSUPPORTED = {
    "cp_context": "context parallelism",
    "gv": "a decay for each value channel",
    "head_first": "the layout [B, H, T, ...]",
    "return_intermediate_states": "returning each chunk's state",
}


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    **options: Any,
) -> Result:
    """The delta rule at the rate `beta`, [B, T, H], with the log decay `g`."""
    if beta.ndim != 3:
        raise NotImplementedError(f"beta must be [B, T, H], but has shape {list(beta.shape)}")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if use_beta_sigmoid_in_kernel:
        beta = widen(beta).sigmoid() * (2 if allow_neg_eigval else 1)
    if use_gate_in_kernel:
        g = _log_decay(g, A_log, dt_bias, lower_bound)
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return _run(ops.delta, q, k, v, beta, g, *common, **options)


# KDA differs only in that `g` is [B, T, H, D], which the op reads from its shape.
chunk_kda = chunk_gated_delta_rule


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **options: Any,
) -> Result:
    """The same function, with an optional further log decay `gk` for each key channel."""
    if gk is not None:
        if options.pop("use_gate_in_kernel", False):
            g = _log_decay(g, options.get("A_log"), options.get("dt_bias"), None)
        g = gk if g is None else widen(g)[..., None] + gk
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    common = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return chunk_gated_delta_rule(q, k, v, g, beta, *common, gv=gv, **options)


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    """The additive rule with the log decay `g`, [B, T, H, D]."""
    common = scale, initial_state, output_final_state, False
    return _run(ops.additive, q, k, v, None, g, *common, **options)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Result:
    """The additive rule with the log decay `g`, [B, T, H], or `g_gamma`, [H]."""
    if g is not None and g_gamma is not None:
        raise ValueError("give g or g_gamma, not both")
    log_decay = g_gamma if g is None else g
    return chunk_gla(q, k, v, log_decay, scale, initial_state, output_final_state, **options)


def _run(
    op: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strength: Tensor | None,
    log_decay: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalise: bool,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,  # its former name
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
    **options: Any,
) -> Result:
    for name, value in options.items():
        if name not in _HINTS and name not in _UNSUPPORTED:
            raise TypeError(f"unexpected argument {name!r}")
        if name in _UNSUPPORTED and value is not None and value is not False:
            raise NotImplementedError(f"{name}: memlayers does not support {_UNSUPPORTED[name]}")

    def turn(state: Tensor) -> Tensor:
        return state.mT.contiguous() if state_v_first or transpose_state_layout else state

    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q, k = (to_length(q, scale), to_length(k, 1.0)) if normalise else (q * scale, k)
    y, state = op(
        q,
        k,
        v,
        strength,
        log_decay=log_decay,
        state=None if initial_state is None else ops.State(turn(initial_state)),
        return_state=output_final_state,
        cu_seqlens=cu_seqlens,
        backend=backend,
    )
    return y.to(q.dtype), None if state is None else turn(state.mean)


def _log_decay(
    g: Tensor | None, log_rate: Tensor | None, bias: Tensor | None, lower_bound: float | None
) -> Tensor:
    """From a gate's raw projection, [B, T, H] or [B, T, H, D]."""
    if g is None:
        raise ValueError("use_gate_in_kernel needs g")
    g = widen(g) if bias is None else widen(g) + bias.view(g.shape[2:])
    rate = 1 if log_rate is None else widen(log_rate).exp().view(-1, *[1] * (g.ndim - 3))
    return -rate * F.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
