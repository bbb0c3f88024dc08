"""What a chunk-parallel back end provides: a gain pass, a mean pass and a change of frame.

Shapes are those of the public ops, after noise groups have become heads. `q` and `k` are
[B, T, Hk, D] and serve H heads. Per-token numbers are [B, T, H]. `log_decay` is None, [B, T, H] or
[B, T, H, D], and may hold -inf. Any tensor may have any strides, zero included.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from memlayers.ops.types import Inputs


class Gains(NamedTuple):
    """What the covariance recursion yields. It never sees the values."""

    writes: Tensor  # w, [B, T, H, D]
    spread: Tensor  # kᵀP̄k, [B, T, H]; 1 / β is this plus r²
    cov: Tensor | None  # [N, H, D, D]
    # Each chunk's triangular solve, in the back end's own layout. It carries no gradient: it only
    # spares a mean pass that has the same keys, writes and decay from forming it again.
    solve: Tensor | None
    # What rounding to 16 bits took off `writes`. Lost, it would pile up where nothing is written.
    remainder: Tensor | None = None
    # Never read: it stands for a relative change of each w's length, [B, T, H]. Its gradient w · dw
    # is a small sum of large terms when keys repeat, but the mean pass knows it exactly, as e · dv.
    # Ask for it only if w goes to one mean pass alone, and neither that pass's errors nor the
    # spread get a gradient.
    stretch: Tensor | None = None


class Reads(NamedTuple):
    """What the mean recursion yields."""

    y: Tensor  # [B, T, H, m]
    errors: Tensor | None  # v − M̄ᵀk, [B, T, H, m]
    mean: Tensor | None  # [N, H, D, m]


class Turned(NamedTuple):
    """q and k in the frame that turns with the memory, each with H heads."""

    q: Tensor
    k: Tensor
    whole_angle: Tensor  # of each sequence, [N, H, D/2]
    # The angle again, if its gradient is to come from the passes and not through q and k, whose
    # 16-bit gradients are too coarse. The passes never read it: they give it the gradient of a
    # further turn of the state before each token, which is the same.
    twist: Tensor | None


class Backend(Protocol):
    """A module with these three functions. Gradients reach every tensor argument."""

    def gain_pass(
        self,
        k: Tensor,
        log_decay: Tensor | None,
        process_var: Tensor,
        obs_var: Tensor,
        cov: Tensor,
        *,
        twist: Tensor | None,
        cu_seqlens: Tensor | None,
        return_state: bool,
        return_stretch: bool,
    ) -> Gains:
        """Run the filter's covariance recursion from `cov`, [N, H, D, D]."""

    def mean_pass(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor | None,
        mean: Tensor | None,
        *,
        strength: Tensor | None,
        writes: Tensor | None,
        remainder: Tensor | None,
        stretch: Tensor | None,
        erase: bool,
        solve: Tensor | None,
        twist: Tensor | None,
        cu_seqlens: Tensor | None,
        return_errors: bool,
        return_state: bool,
    ) -> Reads:
        """Run M = A M + w eᵀ from `mean`, or from zero.

        w is `writes` if given, else `strength` · k, else k. e is v − M̄ᵀk with `erase`, else v.
        """

    def turn_back(self, inputs: Inputs) -> Turned:
        """Turn q and k back by each sequence's running angle."""
