"""Runs a pass on tensors of tokens, at full precision, under autograd and under torch.compile.

A pass takes a state [N, H, ·, ·], whose dtype it computes in, and tokens [B, T, H or Hk, ·].
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memlayers.ops.chunked import angle, gain, mean
from memlayers.ops.chunked.layout import Layout, lay_out

# The first tensor that a forward saves is the chunks' solve, if it has one.
PASSES: dict[str, tuple[Callable, Callable]] = {
    "add": (partial(mean.forward, erase=False), mean.backward),
    "erase": (partial(mean.forward, erase=True), mean.backward),
    "gain": (gain.forward, gain.backward),
    "angle": (angle.forward, angle.backward),
}


def run(
    name: str,
    size: int,
    cu_seqlens: Tensor | None,
    state: Tensor,
    tokens: Sequence[Tensor | None],
    widths: list[int],
    solve: Tensor | None = None,
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The pass's final state, its leading outputs, which have `widths` channels, and its solve."""
    if torch.compiler.is_compiling():
        state, *outputs = _Opaque.apply(name, size, cu_seqlens, widths, state, *tokens)
        return state, outputs, None
    solve, state, *outputs = _Eager.apply(name, size, cu_seqlens, widths, solve, state, *tokens)
    return state, outputs, solve


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and TF32, whose rounding breaks the gain pass on repeated keys."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul
    precision = matmul.fp32_precision
    reduced = precision in ("tf32", "bf16")
    if reduced:
        matmul.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        if reduced:
            matmul.fp32_precision = precision


def _forward(
    name: str,
    size: int,
    cu_seqlens: Tensor | None,
    widths: list[int],
    solve: Tensor | None,
    state: Tensor,
    tokens: Sequence,
) -> tuple[list[Tensor], Layout, tuple]:
    batch, length = tokens[0].shape[:2]
    layout = lay_out(batch, length, state.shape[1], size, cu_seqlens)
    chunks = [None if x is None else layout.gather(x, state.dtype) for x in tokens]
    with _full_precision(state.device):
        state, outputs, saved = PASSES[name][0](layout, state, chunks, solve)
    return [state, *map(layout.scatter, outputs[: len(widths)])], layout, saved


def _backward(
    name: str, layout: Layout, saved: Sequence, grads: Sequence[Tensor], heads: Sequence[int]
) -> list[Tensor | None]:
    """`heads` has each token input's number of heads, or 0 where no gradient is needed."""
    d_state, *d_outputs = grads
    d_outputs = [layout.gather(x, d_state.dtype) for x in d_outputs]
    with _full_precision(d_state.device):
        d_state, d_chunks = PASSES[name][1](layout, saved, d_state, d_outputs, [*map(bool, heads)])

    def to_tokens(x: Tensor | None, heads: int) -> Tensor | None:
        if x is None or not heads:
            return None
        x = layout.scatter(x)
        return x if heads == layout.heads else x.unflatten(2, (heads, -1)).sum(3)

    return [d_state, *map(to_tokens, d_chunks, heads)]


def _heads(tokens: Sequence[Tensor | None]) -> list[int]:
    return [0 if x is None else x.shape[2] for x in tokens]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor | None, ...]:
        name, size, cu_seqlens, widths, solve, state, *tokens = args
        outputs, layout, saved = _forward(name, size, cu_seqlens, widths, solve, state, tokens)
        ctx.name, ctx.layout, ctx.heads = name, layout, _heads(tokens)
        ctx.save_for_backward(*saved)
        solve = saved[0] if name == "gain" else None
        if solve is not None:
            ctx.mark_non_differentiable(solve)
        return solve, *outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *[None] * 5, *_backward(ctx.name, ctx.layout, ctx.saved_tensors, grads, ctx.heads)


# The number of chunks depends on the length and the borders, so the compiler would unroll the scan
# anew for each. It sees two opaque operators instead, and the second repeats the forward.


@torch.library.custom_op("memlayers::chunked_forward", mutates_args=())
def _opaque_forward(
    name: str,
    size: int,
    cu_seqlens: Tensor | None,
    widths: list[int],
    state: Tensor,
    tokens: list[Tensor | None],
) -> list[Tensor]:
    return [
        x.contiguous() for x in _forward(name, size, cu_seqlens, widths, None, state, tokens)[0]
    ]


@_opaque_forward.register_fake
def _(*args: Any) -> list[Tensor]:
    *_, widths, state, tokens = args
    shapes = [(*tokens[0].shape[:2], state.shape[1], width) for width in widths]
    return [state.new_empty(shape) for shape in (state.shape, *shapes)]


@torch.library.custom_op("memlayers::chunked_backward", mutates_args=())
def _opaque_backward(
    name: str,
    size: int,
    cu_seqlens: Tensor | None,
    grads: list[Tensor],
    state: Tensor,
    tokens: list[Tensor | None],
) -> list[Tensor]:
    _, layout, saved = _forward(name, size, cu_seqlens, [], None, state, tokens)
    results = _backward(name, layout, saved, grads, _heads(tokens))
    return [x.contiguous() for x in results if x is not None]


@_opaque_backward.register_fake
def _(*args: Any) -> list[Tensor]:
    *_, state, tokens = args
    return [state.new_empty(x.shape) for x in (state, *tokens) if x is not None]


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        name, size, cu_seqlens, widths, state, *tokens = args
        ctx.name, ctx.size = name, size
        ctx.save_for_backward(cu_seqlens, state, *tokens)
        return tuple(_opaque_forward(name, size, cu_seqlens, widths, state, tokens))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cu_seqlens, state, *tokens = ctx.saved_tensors
        results = iter(_opaque_backward(ctx.name, ctx.size, cu_seqlens, [*grads], state, tokens))
        return *[None] * 4, *[None if x is None else next(results) for x in (state, *tokens)]
