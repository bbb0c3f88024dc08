"""The token loop, which defines the ops.

Vectors are columns here, [B, H, G, ·, 1], and numbers are [B, H, G, 1, 1], so that the steps read
like the paper. Products are written as sums, which autocast and TF32 leave alone.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from memlayers.ops.matrices import symmetric, turn_rows
from memlayers.ops.types import Diagnostics, Filter, Inputs, State, count_sequences, state_dtype

Tensors = tuple[Tensor, ...]


class Token(NamedTuple):
    """One step's inputs. An argument that was not given is None."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor | None
    angle: Tensor | None

    def evolve(self, x: Tensor) -> Tensor:
        """A x."""
        if self.angle is not None:
            x = turn_rows(x, self.angle.squeeze(-1))
        return x if self.decay is None else self.decay * x


def dot(a: Tensor, column: Tensor) -> Tensor:
    """aᵀ column."""
    return (a * column).sum(-2).unsqueeze(-1)


def write_along_keys(
    inputs: Inputs, strength: Tensor | None, erase: bool
) -> tuple[Tensor, State | None]:
    """The delta rule if `erase`, else the additive rule."""

    def step(t: Token, strength: Tensor | None, mean: Tensor) -> tuple[Tensors, Tensors]:
        mean = t.evolve(mean)
        w = t.k if strength is None else strength * t.k
        e = t.v - dot(mean, t.k) if erase else t.v
        mean = mean + w * e.mT
        return (dot(mean, t.q),), (mean,)

    (y,), (mean,) = _run(step, inputs, [strength], [], groups=1)
    return y.to(inputs.v.dtype), State(mean.squeeze(2)) if inputs.return_state else None


def bayesian(
    inputs: Inputs, noise: Filter, diagnostics: bool
) -> tuple[Tensor, State | None, Diagnostics | None]:
    """The Kalman filter, with one covariance for each noise group."""
    eye = torch.eye(inputs.k.shape[3], dtype=noise.cov.dtype, device=noise.cov.device)

    def step(
        t: Token,
        process_var: Tensor,
        obs_var: Tensor,
        log_carry: Tensor | None,
        mean: Tensor,
        cov: Tensor,
    ) -> tuple[Tensors, Tensors]:
        mean = t.evolve(mean)
        cov = t.evolve(t.evolve(cov).mT)
        if log_carry is not None:
            cov = log_carry.exp() * cov
        cov = cov + process_var * eye

        u = dot(cov, t.k)
        spread = dot(t.k, u)
        beta = 1 / (obs_var + spread)
        e = t.v - dot(mean, t.k)
        mean = mean + beta * u * e.mT
        cov = symmetric(cov - beta * u * u.mT)

        y = dot(mean, t.q)
        if not diagnostics:
            return (y,), (mean, cov)
        surprise = (beta * dot(e, e) + e.shape[-2] * (2 * math.pi / beta).log()) / 2
        return (y, dot(t.q, dot(cov, t.q)), beta * spread, surprise), (mean, cov)

    numbers = [noise.process_var, noise.obs_var, noise.log_carry]
    groups = noise.obs_var.shape[3]
    (y, *report), (mean, cov) = _run(step, inputs, numbers, [symmetric(noise.cov)], groups)
    state = State(mean.transpose(2, 3).flatten(3), cov) if inputs.return_state else None
    return y.to(inputs.v.dtype), state, Diagnostics(*report) if diagnostics else None


Step = Callable[..., tuple[Tensors, Tensors]]


def _run(
    step: Step, inputs: Inputs, numbers: list[Tensor | None], cov: list[Tensor], groups: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Call `step(token, *numbers, *state) -> (outputs, state)` on each sequence's tokens."""
    q, k, v, log_decay, angle, mean, cu_seqlens, _ = inputs
    dtype = state_dtype(v.dtype)
    (_, length, heads, width), (_, _, key_heads, dim) = v.shape, k.shape

    def columns(x: Tensor | None, groups: int = 1) -> Tensor | None:
        if x is None:
            return None
        x = x.unsqueeze(3) if x.ndim == 3 else x
        return x.to(dtype).unflatten(3, (groups, -1, 1))

    if heads != key_heads:
        q, k = (x.repeat_interleave(heads // key_heads, 2) for x in (q, k))
    decay = None if log_decay is None else log_decay.to(dtype).exp()
    if angle is not None and decay is not None and decay.ndim == 4:
        decay = decay.repeat_interleave(2, 3)
    tokens = [columns(q), columns(k), columns(v, groups), columns(decay), columns(angle)]
    tokens += [columns(x, groups if x is not None and x.ndim == 4 else 1) for x in numbers]

    if mean is None:
        mean = v.new_zeros((count_sequences(v, cu_seqlens), heads, dim, width), dtype=dtype)
    state = [mean.unflatten(3, (groups, -1)).transpose(2, 3), *cov]
    if cu_seqlens is None:
        return _run_sequence(step, tokens, state)

    bounds = cu_seqlens.tolist()
    runs = [
        _run_sequence(
            step, [x if x is None else x[:, a:b] for x in tokens], [x[n : n + 1] for x in state]
        )
        for n, (a, b) in enumerate(pairwise(bounds))
    ]
    outputs, finals = (zip(*part, strict=True) for part in zip(*runs, strict=True))
    tail = (0, 0, 0, 0, 0, length - bounds[-1])
    padded = [torch.nn.functional.pad(torch.cat(x, 1), tail) for x in outputs]
    return padded, [torch.cat(x) for x in finals]


def _run_sequence(
    step: Step, tokens: list, state: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    length = tokens[0].shape[1]
    if length == 0:
        # One discarded step on a dummy token gives the outputs their shapes and their gradients.
        dummy = [x if x is None else x.sum(1, keepdim=True) + 1 for x in tokens]
        return [x[:, :0] for x in _run_sequence(step, dummy, state)[0]], [x.clone() for x in state]
    outputs = []
    for token in zip(*([None] * length if x is None else x.unbind(1) for x in tokens), strict=True):
        output, (*state,) = step(Token(*token[:5]), *token[5:], *state)
        outputs.append(output)
    return [torch.stack(x, 1).flatten(3) for x in zip(*outputs, strict=True)], state
