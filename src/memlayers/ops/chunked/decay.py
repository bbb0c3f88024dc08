"""Products with Φₜₛ, the decay from token s to token t of a chunk.

Every factor is the exponential of its own span's sum, which is at most 0. So nothing overflows,
and a huge log decay costs the spans beside it no digits, as a difference of running sums would.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

ALL = slice(None)


class Decay(ABC):
    """The decays of R chunks, with 1 or D channels. The three products all leave out s ≥ t."""

    def __init__(self, log_decay: Tensor) -> None:
        self.log_decay = log_decay.clamp_min(math.log(_negligible(log_decay)) - 1)
        self.upto = log_decay.new_ones(2 * log_decay.shape[1:2]).tril_()  # [t, j]: j ≤ t
        self.after = 1 - self.upto
        # From the incoming state to each token, and from each token to the last: [R, C, channels].
        self.start, self.end = (_exp(_sums(x, self.log_decay)) for x in (self.upto, self.after))
        self.whole = self.start[:, -1:].mT  # scales a state's rows

    @abstractmethod
    def pairs(self, a: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        """aₜᵀ Φₜₛ bₛ, [R, C, C]."""

    @abstractmethod
    def mix(self, weights: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        """Σₛ weights[t, s] Φₜₛ bₛ."""

    @abstractmethod
    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = ALL) -> Tensor:
        """Σₜ weights[t, s] Φₜₛ aₜ."""

    def pairs_backward(self, d_pairs: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of `pairs`' two operands. It may overwrite `d_pairs`."""
        return self.mix(d_pairs, b), self.mix_back(d_pairs, a)

    def gradient(self, d_start: Tensor, d_end: Tensor, d_whole: Tensor) -> Tensor:
        """The log decay's gradient, from those of the logarithms of `start`, `end` and `whole`.

        Φₜₛ counts as start[t] / start[s]. Callers leave out Φₜₜ = 1, whose two terms would cancel
        and leave only their rounding, which under strong decay is more than the true gradient.
        """
        if self.start.shape[2] == 1:
            d_start, d_end, d_whole = (x.sum(2, keepdim=True) for x in (d_start, d_end, d_whole))
        return _sums(self.upto.T, d_start) + _sums(self.after.T, d_end) + d_whole


class ScalarDecay(Decay):
    """One factor for each pair of tokens."""

    def __init__(self, log_decay: Tensor) -> None:
        super().__init__(log_decay)
        spans = (self.upto * self.log_decay.mT) @ self.after.T
        self.between = _exp(spans).mul_(self.after.T.contiguous())

    def pairs(self, a: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        return torch.bmm(a, b.mT).mul_(self.between[rows])

    def mix(self, weights: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        return torch.bmm(self.between[rows] * weights, b)

    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = ALL) -> Tensor:
        return torch.bmm((self.between[rows] * weights).mT, a)

    def pairs_backward(self, d_pairs: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        d_pairs.mul_(self.between)
        return torch.bmm(d_pairs, b), torch.bmm(d_pairs.mT, a)


class DiagonalDecay(Decay):
    """One factor for each channel too.

    Halve the chunk again and again. Each pair s < t is parted at just one level, and there Φₜₛ
    splits at the cut into a factor for s and a factor for t, so a level is one matrix product.
    """

    def __init__(self, log_decay: Tensor) -> None:
        super().__init__(log_decay)
        size, device = log_decay.shape[1], log_decay.device
        levels = (size - 1).bit_length()
        j, half = torch.arange(size, device=device), 2 ** torch.arange(levels, device=device)
        t, half = j[:, None], half[:, None, None]
        cut = (t // half | 1) * half  # the middle of token t's block, [levels, C, 1]
        self.parted = ((cut == cut.mT) & (t >= cut) & (j < cut)).to(log_decay.dtype)
        to_cut = ((j <= t) == (j >= cut)).to(log_decay.dtype).flatten(0, 1)
        self.factors = _exp(_sums(to_cut, self.log_decay)).unflatten(1, (levels, size))

    def pairs(self, a: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        factors = self.factors[rows]
        return ((a[:, None] * factors) @ (b[:, None] * factors).mT).mul_(self.parted).sum(1)

    def mix(self, weights: Tensor, b: Tensor, rows: slice = ALL) -> Tensor:
        return self._apply(self.parted * weights[:, None], b, rows)

    def mix_back(self, weights: Tensor, a: Tensor, rows: slice = ALL) -> Tensor:
        return self._apply((self.parted * weights[:, None]).mT, a, rows)

    def _apply(self, weights: Tensor, x: Tensor, rows: slice) -> Tensor:
        factors = self.factors[rows]
        return (weights @ (x[:, None] * factors)).mul_(factors).sum(1)


def decay_of(log_decay: Tensor | None, k: Tensor) -> Decay:
    """The decay of the chunks whose keys are `k`."""
    if log_decay is None:
        log_decay = torch.zeros_like(k[:, :, :1])
    return ScalarDecay(log_decay) if log_decay.shape[2] == 1 else DiagonalDecay(log_decay)


def _sums(spans: Tensor, x: Tensor) -> Tensor:
    """Sum each chunk of x over each row of the mask `spans`."""
    if x.shape[2] == 1:
        return (x.squeeze(2) @ spans.T).unsqueeze(2)
    return torch.bmm(spans.expand(len(x), -1, -1), x)


def _negligible(x: Tensor) -> float:
    return torch.finfo(x.dtype).eps ** 2


def _exp(x: Tensor) -> Tensor:
    """exp(x), with negligible results set to zero: a CPU is very slow on subnormal numbers."""
    tiny = _negligible(x)
    return torch.threshold_(x.clamp_min_(math.log(tiny) - 1).exp_(), tiny, 0.0)
