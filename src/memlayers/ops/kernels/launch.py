"""Launching kernels over a batch or a pack, and showing them to `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from triton.language import constexpr, tensor

from memlayers.ops.kernels import tiling
from memlayers.ops.kernels.chunks import load_border
from memlayers.ops.kernels.tiles import kernel
from memlayers.ops.kernels.tiling import CHUNK, Spec

Tensors = tuple[Tensor | None, ...]


@functools.cache
class _constants:  # noqa: N801
    """A `Spec` as kernels see it, with every number a constexpr. There is one for each `Spec`."""

    def __init__(self, spec: Spec) -> None:
        self._name = repr(spec)
        for name in dir(spec):
            if isinstance(value := getattr(spec, name), int):
                setattr(self, name, constexpr(value))

    def __repr__(self) -> str:  # Triton's key for its cache on disk
        return self._name


class Pack(NamedTuple):
    """The sequences of a call. A batch is a pack with no `cu_seqlens`."""

    cu_seqlens: Tensor | None
    sequences: int
    length: int  # of each sequence in a batch; of all together in a pack
    like: Tensor  # any [B, T, ...] tensor of the call

    @staticmethod
    def of(x: Tensor, cu_seqlens: Tensor | None) -> "Pack":
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        return Pack(cu_seqlens, sequences, x.shape[1], x)

    @property
    def tokens(self) -> int:
        return self.like.shape[0] * self.length

    @property
    def traced(self) -> bool:
        """Whether the compiler is only asking for the outputs' shapes."""
        return isinstance(self.like, FakeTensor)

    def pieces(self, size: int) -> int:
        """How many numbers `chunks.find_piece` may give to pieces of this size."""
        if self.cu_seqlens is None:
            return self.sequences * ((self.length + size - 1) // size if self.length else 1)
        return self.length // size + self.sequences

    def piece_size(self, programs: int, capacity: int, shortest: int) -> int:
        """Where to cut sequences that take `programs` programs each, to keep `capacity` busy.

        Cutting doubles the work, so it pays only for sequences well above an even share.
        """
        share = max(-(-self.tokens * programs // capacity), shortest)
        if self.sequences * programs * 3 > capacity:
            share *= 3 if self.cu_seqlens is None else 2
        size = share if self.length > 2 * share else self.length + 1
        return -(-size // CHUNK) * CHUNK

    def suits_gluon(self, spec: Spec, *tokens: Tensor | None) -> bool:
        """Whether the kernels in Gluon can copy these token tensors, in blocks of 16 bytes."""
        return (
            tiling.GLUON_TESTED
            and tiling.gpu_of(self.like.device).hopper
            and not self.traced
            and spec.key_dim % 16 == spec.value_dim % 16 == 0
            and all(
                x.dtype == torch.bfloat16 and x.data_ptr() % 16 == 0
                for x in tokens
                if x is not None
            )
        )

    def per_chunk(self, heads: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.like.new_empty((self.pieces(CHUNK), heads, *shape), dtype=dtype)

    def per_sequence(self, *shape: int) -> Tensor:
        return self.like.new_empty((self.sequences, *shape), dtype=torch.float32)

    def per_token(self, *shape: int, dtype: torch.dtype, cleared: bool = True) -> Tensor:
        """A buffer for kernels to fill. If `cleared`, it is zero where no sequence lies."""
        out = self.like.new_empty((*self.like.shape[:2], *shape), dtype=dtype)
        return self.clear_margins(out) if cleared else out

    def clear_margins(self, x: Tensor) -> Tensor:
        if self.cu_seqlens is not None and not self.traced and x.numel():
            with torch.cuda.device_of(x):
                _clear_margins[(64 if x.is_cuda else 1,)](x, *self[:3], x.numel() // self.length)
        return x

    def gradient_of(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else self.per_token(*x.shape[2:], dtype=x.dtype)

    def run(self, function: Any, programs: int, spec: Spec, *args: Any, **flags: Any) -> None:
        """Launch `programs` programs for each head. With none, the kernel is only compiled."""
        if self.traced:
            return
        with torch.cuda.device_of(self.like):
            function[(programs * spec.heads,)](
                *args,
                *self[:3],
                _constants(spec),
                num_warps=spec.warps,
                num_stages=spec.stages,
                maxnreg=spec.registers,
                **flags,
            )


@kernel
def _clear_margins(
    x: tensor, cu_seqlens: tensor, sequences: tensor, length: tensor, width: tensor
) -> None:
    """Zero the tokens before the first sequence and after the last."""
    BLOCK: constexpr = 4096
    before = load_border(cu_seqlens, 0, length).to(tl.int64) * width
    used = load_border(cu_seqlens, sequences, length).to(tl.int64) * width - before
    margins = length.to(tl.int64) * width - used
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, margins, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + tl.where(at < before, at, at + used), 0.0, at < margins)


def contiguous(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if x is None else x.contiguous() for x in tensors)


def total_of_group(gradient: Tensor, group: int) -> Tensor:
    """Add up the gradients of the heads that share a head of q or k."""
    return gradient if group == 1 else gradient.unflatten(2, (-1, group)).sum(3)


def opaque(function: Callable[..., Tensors]) -> Callable[..., tuple[Any, ...]]:
    """Make a launcher one node of a compiled graph. Eager calls skip the dispatcher's overhead.

    The launcher is its own fake implementation: it allocates, but a `Pack.traced` launches nothing.
    An operator cannot return None, so an empty Boolean tensor stands for it.
    """

    @functools.wraps(function)
    def filled(*args: Any) -> list[Tensor]:
        return [args[0].new_empty(0, dtype=torch.bool) if x is None else x for x in function(*args)]

    filled.__annotations__["return"] = list[Tensor]
    operator = torch.library.custom_op(f"memlayers::{function.__name__}", filled, mutates_args=())
    operator.register_fake(filled)

    def call(*args: Any) -> Tensors:
        if torch.compiler.is_compiling():
            return tuple(None if x.dtype == torch.bool else x for x in operator(*args))
        return function(*args)

    return call
