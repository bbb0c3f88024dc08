"""Runs a pass slab by slab, at full precision, under autograd and under torch.compile.

A pass takes a state [N, H, ·, ·], whose dtype it computes in, and tokens [B, T, H or Hk, ·].
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memlayers.ops.chunked import angle, gain, mean
from memlayers.ops.chunked.layout import Layout, lay_out
from memlayers.ops.modes import first_order_only, full_precision, is_traced, needs_gradients

PASSES: dict[str, tuple[Callable, Callable]] = {
    "add": (partial(mean.forward, erase=False), mean.backward),
    "erase": (partial(mean.forward, erase=True), mean.backward),
    "gain": (gain.forward, gain.backward),
    "angle": (angle.forward, angle.backward),
}
CPU_SLAB_ELEMENTS = 2**17
DEVICE_SLAB_ELEMENTS = 2**24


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
    if is_traced(state):
        state, *outputs = _Opaque.apply(name, size, cu_seqlens, widths, state, *tokens)
        return state, outputs, None
    plan = _Plan.make(name, size, cu_seqlens, state, tokens)
    keep = needs_gradients(state, *tokens)
    solve, state, *outputs = _Eager.apply(plan, widths, keep, solve, state, *tokens)
    return state, outputs, solve


class _Plan(NamedTuple):
    name: str
    layout: Layout
    slabs: list[range]

    @staticmethod
    def make(
        name: str, size: int, cu_seqlens: Tensor | None, state: Tensor, tokens: Sequence
    ) -> "_Plan":
        batch, length, _, channels = tokens[0].shape
        layout = lay_out(batch, length, state.shape[1], size, cu_seqlens)
        elements = CPU_SLAB_ELEMENTS if state.device.type == "cpu" else DEVICE_SLAB_ELEMENTS
        return _Plan(name, layout, layout.slabs(max(1, elements // channels)))

    def forward(
        self, state: Tensor, tokens: Sequence, widths: list[int], keep: bool, solve: Tensor | None
    ) -> tuple[list[Tensor], list[tuple], Tensor | None]:
        """The final state and outputs; if `keep`, what each slab saved; and a gain pass's solve."""
        layout, state, saved, solves = self.layout, self.layout.enter(state), [], []
        outputs = [layout.allocate(state, layout.heads, width) for width in widths]
        with full_precision(state.device):
            for slab in self.slabs:
                results, needed = PASSES[self.name][0](
                    partial(layout.scan, slab, state, False),
                    self._gather(slab, tokens, state),
                    None if solve is None else solve[layout.rows(slab)],
                )
                for output, chunks in zip(outputs, results, strict=False):
                    layout.scatter(slab, chunks, output)
                saved += [needed] * keep
                solves += needed[:1] * (self.name == "gain")
        return self._finish(state, outputs), saved, torch.cat(solves) if solves else None

    def backward(self, tokens: Sequence, saved: Sequence, grads: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of the state and of the tokens that were given."""
        layout, d_state = self.layout, self.layout.enter(grads[0])
        given = {i: x.shape[2:] for i, x in enumerate(tokens) if x is not None}
        outputs = [layout.allocate(d_state, *shape) for shape in given.values()]
        with full_precision(d_state.device):
            for slab, needed in zip(self.slabs[::-1], saved[::-1], strict=True):
                results = PASSES[self.name][1](
                    partial(layout.scan, slab, d_state, True),
                    self._gather(slab, tokens, d_state),
                    needed,
                    self._gather(slab, grads[1:], d_state),
                )
                for output, i in zip(outputs, given, strict=True):
                    chunks, sharing = results[i], layout.heads // output.shape[2]
                    if sharing > 1:
                        chunks = chunks.unflatten(0, (-1, sharing)).sum(1)
                    layout.scatter(slab, chunks, output)
        return self._finish(d_state, outputs)

    def _gather(self, slab: range, tokens: Sequence, state: Tensor) -> list[Tensor | None]:
        return [None if x is None else self.layout.gather(slab, x, state.dtype) for x in tokens]

    def _finish(self, state: Tensor, outputs: list[Tensor]) -> list[Tensor]:
        # Detached, since autograd refuses in-place changes to a view that a Function returns.
        trimmed = (x[:, : self.layout.length].contiguous().detach() for x in outputs)
        return [self.layout.leave(state), *trimmed]


def _align(gradients: list[Tensor], tokens: Sequence) -> list[Tensor | None]:
    """Put None in the places of the tokens that were not given."""
    rest = iter(gradients[1:])
    return [gradients[0], *[None if x is None else next(rest) for x in tokens]]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor | None, ...]:
        plan, widths, keep, solve, state, *tokens = args
        outputs, saved, solve = plan.forward(state, tokens, widths, keep, solve)
        ctx.plan, ctx.counts = plan, [len(part) for part in (tokens, *saved)]
        ctx.save_for_backward(*[x for part in (tokens, *saved) for x in part])
        if solve is not None:
            ctx.mark_non_differentiable(solve)
        return solve, *outputs

    @staticmethod
    @first_order_only
    def backward(ctx: Any, _: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = iter(ctx.saved_tensors)
        tokens, *saved = ([next(flat) for _ in range(count)] for count in ctx.counts)
        return *[None] * 4, *_align(ctx.plan.backward(tokens, saved, grads), tokens)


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
    plan = _Plan.make(name, size, cu_seqlens, state, tokens)
    return plan.forward(state, tokens, widths, False, None)[0]


@_opaque_forward.register_fake
def _forward_shapes(*args: Any) -> list[Tensor]:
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
    plan = _Plan.make(name, size, cu_seqlens, state, tokens)
    return plan.backward(tokens, plan.forward(state, tokens, [], True, None)[1], grads)


@_opaque_backward.register_fake
def _backward_shapes(*args: Any) -> list[Tensor]:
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
        gradients = _opaque_backward(ctx.name, ctx.size, cu_seqlens, [*grads], state, tokens)
        return *[None] * 4, *_align(gradients, tokens)
