"""Multi-query associative recall as Zoology defines it (arXiv 2312.04927), and two variants.

A row stores pairs, and then repeats each key once among random tokens, where its value is due.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from memlayers.tasks.recall import shuffled

GAP_POWER = -0.99  # a query's chance of a place falls as this power of the place's distance


class Mqar(NamedTuple):
    length: int
    pairs: int  # stored, counting a key each time that it is written
    writes: int = 1  # of each key, in any order. Its last value counts.
    block: bool = False  # all keys and then all values, in place of key, value, key, value

    def sample(self, rows: int, vocab_size: int, device: torch.device) -> dict[str, Tensor]:
        """`input_ids`, and for each key the `positions` that ask for it and the `answers`."""
        half, count, stored = vocab_size // 2, self.pairs // self.writes, 2 * self.pairs
        if self.pairs % self.writes or count > half or stored + 2 * count > self.length:
            raise ValueError(f"{self} does not fit its length or a vocabulary of {vocab_size}")
        keys = torch.rand(rows, half, device=device).topk(count).indices
        values = torch.randint(half, vocab_size, (rows, self.pairs), device=device)
        order = shuffled(rows, self.pairs, device)
        last_write = order.argsort(1).view(rows, self.writes, count).amax(1)

        # A draw without replacement: each place's weight, over an exponential wait.
        weights = torch.arange(1, (self.length - stored) // 2 + 1, device=device) ** GAP_POWER
        waits = torch.empty(rows, len(weights), device=device).exponential_()
        positions = stored + 2 * (weights / waits).topk(count).indices

        ids = torch.randint(vocab_size, (rows, self.length), device=device)
        pairs = [keys.gather(1, order % count), values]
        ids[:, :stored] = torch.stack(pairs, 1 if self.block else 2).flatten(1)
        ids.scatter_(1, positions, keys)
        return {"input_ids": ids, "positions": positions, "answers": values.gather(1, last_write)}
