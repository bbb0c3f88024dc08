"""Each sequence's running angle, kept within one turn so that long inputs lose no digits."""

import math
from collections.abc import Sequence

from torch import Tensor

from memlayers.ops.chunked.layout import Layout


def forward(
    layout: Layout, whole: Tensor, tokens: Sequence, _: Tensor | None
) -> tuple[Tensor, tuple, tuple]:
    """The whole angle, and the running angle."""
    running = tokens[0].cumsum(1)

    def step(rows: slice, whole: Tensor) -> None:
        whole.add_(running[rows, -1:]).remainder_(math.tau)

    before, whole = layout.scan(step, whole)
    return whole, (running.add_(before).remainder_(math.tau),), (None,)


def backward(
    layout: Layout, saved: Sequence, d_whole: Tensor, d_outputs: Sequence, wanted: Sequence[bool]
) -> tuple[Tensor, tuple]:
    """The gradients of the starting angle and of each token's."""
    d_angle = d_outputs[0].flip(1).cumsum(1).flip(1)

    def step(rows: slice, d_whole: Tensor) -> None:
        d_whole.add_(d_angle[rows, :1])

    after, d_whole = layout.scan(step, d_whole, reverse=True)
    return d_whole, (d_angle.add_(after),)
