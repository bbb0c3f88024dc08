"""Products with Φₜₛ, the decay from token s to token t of a chunk.

Every factor is the exponential of its own span's sum, which is at most 0. So nothing overflows,
and a huge log decay costs the spans beside it no digits, as a difference of running sums would.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import threshold_


class Decay(ABC):
    """The decays of R chunks, as one table of factors. `channels` is 1 or D.

    The three products all leave out s ≥ t.
    """

    table: Tensor

    @property
    @abstractmethod
    def start(self) -> Tensor:
        """Φₜ₀, from the incoming state to each token, [R, C, channels]."""

    @property
    @abstractmethod
    def end(self) -> Tensor:
        """From each token to the chunk's last, [R, C, channels]."""

    @abstractmethod
    def pairs(self, a: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        """aₜᵀ Φₜₛ bₛ, [R, C, C]."""

    @abstractmethod
    def mix(self, weights: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        """Σₛ weights[t, s] Φₜₛ bₛ."""

    @abstractmethod
    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = slice(None)) -> Tensor:
        """Σₜ weights[t, s] Φₜₛ aₜ."""

    @property
    def whole(self) -> Tensor:
        """Across the chunk, shaped to scale a state's rows: [R, channels, 1]."""
        return self.start[:, -1:].mT

    def gradient(self, d_start: Tensor, d_end: Tensor, d_whole: Tensor) -> Tensor:
        """The log decay's gradient, from those of the logarithms of `start`, `end` and `whole`.

        Φₜₛ counts as start[t] / start[s]. Callers leave out Φₜₜ = 1, whose two terms would cancel
        and leave only their rounding, which under strong decay is more than the true gradient.
        """
        if self.start.shape[2] == 1:
            d_start, d_end, d_whole = (x.sum(2, keepdim=True) for x in (d_start, d_end, d_whole))
        later = d_start.new_ones(2 * d_start.shape[1:2]).triu()
        return later @ d_start + (1 - later) @ d_end + d_whole


class ScalarDecay(Decay):
    """One factor for each pair of tokens. The table is [R, 2 + C, C]: `start`, `end`, Φₜₛ."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.between = table[:, 2:]

    @staticmethod
    def tabulate(log_decay: Tensor) -> Tensor:
        size = log_decay.shape[1]
        j = torch.arange(size, device=log_decay.device)
        upto, after = j <= j[:, None], j > j[:, None]
        spans = torch.cat([upto[None], after[None], upto[:, None] & after])
        table = _exp(_floored(log_decay.squeeze(2)) @ spans.flatten(0, 1).T.to(log_decay.dtype))
        table = table.view(-1, size + 2, size)
        table[:, 2:] *= after.T.to(table.dtype)
        return table

    @property
    def start(self) -> Tensor:
        return self.table[:, 0, :, None]

    @property
    def end(self) -> Tensor:
        return self.table[:, 1, :, None]

    def pairs(self, a: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        return torch.bmm(a, b.mT).mul_(self.between[rows])

    def mix(self, weights: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        return torch.bmm(self.between[rows] * weights, b)

    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = slice(None)) -> Tensor:
        return torch.bmm((self.between[rows] * weights).mT, a)


class DiagonalDecay(Decay):
    """One factor for each channel. The table is [R, 2 + levels, C, D]: `start`, `end`, levels.

    Halve the chunk again and again. Each pair s < t is parted at just one level, and there Φₜₛ
    splits at the cut into a factor for s and a factor for t, so a level is one matrix product.
    """

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.factors = table[:, 2:]
        j, cut = self._cuts(table.shape[2], table.device)
        self.parted = ((cut == cut.mT) & (j[:, None] >= cut) & (j < cut)).to(table.dtype)

    @staticmethod
    def _cuts(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Token numbers [C], and the cut in each token's block at each level, [levels, C, 1]."""
        j = torch.arange(size, device=device)
        half = 2 ** torch.arange((size - 1).bit_length(), device=device)[:, None, None]
        return j, (j[:, None] // half | 1) * half

    @staticmethod
    def tabulate(log_decay: Tensor) -> Tensor:
        size = log_decay.shape[1]
        j, cut = DiagonalDecay._cuts(size, log_decay.device)
        upto = j <= j[:, None]
        spans = torch.cat([upto[None], ~upto[None], upto == (j >= cut)]).flatten(0, 1)
        spans = spans.to(log_decay.dtype).expand(len(log_decay), -1, -1)
        return _exp(torch.bmm(spans, _floored(log_decay))).unflatten(1, (-1, size))

    @property
    def start(self) -> Tensor:
        return self.table[:, 0]

    @property
    def end(self) -> Tensor:
        return self.table[:, 1]

    def pairs(self, a: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        factors = self.factors[rows]
        return ((a[:, None] * factors) @ (b[:, None] * factors).mT).mul_(self.parted).sum(1)

    def mix(self, weights: Tensor, b: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._apply(self.parted * weights[:, None], b, rows)

    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._apply((self.parted * weights[:, None]).mT, a, rows)

    def _apply(self, weights: Tensor, x: Tensor, rows: slice) -> Tensor:
        factors = self.factors[rows]
        return (weights @ (x[:, None] * factors)).mul_(factors).sum(1)


def decay_of(log_decay: Tensor | None, k: Tensor) -> Decay:
    """The decay of chunks with the keys `k`."""
    if log_decay is None:
        log_decay = torch.zeros_like(k[:, :, :1])
    kind = ScalarDecay if log_decay.shape[2] == 1 else DiagonalDecay
    return kind(kind.tabulate(log_decay))


def decay_from(table: Tensor) -> Decay:
    """The decay whose table was saved for the backward."""
    return ScalarDecay(table) if table.ndim == 3 else DiagonalDecay(table)


def _negligible(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps ** 2


def _floored(log_decay: Tensor) -> Tensor:
    return log_decay.clamp_min(math.log(_negligible(log_decay)) - 1)


def _exp(x: Tensor) -> Tensor:
    """exp(x), with negligible results set to zero: a CPU is very slow on subnormal numbers."""
    tiny = _negligible(x)
    return threshold_(x.clamp_min_(math.log(tiny) - 1).exp_(), tiny, 0.0)
