"""Argument checks. Tensors are expanded, not copied, and nothing here waits on a GPU."""

import math
from collections.abc import Callable
from numbers import Real

import torch
from torch import Tensor

from memlayers.ops.modes import is_traced
from memlayers.ops.types import Filter, Inputs, State, count_sequences, state_dtype

MAX_HEAD_DIM = 2**14  # for D and m; one head's state is then 1 GiB

# What an argument must be when it is given as a number. A tensor's values are never read.
_FINITE = ("finite", lambda x: -math.inf < x < math.inf)
_LOG_FRACTION = ("at most 0", lambda x: x <= 0)
_VARIANCE = ("finite and at least 0", lambda x: 0 <= x < math.inf)
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "weight": _FINITE,
    "rate": _FINITE,
    "log_decay": _LOG_FRACTION,
    "log_carry": _LOG_FRACTION,
    "process_var": _VARIANCE,
    "prior_var": _VARIANCE,
    "obs_var": ("finite and above 0", lambda x: 0 < x < math.inf),
}


def check_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | float | None,
    angle: Tensor | None,
    state: State | None,
    cu_seqlens: Tensor | None,
    return_state: bool,
) -> Inputs:
    """Check the arguments that all rules share."""
    q, k, v = _check_qkv(q, k, v)
    dim = k.shape[3]
    if angle is not None:
        if dim % 2:
            raise ValueError(f"angle turns pairs of channels, so D must be even, but D = {dim}")
        angle = _per_channel("angle", angle, v, "D/2", dim // 2)
    if isinstance(log_decay, Tensor) and log_decay.ndim == 4:
        label, channels = ("D", dim) if angle is None else ("D/2", dim // 2)
        log_decay = _per_channel("log_decay", log_decay, v, label, channels)
    elif log_decay is not None:
        log_decay = per_token("log_decay", log_decay, v)
    if cu_seqlens is not None:
        _check_cu_seqlens(cu_seqlens, v)
    mean = None
    if state is not None:
        if not isinstance(state, State):
            raise TypeError(
                f"state has type {type(state).__name__}, but must be an ops.State or None"
            )
        mean = check_mean(state.mean, k, v, count_sequences(v, cu_seqlens))
    return Inputs(q, k, v, log_decay, angle, mean, cu_seqlens, return_state)


def check_mean(mean: Tensor, k: Tensor, v: Tensor, total: int) -> Tensor:
    """The means of `total` states."""
    shape = (total, v.shape[2], k.shape[3], v.shape[3])
    return _state_part("state.mean", mean, v, "[N, H, D, m]", shape)


def check_filter(
    inputs: Inputs,
    process_var: Tensor | float,
    obs_var: Tensor | float,
    prior_var: Tensor | float,
    log_carry: Tensor | float | None,
    state: State | None,
) -> Filter:
    """Check the Bayesian rule's own arguments."""
    v, dim = inputs.v, inputs.k.shape[3]
    if isinstance(obs_var, Tensor) and obs_var.ndim == 4:
        groups = obs_var.shape[3]
        if groups == 0 or v.shape[3] % groups:
            raise ValueError(f"obs_var has G = {groups} groups, which must divide m = {v.shape[3]}")
        obs_var = _per_channel("obs_var", obs_var, v, "G", groups)
    else:
        obs_var = per_token("obs_var", obs_var, v).unsqueeze(3)
    shape = (count_sequences(v, inputs.cu_seqlens), v.shape[2], obs_var.shape[3], dim, dim)
    if state is None:
        cov = _prior(prior_var, v, dim).expand(shape)
    else:
        cov = _state_part("state.cov", state.cov, v, "[N, H, G, D, D]", shape)
    carry = None if log_carry is None else per_token("log_carry", log_carry, v)
    return Filter(per_token("process_var", process_var, v), obs_var, carry, cov)


def per_token(name: str, x: Tensor | float, v: Tensor) -> Tensor:
    """A number or a tensor, as [B, T, H]."""
    if not isinstance(x, Tensor):
        x = torch.full((), _number(name, x), dtype=state_dtype(v.dtype), device=v.device)
    return _expand(name, x, v, "[B, T, H]", tuple(v.shape[:3]))


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, x, axes in (("v", v, "H, m"), ("k", k, "Hk, D"), ("q", q, "Hk, D")):
        if _floating(name, x, v).ndim != 4 or 0 in x.shape[2:]:
            raise _shape_error(name, x, f"be [B, T, {axes}], with at least one head and channel")
        if x.shape[3] > MAX_HEAD_DIM:
            raise _shape_error(name, x, f"be [B, T, {axes}], with at most {MAX_HEAD_DIM} channels")
    if q.shape != k.shape:
        raise _shape_error("q", q, f"match k, {list(k.shape)}")
    if v.shape[:2] != k.shape[:2]:
        raise _shape_error("v", v, f"start with the [B, T] of k, {list(k.shape[:2])}")
    if v.shape[2] % k.shape[2]:
        raise _shape_error("v", v, f"have a multiple of the {k.shape[2]} heads of k")
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _check_cu_seqlens(cu_seqlens: Tensor, v: Tensor) -> None:
    if _tensor("cu_seqlens", cu_seqlens, v).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens is {cu_seqlens.dtype}, but must be int32 or int64")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise _shape_error("cu_seqlens", cu_seqlens, "be [N + 1], for N ≥ 1 sequences")
    if v.shape[0] != 1:
        raise ValueError(f"cu_seqlens packs one row, so B must be 1, but B = {v.shape[0]}")
    if cu_seqlens.is_cpu and not is_traced(cu_seqlens):
        bounds = cu_seqlens.tolist()
        if bounds[0] != 0 or bounds[-1] > v.shape[1] or bounds != sorted(bounds):
            raise ValueError(
                f"cu_seqlens is {cu_seqlens}, but must start at 0, never fall, "
                f"and end at T = {v.shape[1]} or before"
            )


def _prior(prior_var: Tensor | float, v: Tensor, dim: int) -> Tensor:
    eye = torch.eye(dim, dtype=state_dtype(v.dtype), device=v.device)
    if isinstance(prior_var, Tensor):
        per_head = _expand("prior_var", prior_var, v, "[H]", (v.shape[2],))
        return per_head.to(eye.dtype)[:, None, None, None] * eye
    return eye if _number("prior_var", prior_var) == 1 else prior_var * eye


def _state_part(name: str, x: Tensor | None, v: Tensor, axes: str, shape: tuple) -> Tensor:
    x = _floating(name, x, v)
    if x.shape != shape:
        raise _shape_error(name, x, f"be {axes} = {list(shape)}")
    return x.to(state_dtype(v.dtype))


def _per_channel(name: str, x: Tensor, v: Tensor, label: str, channels: int) -> Tensor:
    axes, shape = f"[B, T, H, {label}]", (*v.shape[:3], channels)
    if _floating(name, x, v).ndim != 4 or x.shape[3] != channels:
        raise _shape_error(name, x, f"be {axes} = {list(shape)}")
    return _expand(name, x, v, axes, shape)


def _expand(name: str, x: Tensor, v: Tensor, axes: str, shape: tuple) -> Tensor:
    if _floating(name, x, v).shape == shape:
        return x
    sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(got != 1 and got != want for got, want in sizes):
        raise _shape_error(name, x, f"broadcast to {axes} = {list(shape)}")
    return x.expand(shape)


def _number(name: str, x: float) -> float:
    if not isinstance(x, (float, int, Real)):
        raise TypeError(f"{name} has type {type(x).__name__}, but must be a number or a tensor")
    needs, holds = _RANGES[name]
    if not holds(x):
        raise ValueError(f"{name} is {x}, but must be {needs}")
    return x


def _tensor(name: str, x: object, v: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}, but must be a tensor")
    if x.device != v.device:
        raise ValueError(f"{name} is on {x.device}, but must be on {v.device}, as v is")
    return x


def _floating(name: str, x: object, v: Tensor) -> Tensor:
    x = _tensor(name, x, v)
    if not x.is_floating_point():
        raise TypeError(f"{name} is {x.dtype}, but must be a floating-point tensor")
    return x


def _shape_error(name: str, x: Tensor, needs: str) -> ValueError:
    return ValueError(f"{name} has shape {list(x.shape)}, but must {needs}")
