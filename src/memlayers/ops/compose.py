"""The three rules, built from a back end's passes.

Noise groups, rotation, the carry and the diagnostics all reduce to the plain passes, so they are
written here, once for all chunk-parallel back ends.
"""

import math

import torch
from torch import Tensor

from memlayers.ops.backend import Backend
from memlayers.ops.matrices import turn_cov, turn_rows
from memlayers.ops.types import Diagnostics, Filter, Inputs, State, state_dtype

# A token observed through this much noise measures the covariance and leaves it as it was.
PROBE_OBS_VAR = 1e20


def write_along_keys(
    backend: Backend, inputs: Inputs, strength: Tensor | None, erase: bool
) -> tuple[Tensor, State | None]:
    """The delta rule if `erase`, else the additive rule."""
    q, k, log_decay, whole_angle, twist = _without_rotation(backend, inputs)
    y, _, mean = backend.mean_pass(
        q,
        k,
        inputs.v,
        log_decay,
        inputs.mean,
        strength=strength,
        writes=None,
        remainder=None,
        stretch=None,
        erase=erase,
        solve=None,
        twist=twist,
        cu_seqlens=inputs.cu_seqlens,
        return_errors=False,
        return_state=inputs.return_state,
    )
    return y, None if mean is None else _turn_forward(State(mean), whole_angle)


def bayesian(
    backend: Backend, inputs: Inputs, noise: Filter, diagnostics: bool
) -> tuple[Tensor, State | None, Diagnostics | None]:
    """The gain pass, then the mean pass with its write vectors."""
    q, k, log_decay, whole_angle, twist = _without_rotation(backend, inputs)
    v, mean, cu_seqlens = inputs.v, inputs.mean, inputs.cu_seqlens
    process_var, cov_decay = noise.process_var, _with_carry(log_decay, noise.log_carry)
    obs_var, cov = noise.obs_var.flatten(2), noise.cov.flatten(1, 2)

    # Group g of head h becomes head h·G + g, which still finds the right key head.
    heads, groups = noise.obs_var.shape[2:]
    if groups > 1:
        v = v.unflatten(3, (groups, -1)).flatten(2, 3)
        process_var = process_var.repeat_interleave(groups, 2)
        log_decay, cov_decay, twist = (
            None if x is None else x.repeat_interleave(groups, 2)
            for x in (log_decay, cov_decay, twist)
        )
        if mean is not None:
            mean = mean.unflatten(3, (groups, -1)).transpose(2, 3).flatten(1, 2)

    gains = backend.gain_pass(
        k,
        cov_decay,
        process_var,
        obs_var,
        cov,
        twist=twist,
        cu_seqlens=cu_seqlens,
        return_state=inputs.return_state,
        return_stretch=not diagnostics,
    )
    y, errors, mean = backend.mean_pass(
        q,
        k,
        v,
        log_decay,
        mean,
        strength=None,
        writes=gains.writes,
        remainder=gains.remainder,
        stretch=gains.stretch,
        erase=True,
        solve=gains.solve if noise.log_carry is None else None,
        twist=twist,
        cu_seqlens=cu_seqlens,
        return_errors=diagnostics,
        return_state=inputs.return_state,
    )

    state = report = None
    if groups > 1:
        y = y.reshape(inputs.v.shape)
        if mean is not None:
            mean = mean.unflatten(1, (heads, groups)).transpose(2, 3).flatten(3)
    if mean is not None and gains.cov is not None:
        state = _turn_forward(State(mean, gains.cov.unflatten(1, (heads, groups))), whole_angle)
    if errors is not None:
        variance = _read_variance(
            backend, q, k, cov_decay, process_var, obs_var, cov, twist, cu_seqlens
        )
        parts = variance, *_gain_and_surprise(gains.spread, obs_var, errors, cu_seqlens)
        report = Diagnostics(*(x.unflatten(2, (heads, groups)) for x in parts))
    return y, state, report


def _without_rotation(
    backend: Backend, inputs: Inputs
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """q, k and the decay in the frame that turns with the memory; and the rest of `Turned`."""
    log_decay = inputs.log_decay
    if inputs.angle is None:
        return inputs.q, inputs.k, log_decay, None, None
    q, k, whole_angle, twist = backend.turn_back(inputs)
    if log_decay is not None and log_decay.ndim == 4:
        log_decay = log_decay.repeat_interleave(2, 3)
    return q, k, log_decay, whole_angle, twist


def _turn_forward(state: State, angle: Tensor | None) -> State:
    if angle is None:
        return state
    mean, cov = state
    angle = angle.to(mean.dtype)
    if cov is not None:
        cov = turn_cov(cov, angle)
    return State(turn_rows(mean, angle), cov)


def _with_carry(log_decay: Tensor | None, log_carry: Tensor | None) -> Tensor | None:
    """κ A P Aᵀ is the same step under the decay √κ A."""
    if log_carry is None:
        return log_decay
    root = log_carry.to(state_dtype(log_carry.dtype)) / 2
    if log_decay is None:
        return root
    return log_decay + (root if log_decay.ndim == 3 else root.unsqueeze(3))


def _read_variance(
    backend: Backend,
    q: Tensor,
    k: Tensor,
    log_decay: Tensor | None,
    process_var: Tensor,
    obs_var: Tensor,
    cov: Tensor,
    twist: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Tensor:
    """qᵀPq: the spread of a probe with key q, placed after each token."""

    def interleave(real: Tensor, probe: Tensor | float) -> Tensor:
        probe = probe if isinstance(probe, Tensor) else torch.full_like(real, probe)
        return torch.stack([real, probe], 2).flatten(1, 2)

    gains = backend.gain_pass(
        interleave(k, q),
        None if log_decay is None else interleave(log_decay, 0.0),
        interleave(process_var, 0.0),
        interleave(obs_var.to(cov.dtype), PROBE_OBS_VAR),
        cov,
        twist=None if twist is None else interleave(twist, 0.0),
        cu_seqlens=None if cu_seqlens is None else 2 * cu_seqlens,
        return_state=False,
        return_stretch=False,
    )
    return gains.spread[:, 1::2].clone()  # the backward reads the spread, and a caller may write


def _gain_and_surprise(
    spread: Tensor, obs_var: Tensor, errors: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    variance = spread + obs_var.to(spread.dtype)
    if cu_seqlens is not None:
        # The tail has no spread and no errors, so this variance makes its surprise zero.
        real = torch.arange(spread.shape[1], device=spread.device)[:, None] < cu_seqlens[-1]
        variance = variance.where(real, 1 / math.tau)
    misfit = errors.to(spread.dtype).square().sum(3) / variance
    return spread / variance, (misfit + errors.shape[3] * (math.tau * variance).log()) / 2
