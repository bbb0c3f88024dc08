"""Each sequence's running angle, kept within one turn so that long inputs lose no digits."""

import math
from collections.abc import Sequence

from torch import Tensor

from memlayers.ops.chunked.layout import Scan


def forward(scan: Scan, tokens: Sequence, _: Tensor | None) -> tuple[tuple, tuple]:
    """The running angle. The scan carries the angle so far."""
    running = tokens[0].cumsum(1)

    def step(rows: slice, so_far: Tensor) -> None:
        so_far.add_(running[rows, -1:]).remainder_(math.tau)

    return ((running + scan(step)).remainder_(math.tau),), ()


def backward(scan: Scan, tokens: Sequence, saved: Sequence, d_outputs: Sequence) -> tuple:
    """The gradient of each token's angle."""
    d_angle = d_outputs[0].flip(1).cumsum(1).flip(1)

    def step(rows: slice, d_so_far: Tensor) -> None:
        d_so_far.add_(d_angle[rows, :1])

    return (d_angle + scan(step),)
