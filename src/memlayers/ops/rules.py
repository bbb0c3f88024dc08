"""The public calls. Each checks its arguments and hands them to a back end.

All three run, for each head,

    M̄ = A M          M = M̄ + w eᵀ          y = Mᵀ q

and differ only in the write vector w and the error e.
"""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from memlayers.ops import compose, reference
from memlayers.ops.arguments import check_filter, check_inputs, per_token
from memlayers.ops.dispatch import load_backend, resolve_backend
from memlayers.ops.modes import is_traced, refuse_tangents
from memlayers.ops.types import Diagnostics, Inputs, State

SMALL_STATE = 2**16  # elements; above it, matrix products beat the loop even for one token
FAINT_NOISE = 50  # a prior this many times ℓ² + r² leaves too few digits for 16-bit gradients


def additive(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor | float | None = None,
    *,
    log_decay: Tensor | float | None = None,
    angle: Tensor | None = None,
    state: State | None = None,
    return_state: bool = True,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, State | None]:
    """Add each value to the memory: w = weight · k and e = v.

    Args:
        q, k: [B, T, Hk, D], used as given, with no scale or normalisation.
        v: [B, T, H, m]. Head h uses key head h // (H / Hk).
        weight: a number, or a tensor that broadcasts to [B, T, H]. None is 1.
        log_decay: at most 0; [B, T, H], or [B, T, H, D] (D/2 with `angle`). −inf forgets all.
        angle: [B, T, H, D/2]. Each step turns the channels (2i, 2i + 1) by it.
        state: where each sequence starts; empty if None. It is never changed.
        return_state: if false, the returned state is None.
        cu_seqlens: [N + 1], the borders of N sequences packed into one row.
        backend: "reference", "chunked", "triton", or "auto" for the fastest.

    Returns:
        The reads y, [B, T, H, m], and the state after each sequence's last token.
    """
    inputs = check_inputs(q, k, v, log_decay, angle, state, cu_seqlens, return_state)
    strength = None if weight is None else per_token("weight", weight, inputs.v)
    return _write_along_keys(inputs, strength, False, backend)


def delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rate: Tensor | float,
    *,
    log_decay: Tensor | float | None = None,
    angle: Tensor | None = None,
    state: State | None = None,
    return_state: bool = True,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, State | None]:
    """Correct what the memory holds under each key: w = rate · k and e = v − M̄ᵀk.

    `rate` is a number, or a tensor that broadcasts to [B, T, H]. The recurrence is stable while
    0 ≤ rate · ‖k‖² ≤ 2. The rest is as in `additive`.
    """
    inputs = check_inputs(q, k, v, log_decay, angle, state, cu_seqlens, return_state)
    return _write_along_keys(inputs, per_token("rate", rate, inputs.v), True, backend)


class _Common(TypedDict, total=False):
    log_decay: Tensor | float | None
    angle: Tensor | None
    state: State | None
    return_state: bool
    cu_seqlens: Tensor | None
    backend: str


@overload
def bayesian(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    process_var: Tensor | float,
    obs_var: Tensor | float,
    prior_var: Tensor | float = ...,
    log_carry: Tensor | float | None = ...,
    *,
    diagnostics: Literal[False] = ...,
    **common: Unpack[_Common],
) -> tuple[Tensor, State | None]: ...
@overload
def bayesian(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    process_var: Tensor | float,
    obs_var: Tensor | float,
    prior_var: Tensor | float = ...,
    log_carry: Tensor | float | None = ...,
    *,
    diagnostics: Literal[True],
    **common: Unpack[_Common],
) -> tuple[Tensor, State | None, Diagnostics]: ...
def bayesian(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    process_var: Tensor | float,
    obs_var: Tensor | float,
    prior_var: Tensor | float = 1.0,
    log_carry: Tensor | float | None = None,
    *,
    diagnostics: bool = False,
    log_decay: Tensor | float | None = None,
    angle: Tensor | None = None,
    state: State | None = None,
    return_state: bool = True,
    cu_seqlens: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, State | None] | tuple[Tensor, State | None, Diagnostics]:
    """Correct the memory by a Kalman filter's gain: w = β P̄ k and e = v − M̄ᵀk, where

        P̄ = κ A P Aᵀ + ℓ² I        β = 1 / (r² + kᵀP̄k)        P = P̄ − w wᵀ / β

    Args:
        process_var: ℓ² ≥ 0; a number, or a tensor that broadcasts to [B, T, H].
        obs_var: r² > 0; the same, or [B, T, H, G] to split the values into G noise groups.
        prior_var: P starts at this times I when no state is given; a number or [H].
        log_carry: log κ ≤ 0, like `process_var`. None keeps all of P; −inf gives the delta rule.
        diagnostics: also return each token's read variance, gain and surprise.

    The rest is as in `additive`.
    """
    inputs = check_inputs(q, k, v, log_decay, angle, state, cu_seqlens, return_state)
    noise = check_filter(inputs, process_var, obs_var, prior_var, log_carry, state)
    name = _choose(backend, inputs)
    if name == "reference":
        y, final, report = reference.bayesian(inputs, noise, diagnostics)
    else:
        dtype = inputs.v.dtype
        if name == "triton" and state is None and _is_faint(process_var, obs_var, prior_var):
            inputs = inputs._replace(q=inputs.q.float(), k=inputs.k.float(), v=inputs.v.float())
        y, final, report = _compose(name, compose.bayesian, inputs, noise, diagnostics)
        y = y.to(dtype)
    return (y, final) if report is None else (y, final, report)


def _is_faint(process_var: Any, obs_var: Any, prior_var: Any) -> bool:
    """Whether gradients would need float32. Asking that of tensors would make the host wait."""
    known = not any(isinstance(x, Tensor) for x in (process_var, obs_var, prior_var))
    return known and torch.is_grad_enabled() and prior_var > FAINT_NOISE * (process_var + obs_var)


def _write_along_keys(
    inputs: Inputs, strength: Tensor | None, erase: bool, backend: str
) -> tuple[Tensor, State | None]:
    name = _choose(backend, inputs)
    if name == "reference":
        return reference.write_along_keys(inputs, strength, erase)
    return _compose(name, compose.write_along_keys, inputs, strength, erase)


def _compose(name: str, rule: Callable[..., Any], *arguments: Any) -> Any:
    refuse_tangents(arguments)
    backend: Any = load_backend(name)
    if name == "triton" and not is_traced(arguments[0].k):
        backend.rehearse(rule, backend, *arguments)
    return rule(backend, *arguments)


def _choose(backend: str, inputs: Inputs) -> str:
    k, v = inputs.k, inputs.v
    name = resolve_backend(backend, k.device, k.dtype, k.shape[3])
    # A chunk of one token is one step of the loop, which has less to set up.
    one_token = name == "chunked" and k.shape[1] == 1 and inputs.cu_seqlens is None
    return "reference" if one_token and v.numel() * k.shape[3] <= SMALL_STATE else name
