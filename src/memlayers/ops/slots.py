"""Decoding: one token a sequence, written in place into chosen slots of a state."""

from typing import Any

import torch
from torch import Tensor

from memlayers.ops.arguments import check_filter, check_inputs, check_mean, per_token
from memlayers.ops.dispatch import resolve_backend
from memlayers.ops.matrices import turn_cov, turn_rows
from memlayers.ops.modes import full_precision
from memlayers.ops.types import Filter, Inputs, State, state_dtype

# Each rule's own arguments: those it needs, and those it may have.
_CONTROLS = {
    "additive": ((), ("weight",)),
    "delta": (("rate",), ()),
    "bayesian": (("process_var", "obs_var"), ("log_carry",)),
}


@torch.no_grad()
def step(
    rule: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: State,
    slots: Tensor | None = None,
    *,
    log_decay: Tensor | float | None = None,
    angle: Tensor | None = None,
    backend: str = "auto",
    **controls: Any,
) -> Tensor:
    """Run one token of a rule, and change `state` in place. There are no gradients.

    Args:
        rule: "additive", "delta" or "bayesian".
        q, k, v, log_decay, angle, backend: as that op takes them, with T = 1.
        state: N slots, contiguous and in float32 (float64 for float64 input).
        slots: [B], the slot of each row; no two alike. A row whose slot is negative is idle, and
            reads zero. None gives row b the slot b.
        controls: the op's `weight`; `rate`; or `process_var`, `obs_var` and `log_carry`.

    Returns:
        The reads y, [B, 1, H, m].
    """
    controls = {name: value for name, value in controls.items() if value is not None}
    _check_controls(rule, controls)
    inputs = check_inputs(q, k, v, log_decay, angle, None, None, True)
    k, v = inputs.k, inputs.v
    _check_slots(state, slots, v)
    check_mean(state.mean, k, v, len(state.mean))
    state = state if rule == "bayesian" else State(state.mean)
    strength = noise = None
    if rule == "bayesian":
        # The filter's check wants one covariance for each row. This view stands for them.
        cov = None if state.cov is None else state.cov[:1].expand(len(v), *state.cov.shape[1:])
        variances = controls["process_var"], controls["obs_var"], 1.0
        noise = check_filter(inputs, *variances, controls.get("log_carry"), State(state.mean, cov))
    elif controls:
        strength = per_token(*controls.popitem(), v)
    arguments = inputs, strength, noise, rule != "additive", state, slots
    if resolve_backend(backend, k.device, k.dtype, k.shape[3]) == "triton":
        from memlayers.ops.kernels import step as kernel

        # Autograd cannot see a kernel write, and must not use a state that it saved before.
        torch.autograd.graph.increment_version([part for part in state if part is not None])
        return kernel.step(*arguments)
    with full_precision(v.device):
        return _step_plainly(*arguments)


def _step_plainly(
    inputs: Inputs,
    strength: Tensor | None,
    noise: Filter | None,
    erase: bool,
    state: State,
    slots: Tensor | None,
) -> Tensor:
    """A slot at a time, so that it stays in a CPU's cache and is never copied."""
    dtype, angle, (batch, _, heads, _) = state.mean.dtype, inputs.angle, inputs.v.shape
    q, k, v = (x.to(dtype).repeat_interleave(heads // x.shape[2], 2) for x in inputs[:3])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # row vectors, [B, H, 1, ·]
    decay = None
    if inputs.log_decay is not None:
        decay = inputs.log_decay.to(dtype).exp()[:, 0]
        decay = (decay[..., None] if decay.ndim == 2 else decay)[..., None]  # [B, H, ·, 1]
        if angle is not None and decay.shape[2] > 1:
            decay = decay.repeat_interleave(2, 2)
    writes = (k if strength is None else k * strength[:, 0, :, None, None]).mT
    y = torch.zeros_like(v)
    for row, slot in enumerate(range(batch) if slots is None else slots.tolist()):
        if slot < 0:
            continue
        mean, write = state.mean[slot], writes[row]
        turn = None if angle is None else angle[row, 0].to(dtype)
        if turn is not None:
            mean.copy_(turn_rows(mean, turn))
        if decay is not None:
            mean *= decay[row]
        if noise is not None and state.cov is not None:
            numbers = [x if x is None else x[row, 0].to(dtype) for x in noise[:3]]
            scale = None if decay is None else decay[row]
            write = _step_filter(state.cov[slot], k[row], scale, turn, *numbers)
        error, groups = v[row] - k[row] @ mean if erase else v[row], (write.shape[2], -1)
        mean.unflatten(2, groups).addcmul_(write[..., None], error.unflatten(2, groups))
        y[row] = q[row] @ mean
    return y.transpose(1, 2).to(inputs.v.dtype)


def _step_filter(
    cov: Tensor, k: Tensor, decay: Tensor | None, angle: Tensor | None, *numbers: Any
) -> Tensor:
    """Move one slot's covariance, [H, G, D, D], on in place. Returns w, [H, D, G]."""
    process_var, obs_var, log_carry = numbers
    if angle is not None:
        cov.copy_(turn_cov(cov, angle))
    if decay is not None:
        cov *= (decay * decay.mT)[:, None]
    if log_carry is not None:
        cov *= log_carry.exp()[:, None, None, None]
    cov.diagonal(dim1=2, dim2=3).add_(process_var[:, None, None])
    u = k[:, None] @ cov
    beta = 1 / (obs_var[..., None, None] + u @ k[:, None].mT)
    cov -= (u.mT * u).mul_(beta)
    return (beta * u).squeeze(2).mT


def _check_controls(rule: str, controls: dict[str, Any]) -> None:
    if rule not in _CONTROLS:
        raise ValueError(f"rule is {rule!r}, but must be one of {', '.join(_CONTROLS)}")
    needed, optional = _CONTROLS[rule]
    if not set(needed) <= controls.keys() <= {*needed, *optional}:
        raise TypeError(
            f"the {rule} rule needs {list(needed)} and may have {list(optional)}, "
            f"but got {list(controls)}"
        )


def _check_slots(state: State, slots: Tensor | None, v: Tensor) -> None:
    if v.shape[1] != 1:
        raise ValueError(f"a step takes one token, but v has T = {v.shape[1]}")
    if not isinstance(state, State):
        raise TypeError(f"state has type {type(state).__name__}, but must be an ops.State")
    dtype, total = state_dtype(v.dtype), len(state.mean)
    for name, part in state._asdict().items():
        if part is not None and (part.dtype, len(part), part.is_contiguous()) != (dtype, total, 1):
            raise ValueError(
                f"state.{name} changes in place, so it must be contiguous {dtype} with {total} "
                f"slots, but is {part.dtype} {list(part.shape)} with strides {list(part.stride())}"
            )
    if slots is None:
        if total != len(v):
            raise ValueError(f"state has {total} slots and v has {len(v)} rows, so slots is needed")
        return
    is_index = isinstance(slots, Tensor) and slots.dtype in (torch.int32, torch.int64)
    if not is_index or slots.shape != v.shape[:1] or slots.device != v.device:
        raise ValueError(f"slots is {slots}, but must be [B] = [{len(v)}] integers on {v.device}")
    if slots.is_cpu:
        busy = [slot for slot in slots.tolist() if slot >= 0]
        if len(set(busy)) < len(busy) or max(busy, default=0) >= total:
            raise ValueError(f"slots is {slots}, but must be distinct and below N = {total}")
