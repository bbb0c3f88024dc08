"""Associative recall: key-value pairs, then every key again in a new order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from memlayers.tasks import IGNORED


@dataclass(frozen=True)
class RecallTask:
    """Tokens below `symbols` are keys, and as many again are values. Each row has its own pairs."""

    pairs: int
    symbols: int

    def __post_init__(self) -> None:
        if not 1 <= self.pairs <= self.symbols:
            raise ValueError(f"pairs must be between 1 and {self.symbols}, got {self.pairs}")

    @property
    def vocab_size(self) -> int:
        return 2 * self.symbols

    def sample(self, rows: int, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """`input_ids` and `labels`, each [rows, 4 · pairs]. Only the answers are labelled."""
        keys = shuffled(rows, self.symbols, generator=generator)[:, : self.pairs]
        # Values may repeat, so that earlier answers rule nothing out.
        values = self.symbols + torch.randint(self.symbols, keys.shape, generator=generator)
        stored = torch.stack([keys, values], dim=2)
        order = shuffled(rows, self.pairs, generator=generator)
        asked = stored.take_along_dim(order[..., None], dim=1)
        input_ids = torch.cat([stored, asked], dim=1).flatten(1)
        answers = slice(2 * self.pairs + 1, None, 2)
        labels = torch.full_like(input_ids, IGNORED)
        labels[:, answers] = input_ids[:, answers]
        return {"input_ids": input_ids, "labels": labels}


def shuffled(
    rows: int,
    count: int,
    device: torch.device | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """For each row, the numbers below `count` in an order of its own."""
    return torch.rand(rows, count, device=device, generator=generator).argsort(1)


def roc_area(scores: Tensor, wrong: Tensor) -> float | None:
    """The chance that a wrong answer scores above a right one. Ties count half."""
    of_right, of_wrong = scores[~wrong].sort().values, scores[wrong]
    if not (len(of_right) and len(of_wrong)):
        return None
    below = sum(
        torch.searchsorted(of_right, of_wrong, right=tie).sum().item() for tie in (False, True)
    )
    return below / (2 * len(of_right) * len(of_wrong))


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    """The share of labelled tokens that the position before them ranks first."""
    targets = labels[:, 1:]
    return (logits[:, :-1].argmax(-1) == targets).sum() / (targets != IGNORED).sum()
