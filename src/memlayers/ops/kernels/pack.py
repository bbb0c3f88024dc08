"""The sequences of a call, as the host sees them: their pieces, buffers and launches."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels.chunks import load_border
from memlayers.ops.kernels.launch import Tensors, launch
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import CHUNK, SPAN, Spec, blocks
from memlayers.ops.types import count_sequences


@functools.cache
class constants_of:  # noqa: N801
    """A `Spec` as kernels see it, with every number a constexpr. There is one for each `Spec`."""

    def __init__(self, spec: Spec) -> None:
        self._name = repr(spec)
        for name in dir(spec):
            if isinstance(value := getattr(spec, name), int):
                setattr(self, name, constexpr(value))

    def __repr__(self) -> str:  # Triton's key for its cache on disk
        return self._name


class Pack(NamedTuple):
    """A batch is a pack with no `cu_seqlens`. Kernels take the first three fields."""

    cu_seqlens: Tensor | None
    sequences: int
    length: int  # of each sequence in a batch; of all together in a pack
    batch: int
    like: Tensor  # any [B, T, ...] tensor of the call
    traced: bool  # whether the compiler is only asking for the outputs' shapes

    @staticmethod
    def of(x: Tensor, cu_seqlens: Tensor | None) -> "Pack":
        sequences, traced = count_sequences(x, cu_seqlens), isinstance(x, FakeTensor)
        return Pack(cu_seqlens, sequences, x.shape[1], x.shape[0], x, traced)

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def emptied(self) -> "Pack":
        """A launch over this has no programs, and so only compiles its kernel."""
        return self._replace(sequences=0, length=0)

    def pieces(self, size: int) -> int:
        """How many numbers `chunks.find_piece` may give to pieces of this size."""
        if self.cu_seqlens is None:
            return self.sequences * (blocks(self.length, size) if self.length else 1)
        return self.length // size + self.sequences

    def piece_size(self, programs: int, capacity: int, shortest: int, unit: int = CHUNK) -> int:
        """Where to cut sequences that take `programs` programs each, to keep `capacity` busy.

        Cutting doubles the work, so it pays only for sequences well above an even share. But in a
        pack that takes many waves of programs, a long sequence is rare and may start last.
        """
        share = max(blocks(self.tokens * programs, capacity), shortest)
        waves = self.sequences * programs / capacity
        if waves > 1 / 3:
            share *= 3 if self.cu_seqlens is None else 2 if waves <= 4 else 1
        size = share if self.length > 2 * share else self.length + 1
        return blocks(size, unit) * unit

    def per_chunk(self, heads: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.like.new_empty((self.pieces(CHUNK), heads, *shape), dtype=dtype)

    def per_sequence(self, *shape: int) -> Tensor:
        return self.like.new_empty((self.sequences, *shape), dtype=torch.float32)

    def per_token(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """A buffer for kernels to fill. One that leaves the op needs `clear_margins`."""
        return self.like.new_empty((self.batch, self.length, *shape), dtype=dtype)

    def records(self, spec: Spec, edges: bool) -> Tensor:
        """Room for the states that a mean scan records; `chunks.find_record` has their order."""
        count = self.tokens // SPAN + 1 + (self.sequences if edges else 0)
        shape = spec.heads, spec.value_dim, spec.key_dim
        count = count if spec.paired else self.pieces(CHUNK)
        return self.like.new_empty((count, *shape), dtype=spec.operand_dtype)

    def dynamics_gradients(self, spec: Spec, log_decay: Tensor | None, twisted: bool) -> Tensors:
        """Room for those of the decay and the twist."""
        pairs = spec.heads, spec.key_dim // 2
        return like(log_decay), self.per_token(*pairs, dtype=torch.float32) if twisted else None

    def clear_margins(self, *tensors: Tensor | None) -> None:
        """Zero these buffers where no sequence lies."""
        if self.cu_seqlens is not None and not self.traced and self.length:
            given = tuple(x for x in tensors if x is not None)
            widths = tuple(x.numel() // self.length for x in given)
            launch(_clear_margins, 64 if self.like.is_cuda else 1, given, widths, *self[:3])

    def run(self, function: Any, programs: int, spec: Spec, *args: Any, **flags: Any) -> bool:
        """`launch` `programs` programs for each head."""
        return not self.traced and launch(
            function,
            programs * spec.heads,
            *args,
            *self[:3],
            constants_of(spec),
            num_warps=spec.warps,
            num_stages=spec.stages,
            maxnreg=spec.registers,
            **flags,
        )


@kernel
def _clear_margins(
    tensors: tl.tuple, widths: tl.tuple, cu_seqlens: tensor, sequences: tensor, length: tensor
) -> None:
    BLOCK: constexpr = 1024
    first = load_border(cu_seqlens, 0, length).to(tl.int64)
    count = load_border(cu_seqlens, sequences, length) - first
    for i in tl.static_range(len(tensors)):
        before, used, margins = first * widths[i], count * widths[i], (length - count) * widths[i]
        own = tl.program_id(0).to(tl.int64) * BLOCK
        for start in range(own, margins, tl.num_programs(0) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(tensors[i] + tl.where(at < before, at, at + used), 0.0, at < margins)


def like(x: Tensor | None) -> Any:
    """Room for the gradient of a contiguous tensor, if there is one."""
    return None if x is None else torch.empty_like(x)


def aligned(*tensors: Tensor | None) -> list[Any]:
    """The kernels in Gluon copy blocks of 16 bytes, so a view that starts between two is copied."""
    return [
        x.clone() if x is not None and not isinstance(x, FakeTensor) and x.data_ptr() % 16 else x
        for x in tensors
    ]


def total_of_group(gradient: Tensor, group: int) -> Tensor:
    """Add up the gradients of the heads that share a head of q or k."""
    if group == 1:
        return gradient
    return gradient.unflatten(2, (-1, group)).sum(3, dtype=gradient.dtype)  # even under autocast
