"""How sequences are cut into chunks, and in what order a recurrence visits them.

A tensor of chunks is [R, C, channels]: one row for each head of each chunk, padded with zeros.
No chunk holds tokens of two sequences, so nothing passes between them, not even a NaN.

A *step* advances some sequences by one chunk each. A *slab* is a run of steps whose chunks are
prepared together. It is small enough for its temporaries to stay in a CPU's cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

# Takes some rows of a slab, no two of one sequence and head, and updates their states in place.
Step = Callable[[slice, Tensor], None]
# Runs a step over a slab, and returns the state that each row was handed.
Scan = Callable[[Step], Tensor]

SHORTEST_CHUNK = 8
MOST_ROWS = 64  # in one step of a pack on a CPU; the states of more would not stay in its cache


class Layout(ABC):
    """The chunks of one call. Step i advances `active[i]` states, by default the first."""

    def __init__(self, length: int, heads: int, size: int, active: list[int]) -> None:
        self.length, self.heads, self.size = length, heads, size
        self.first_rows = [0, *accumulate(count * heads for count in active)]

    def rows(self, steps: range) -> slice:
        return slice(self.first_rows[steps.start], self.first_rows[steps.stop])

    def slabs(self, tokens: int) -> list[range]:
        """Runs of steps that hold about `tokens` tokens each, counted over all heads."""
        slabs, start = [], 0
        for stop, row in enumerate(self.first_rows):
            rows = row - self.first_rows[start]
            if rows * self.size >= tokens or (rows and row == self.first_rows[-1]):
                slabs.append(range(start, stop))
                start = stop
        return slabs

    def scan(self, slab: range, state: Tensor, reverse: bool, step: Step) -> Tensor:
        """With the first three arguments bound, a `Scan`. `state` comes from `enter`."""
        first, *_, last = borders = self.first_rows[slab.start : slab.stop + 1]
        handed = state.new_empty((last - first, *state.shape[2:]))
        for i in range(len(slab))[:: -1 if reverse else 1]:
            rows = slice(borders[i] - first, borders[i + 1] - first)
            self._advance(slab[i], state, step, rows, handed[rows])
        return handed

    def _advance(self, i: int, state: Tensor, step: Step, rows: slice, handed: Tensor) -> None:
        current = state.flatten(0, 1)[: rows.stop - rows.start]
        handed.copy_(current)
        step(rows, current)

    def enter(self, state: Tensor) -> Tensor:
        """A copy of the states [N, H, ·, ·] for scans to update."""
        return state.clone(memory_format=torch.contiguous_format)

    def leave(self, state: Tensor) -> Tensor:
        """The updated states, as [N, H, ·, ·] again."""
        return state

    @abstractmethod
    def gather(self, slab: range, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A slab of the tokens [B, T, H or Hk, channels], as a new tensor of chunks."""

    @abstractmethod
    def allocate(self, like: Tensor, heads: int, channels: int) -> Tensor:
        """A tensor of tokens to scatter into. Only its first T tokens count."""

    @abstractmethod
    def scatter(self, slab: range, chunks: Tensor, tokens: Tensor) -> None:
        """Store a slab's chunks, which have as many heads as `tokens`."""


class Batch(Layout):
    """Sequences of one length. Step i takes the i-th chunk of them all."""

    def __init__(self, batch: int, length: int, heads: int, size: int) -> None:
        super().__init__(length, heads, size, [batch] * -(-length // size))
        self.batch = batch

    def gather(self, slab: range, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x[:, slab.start * self.size : slab.stop * self.size]
        if missing := -x.shape[1] % self.size:
            x = pad(x, (0, 0, 0, 0, 0, missing))
        x = x.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4).unsqueeze(3)
        shape = (*x.shape[:3], self.heads // x.shape[2], *x.shape[4:])
        return x.new_empty(shape, dtype=dtype).copy_(x).flatten(0, 3)

    def allocate(self, like: Tensor, heads: int, channels: int) -> Tensor:
        return like.new_empty((self.batch, self.length + -self.length % self.size, heads, channels))

    def scatter(self, slab: range, chunks: Tensor, tokens: Tensor) -> None:
        place = tokens.unflatten(1, (-1, self.size))[:, slab.start : slab.stop]
        place.permute(1, 0, 3, 2, 4).copy_(chunks.unflatten(0, (len(slab), self.batch, -1)))


class Pack(Layout):
    """Sequences packed into one row. Token T stands for padding."""

    def _place(self, cu_seqlens: Tensor, sequence: Tensor, position: Tensor) -> None:
        """Make chunk j the `position[j]`-th of `sequence[j]`. Sequence N is empty."""
        first = cu_seqlens[sequence] + position * self.size
        tokens = first[:, None] + torch.arange(self.size, device=first.device)
        real = tokens < pad(cu_seqlens[1:], (0, 1))[sequence, None]
        self.tokens = tokens.where(real, self.length)

    def _tokens(self, slab: range) -> Tensor:
        rows = self.rows(slab)
        return self.tokens[rows.start // self.heads : rows.stop // self.heads].flatten()

    def gather(self, slab: range, x: Tensor, dtype: torch.dtype) -> Tensor:
        tokens = self._tokens(slab)
        x = x[0].index_select(0, tokens.clamp_max(self.length - 1))
        self._clear(x, tokens == self.length)
        x = x.unflatten(0, (-1, self.size)).transpose(1, 2).unsqueeze(2)
        shape = (*x.shape[:2], self.heads // x.shape[1], *x.shape[3:])
        return x.new_empty(shape, dtype=dtype).copy_(x).flatten(0, 2)

    def _clear(self, x: Tensor, padding: Tensor) -> None:
        x.masked_fill_(padding[:, None, None], 0)

    def allocate(self, like: Tensor, heads: int, channels: int) -> Tensor:
        return like.new_zeros((1, self.length + 1, heads, channels))

    def scatter(self, slab: range, chunks: Tensor, tokens: Tensor) -> None:
        chunks = chunks.unflatten(0, (-1, tokens.shape[2])).transpose(1, 2).flatten(0, 1)
        tokens[0].index_copy_(0, self._tokens(slab), chunks)


class SortedPack(Pack):
    """For borders on the host. Step i takes the i-th chunk of each sequence that has one.

    With the longest sequences first, those are always the leading states. If they are too many for
    one slab, they take several steps.
    """

    def __init__(self, length: int, heads: int, size: int, cu_seqlens: Tensor) -> None:
        if (longest := int(cu_seqlens.diff().max())) <= SHORTEST_CHUNK:
            size = max(longest, 1)
        counts, self.order = _count_chunks(cu_seqlens, size).sort(descending=True, stable=True)
        rank, position = _enumerate_chunks(counts, int(counts.sum()))
        position, by_step = position.sort(stable=True)
        most = max(1, MOST_ROWS // heads)
        steps = [
            range(i, min(i + most, n))
            for n in position.bincount().tolist()
            for i in range(0, n, most)
        ]
        self.first_states = [states.start for states in steps]
        super().__init__(length, heads, size, [len(states) for states in steps])
        self._place(cu_seqlens, self.order[rank[by_step]], position)

    def enter(self, state: Tensor) -> Tensor:
        return state.index_select(0, self.order).contiguous()

    def leave(self, state: Tensor) -> Tensor:
        return state.index_select(0, self.order.argsort())

    def _advance(self, i: int, state: Tensor, step: Step, rows: slice, handed: Tensor) -> None:
        super()._advance(i, state[self.first_states[i] :], step, rows, handed)

    def _clear(self, x: Tensor, padding: Tensor) -> None:
        x.index_fill_(0, padding.nonzero()[:, 0], 0)  # touches the padding alone


class BlindPack(Pack):
    """For borders on a device. It takes a step for each chunk that any borders could need."""

    def __init__(self, length: int, heads: int, size: int, cu_seqlens: Tensor) -> None:
        counts = _count_chunks(cu_seqlens, size)
        most = min(length, (length + len(counts) * (size - 1)) // size)
        super().__init__(length, heads, size, [1] * most)
        self.sequence, position = _enumerate_chunks(counts, most)
        self._place(cu_seqlens, self.sequence, position)

    def enter(self, state: Tensor) -> Tensor:
        return torch.cat([state, torch.zeros_like(state[:1])]).contiguous()

    def leave(self, state: Tensor) -> Tensor:
        return state[:-1].clone()

    def _advance(self, i: int, state: Tensor, step: Step, rows: slice, handed: Tensor) -> None:
        sequence = self.sequence[i : i + 1]
        current = state.index_select(0, sequence)
        super()._advance(i, current, step, rows, handed)
        state.index_copy_(0, sequence, current)


def lay_out(batch: int, length: int, heads: int, size: int, cu_seqlens: Tensor | None) -> Layout:
    """The layout for a call, with chunks of at most `size` tokens."""
    if cu_seqlens is None:
        return Batch(batch, length, heads, max(1, min(size, length)))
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
