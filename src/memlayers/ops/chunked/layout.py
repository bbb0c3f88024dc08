"""How sequences are cut into chunks, and in what order a recurrence visits them.

A tensor of chunks is [R, C, channels]: one row for each head of each chunk, padded with zeros.
No chunk holds tokens of two sequences, so nothing passes between them, not even a NaN.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

# Takes some rows of chunks, no two of one sequence and head, and updates their states in place.
Step = Callable[[slice, Tensor], None]
SHORTEST_CHUNK = 8


class Layout(ABC):
    """The chunks of one call."""

    def __init__(self, batch: int, length: int, heads: int, size: int) -> None:
        self.batch, self.length, self.heads, self.size = batch, length, heads, max(size, 1)

    @abstractmethod
    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Tokens [B, T, H or Hk, channels] as a new tensor of chunks."""

    @abstractmethod
    def scatter(self, x: Tensor) -> Tensor:
        """Chunks as a new tensor of tokens [B, T, H, channels]."""

    @abstractmethod
    def scan(self, step: Step, state: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        """Carry `state` [N, H, ...] through each sequence's chunks.

        Returns the state that each row of chunks was handed, [R, ...], and the final states.
        """


class Batch(Layout):
    """Sequences of one length. Step i takes the i-th chunk of them all."""

    @property
    def steps(self) -> int:
        return -(-self.length // self.size)

    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if missing := -self.length % self.size:
            x = pad(x, (0, 0, 0, 0, 0, missing))
        x = x.unflatten(1, (self.steps, self.size)).permute(1, 0, 3, 2, 4).unsqueeze(3)
        shape = (*x.shape[:3], self.heads // x.shape[2], *x.shape[4:])
        return x.new_empty(shape, dtype=dtype).copy_(x).flatten(0, 3)

    def scatter(self, x: Tensor) -> Tensor:
        x = x.unflatten(0, (self.steps, self.batch, self.heads)).permute(1, 0, 3, 2, 4)
        tokens = x.new_empty((self.batch, self.steps * self.size, *x.shape[3:]))
        tokens.view(x.shape).copy_(x)
        return tokens[:, : self.length].clone() if self.length % self.size else tokens

    def scan(self, step: Step, state: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        state = state.clone(memory_format=torch.contiguous_format)
        return _scan_together(step, state, [self.batch] * self.steps, reverse), state


class Pack(Layout):
    """Sequences packed into one row. Token T stands for padding."""

    def place(self, cu_seqlens: Tensor, sequence: Tensor, position: Tensor) -> None:
        """Make chunk j the `position[j]`-th of `sequence[j]`. Sequence N is empty."""
        device = cu_seqlens.device
        first = cu_seqlens[sequence] + position * self.size
        tokens = first[:, None] + torch.arange(self.size, device=device)
        real = tokens < pad(cu_seqlens[1:], (0, 1))[sequence, None]
        heads = torch.arange(self.heads, device=device)[:, None]
        self.index = (tokens.where(real, self.length)[:, None] * self.heads + heads).flatten()

    def gather(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        _, length, heads, channels = x.shape
        padded = x.new_empty((length + 1, heads, self.heads // heads, channels), dtype=dtype)
        padded[:length] = x[0].unsqueeze(2)
        padded[length].zero_()
        return padded.flatten(0, 2).index_select(0, self.index).view(-1, self.size, channels)

    def scatter(self, x: Tensor) -> Tensor:
        tokens = x.new_zeros((1, self.length + 1, self.heads, x.shape[2]))
        tokens.flatten(0, 2).index_copy_(0, self.index, x.flatten(0, 1))
        return tokens[:, : self.length].detach()


class SortedPack(Pack):
    """For borders on the host. Step i takes the i-th chunk of each sequence that has one.

    With the longest sequences first, those are always the leading rows of the state.
    """

    def __init__(self, length: int, heads: int, size: int, cu_seqlens: Tensor) -> None:
        longest = int(cu_seqlens.diff().max())
        super().__init__(1, length, heads, longest if longest <= SHORTEST_CHUNK else size)
        counts = _count_chunks(cu_seqlens, self.size)
        self.order = counts.argsort(descending=True, stable=True)
        self.rank = self.order.argsort()
        rank, position = _enumerate_chunks(counts[self.order], int(counts.sum()))
        position, by_step = position.sort(stable=True)
        self.place(cu_seqlens, self.order[rank[by_step]], position)
        self.active: list[int] = position.bincount().tolist()

    def scan(self, step: Step, state: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        state = state.index_select(0, self.order).contiguous()
        return _scan_together(step, state, self.active, reverse), state.index_select(0, self.rank)


class BlindPack(Pack):
    """For borders on a device. It takes a step for each chunk that any borders could need."""

    def __init__(self, length: int, heads: int, size: int, cu_seqlens: Tensor) -> None:
        super().__init__(1, length, heads, size)
        counts = _count_chunks(cu_seqlens, self.size)
        most = min(length, (length + len(counts) * (self.size - 1)) // self.size)
        self.sequence, position = _enumerate_chunks(counts, most)
        self.place(cu_seqlens, self.sequence, position)

    def scan(self, step: Step, state: Tensor, reverse: bool = False) -> tuple[Tensor, Tensor]:
        state = torch.cat([state, torch.zeros_like(state[:1])]).contiguous()
        handed = state.new_empty((len(self.sequence), *state.shape[1:]))
        for j in range(len(handed))[:: -1 if reverse else 1]:
            sequence = self.sequence[j : j + 1]
            handed[j : j + 1] = current = state.index_select(0, sequence)
            step(slice(j * self.heads, (j + 1) * self.heads), current[0])
            state.index_copy_(0, sequence, current)
        return handed.flatten(0, 1), state[:-1].clone()


def lay_out(batch: int, length: int, heads: int, size: int, cu_seqlens: Tensor | None) -> Layout:
    """The layout for a call, with chunks of at most `size` tokens."""
    if cu_seqlens is None:
        return Batch(batch, length, heads, min(size, length))
    # Each sequence pads its last chunk, so short sequences get short chunks.
    while size > max(SHORTEST_CHUNK, length / (len(cu_seqlens) - 1)):
        size //= 2
    pack = SortedPack if cu_seqlens.device.type == "cpu" else BlindPack
    return pack(length, heads, size, cu_seqlens.long())


def _count_chunks(cu_seqlens: Tensor, size: int) -> Tensor:
    return (cu_seqlens.diff() + (size - 1)) // size


def _enumerate_chunks(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The sequence of each of `total` chunks (N for those left over), and its place there."""
    chunks, ends = torch.arange(total, device=counts.device), counts.cumsum(0)
    sequence = torch.searchsorted(ends, chunks, right=True)
    return sequence, chunks - pad(ends, (1, 0))[sequence]


def _scan_together(step: Step, state: Tensor, active: list[int], reverse: bool) -> Tensor:
    """Step i updates the first `active[i]` sequences. Returns the states that were handed in."""
    borders = [0, *accumulate(count * state.shape[1] for count in active)]
    state = state.flatten(0, 1)
    handed = state.new_empty((borders[-1], *state.shape[1:]))
    for first, last in list(pairwise(borders))[:: -1 if reverse else 1]:
        handed[first:last] = current = state[: last - first]
        step(slice(first, last), current)
    return handed
