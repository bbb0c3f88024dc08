"""The Bayesian Layer paper's deterministic collision (arXiv 2605.31163, appendix E).

Six keys are stored. B is then rehearsed, and A, whose key overlaps B's, floods the memory. Does
B's key still recall B?
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from memlayers import ops

KEY_DIM = 16
KEYS = 6
A, B = 0, 1
PRIOR_VAR = 3.0
NOISE_VAR = 0.05  # both ℓ² and r²

WRITES = [*range(KEYS)] * 2 + [B] * 40 + [A] * 60
FLOOD_START = len(WRITES) - 60


def collision_trajectories(overlap: float = 0.92, backend: str = "auto") -> dict[str, Tensor]:
    """For each write rule, the probability of B against A that B's key reads after each write."""
    keys = _keys(overlap)
    k = keys[WRITES][None, :, None]
    q = keys[B].expand_as(k)
    v = F.one_hot(torch.tensor(WRITES)).double()[None, :, None]
    rate = NOISE_VAR / (NOISE_VAR + NOISE_VAR)  # ℓ² / (r² + ℓ²): the filter, its covariance reset
    reads = {
        "bayesian": ops.bayesian(q, k, v, NOISE_VAR, NOISE_VAR, PRIOR_VAR, backend=backend)[0],
        "delta": ops.delta(q, k, v, rate, backend=backend)[0],
        "additive": ops.additive(q, k, v, rate, backend=backend)[0],
    }
    return {rule: torch.sigmoid(y[0, :, 0, B] - y[0, :, 0, A]) for rule, y in reads.items()}


def repeated_write(
    process_var: float, overlap: float = 0.92, writes: int = 300
) -> tuple[Tensor, Tensor]:
    """While only A is written: the gain of each write, and the variance along B after it."""
    keys = _keys(overlap)
    k, q = (keys[key].expand(1, writes, 1, KEY_DIM) for key in (A, B))
    *_, report = ops.bayesian(q, k, k, process_var, NOISE_VAR, PRIOR_VAR, diagnostics=True)
    return report.gain.flatten(), report.variance.flatten()


def gain_floor(process_var: float, obs_var: float = NOISE_VAR) -> float:
    """The closed form of the gain that repeated writes of one unit key tend to."""
    spread = (process_var + math.sqrt(process_var**2 + 4 * obs_var * process_var)) / 2
    return spread / (obs_var + spread)


def _keys(overlap: float) -> Tensor:
    keys = torch.eye(KEY_DIM, dtype=torch.float64)[:KEYS]
    keys[A] = overlap * keys[B] + math.sqrt(1 - overlap**2) * keys[A]
    return keys
