"""What the ops take and return."""

from typing import NamedTuple

import torch
from torch import Tensor


class State(NamedTuple):
    """The memory of N sequences, in float32 (float64 for float64 input)."""

    mean: Tensor  # M, [N, H, D, m]
    cov: Tensor | None = None  # P, [N, H, G, D, D], symmetric; the Bayesian rule only


class Diagnostics(NamedTuple):
    """What the filter knows about each token, each [B, T, H, G]."""

    variance: Tensor  # qᵀPq, after the write
    gain: Tensor  # β kᵀP̄k, the share of the error that the write removes
    surprise: Tensor  # −log N(v; M̄ᵀk, I/β), over the group's channels


class Inputs(NamedTuple):
    """The arguments that all rules share, checked and expanded to their full shapes."""

    q: Tensor  # [B, T, Hk, D]
    k: Tensor
    v: Tensor  # [B, T, H, m]
    log_decay: Tensor | None  # [B, T, H], [B, T, H, D] or, with an angle, [B, T, H, D/2]
    angle: Tensor | None  # [B, T, H, D/2]
    mean: Tensor | None  # [N, H, D, m]
    cu_seqlens: Tensor | None  # [N + 1]
    return_state: bool


class Filter(NamedTuple):
    """The Bayesian rule's own arguments, likewise."""

    process_var: Tensor  # [B, T, H]
    obs_var: Tensor  # [B, T, H, G]
    log_carry: Tensor | None  # [B, T, H]
    cov: Tensor  # [N, H, G, D, D]


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that states and sums are kept in, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    """N, for a tensor of tokens [B, T, ...]."""
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
