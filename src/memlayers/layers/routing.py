"""The router, and the order of rows that makes each memory's tokens one packed call.

A token becomes one *row* for each memory that it visits. Rows are sorted by memory, then sequence,
then time, with padding last. So each memory is one slab of a grouped product, and each
(memory, sequence) pair one *segment* of the convolution and the recurrence. All shapes are static.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.config import LayerConfig
from memlayers.layers.linear import INIT_STD, widen
from memlayers.layers.sequences import Sequences

MAX_FUSED_MEMORIES = 63  # the kernels hold a number for each, in registers


class Route(NamedTuple):
    """Where each token goes. A token has one slot for each memory that it visits."""

    scores: Tensor  # [tokens, num_memories]
    memories: Tensor  # [tokens, slots], the shared memory last
    weights: Tensor  # [tokens, slots], of each read in the mixture


class Segments(NamedTuple):
    """The rows' order. Segment e · N + n holds what memory e sees of sequence n."""

    cu_seqlens: Tensor  # [E · N + 1]; rows past the last entry are padding
    ends: Tensor | None  # [E], of each memory's rows; padding counts as the last memory's
    segment: Tensor  # [rows]; and as the last segment
    order: Tensor | None  # [rows], each row's place in [tokens, slots]; None if nothing moves
    inverse: Tensor | None
    token: Tensor | None  # [rows], each row's token
    slots: int

    @classmethod
    def of(
        cls, sequences: Sequences, route: Route | None, total_memories: int, fused: bool = False
    ) -> "Segments":
        segment, total = sequences.ids.flatten(), total_memories * sequences.total
        slots = 1 if route is None else route.memories.shape[1]
        if route is not None and fused and total_memories <= MAX_FUSED_MEMORIES:
            from memlayers.ops.kernels.routing import sort_rows

            tensors = route.memories.contiguous(), segment.contiguous()
            cu_seqlens, ends, segment, *places = sort_rows(
                *tensors, sequences.total, total_memories
            )
        else:
            ends, places = None, [None] * 3
            if route is not None:
                segment = route.memories * sequences.total + segment[:, None]
                segment = segment.masked_fill(~sequences.real.reshape(-1, 1), total).flatten()
            if route is not None or sequences.masked:
                # A radix sort takes half as long on 32-bit keys.
                segment, order = segment.int().sort(stable=True)
                rows = torch.arange(order.shape[0], device=order.device)
                places = [order, torch.empty_like(order).scatter_(0, order, rows), order // slots]
            starts = torch.arange(total + 1, device=segment.device, dtype=segment.dtype)
            segment = segment.contiguous()
            cu_seqlens = torch.searchsorted(segment, starts, out_int32=True)
            if route is not None:
                ends = cu_seqlens[1:].view(total_memories, sequences.total)[:, -1].clone()
                ends[-1:].fill_(segment.shape[0])
        if not sequences.are_rows:
            segment = segment.clamp(max=total - 1)
        return cls(cu_seqlens, ends, segment, places[0], places[1], places[2], slots)

    def to_rows(self, x: Tensor, fused: bool = False) -> Tensor:
        """[tokens, ...] to [rows, ...]."""
        if self.order is None:
            return x
        return _Shuffle.apply(x, self.token, self.inverse, self.slots, fused)

    def to_tokens(self, x: Tensor) -> Tensor:
        """[rows, ...] to [tokens, slots, ...]."""
        if self.order is not None:
            x = _Shuffle.apply(x, self.inverse, self.order, 1, False)
        return x.unflatten(0, (x.shape[0] // self.slots, self.slots))


class _Shuffle(torch.autograd.Function):
    """x[index], where each row is taken `copies` times.

    The backward is a gather too. Autograd's own would add with atomics, in no fixed order.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, copies: int, fused: bool
    ) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies, ctx.fused = copies, fused
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.fused:
            from memlayers.ops.kernels.rows import sum_rows

            return *sum_rows(grad, ctx.saved_tensors[0], ctx.copies), None, None, None, None
        grad = grad.index_select(0, ctx.saved_tensors[0])
        if ctx.copies > 1:
            grad = grad.unflatten(0, (grad.shape[0] // ctx.copies, ctx.copies)).sum(1)
        return grad, None, None, None, None


class Router(nn.Module):
    """Sends each token to its top-k memories, and to the shared one."""

    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.num_memories, config.hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def forward(self, x: Tensor, fused: bool = False) -> Route:
        if fused and self.config.total_memories <= MAX_FUSED_MEMORIES:
            from memlayers.ops.kernels.routing import ChooseMemories

            top_k, slots = self.config.top_k, self.config.top_k + self.config.shared_memory
            return Route(*ChooseMemories.apply(x.contiguous(), self.weight, top_k, slots))
        # Rounding the logits to 16 bits would make ties common.
        with torch.autocast(x.device.type, enabled=False):
            x = widen(x)
            logits = F.linear(x, self.weight.to(x.dtype))
        top, memories = logits.topk(self.config.top_k)
        weights = top.softmax(-1)  # the top scores, renormalised
        if self.config.shared_memory:
            memories = F.pad(memories, (0, 1), value=self.config.num_memories)
            weights = F.pad(weights, (0, 1), value=1.0)
        return Route(logits.softmax(-1), memories, weights)

    def step(self, x: Tensor, fused: bool) -> tuple[Tensor, Tensor]:
        """For one token of each of N sequences: its segments e · N + n, and their weights."""
        if fused and self.config.total_memories <= MAX_FUSED_MEMORIES:
            from memlayers.ops.kernels import decoding

            return decoding.route(x, self.weight, self.config.top_k, self.config.shared_memory)
        _, memories, weights = self(x)
        return memories * len(x) + torch.arange(len(x), device=x.device)[:, None], weights


def balance_loss(route: Route, segments: Segments, sequences: Sequences, top_k: int) -> Tensor:
    """E · Σᵢ fᵢ pᵢ of each sequence, averaged by real tokens.

    A sequence's length times pᵢ is the sum of its tokens' scores, so this is one sum over tokens.
    """
    num_memories = route.scores.shape[1]
    visits = segments.cu_seqlens.diff().view(-1, sequences.total)[:num_memories].T
    if sequences.are_rows:  # each has the same length, so no share needs a division of its own
        batch, length = sequences.shape
        total = (route.scores.view(batch, length, num_memories).sum(1) * visits).sum()
        return total * (num_memories / max(batch * length * length, 1))
    loads = visits.sum(1, keepdim=True, dtype=route.scores.dtype)  # top_k times each length
    shares = F.pad(visits / loads.clamp(min=1), (0, 0, 0, 1))  # the last row is the padding's
    total = (shares[sequences.ids] * route.scores.unflatten(0, sequences.shape)).sum()
    return total * (num_memories * top_k**2) / loads.sum().clamp(min=1)
