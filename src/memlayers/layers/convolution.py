"""From projections to q, k and v: the short causal convolution, SiLU and unit length."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.linear import widen
from memlayers.layers.routing import Segments
from memlayers.ops.types import state_dtype

UNIT_EPS = 1e-6  # under the root of a query's or key's norm, as in the published models


class ShortConvolution(nn.Module):
    """Each channel mixes its last few inputs, and never looks past its segment's start.

    A `history`, [segments, size − 1, C], holds the inputs that came before each segment.
    """

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, size))  # the newest input's tap is last
        self.reach = size - 1
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, segments: Segments, history: Tensor | None) -> Tensor:
        """Convolve [rows, C], with each segment laid out after its history: no tap needs a mask."""
        reach, starts = self.reach, segments.cu_seqlens[:-1]
        spaced = x.new_zeros(x.shape[0] + reach * starts.shape[0], x.shape[1])
        if history is not None:
            gaps = torch.arange(reach * starts.shape[0], device=x.device)
            gaps = gaps + starts.repeat_interleave(reach)
            spaced.index_copy_(0, gaps, history.flatten(0, 1).to(x.dtype))
        windows = torch.arange(x.shape[0], device=x.device) + reach * segments.segment
        spaced.index_copy_(0, windows + reach, x)
        y = _SlidingSum.apply(spaced, widen(self.weight).T.contiguous())
        return y.to(x.dtype).index_select(0, windows)

    def next_history(
        self, inputs_of: Callable[[Tensor], Tensor], segments: Segments, history: Tensor | None
    ) -> Tensor:
        """The history after these rows, whose inputs `inputs_of` looks up."""
        borders = segments.cu_seqlens
        last = borders[1:, None] + torch.arange(-self.reach, 0, device=borders.device)
        segment = torch.arange(last.shape[0], device=borders.device)[:, None]
        return _or_history(
            inputs_of(last.clamp(min=0)), history, segment, last - borders[:-1, None]
        )

    def history_after_batch(self, x: Tensor, history: Tensor | None) -> Tensor:
        """`next_history` of whole rows, [B, T, C], in one launch: short prompts are host-bound."""
        kept = max(self.reach - x.shape[1], 0)
        x = x[:, x.shape[1] + kept - self.reach :]
        if history is None:
            return F.pad(x, (0, 0, kept, 0))
        return torch.cat([history[:, self.reach - kept :].to(x.dtype), x], 1)

    def step(self, x: Tensor, history: Tensor, slots: Tensor | None) -> Tensor:
        """Convolve one input for each of `slots`, and move their histories on in place."""
        chosen = slice(None) if slots is None else slots
        window = torch.cat([history[chosen], x[:, None]], 1)
        history[chosen] = window[:, 1:].to(history.dtype)
        return (window * widen(self.weight).T).sum(1).to(x.dtype)


class _SlidingSum(torch.autograd.Function):
    """y[i] = Σₜ taps[t] · x[i + t]. Autograd's own backward would fill a whole tensor a tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        reach = taps.shape[0] - 1
        y = x[reach:] * taps[reach]
        for tap in range(reach):
            y.addcmul_(x[tap : tap + y.shape[0]], taps[tap])
        # Compiled by torch 2.11, returning what an in-place op returned would lose the gradient.
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors
        dx, d_taps = dy.new_zeros(x.shape), []
        for tap in range(taps.shape[0]):
            window = slice(tap, tap + dy.shape[0])
            dx[window].addcmul_(dy, taps[tap])
            d_taps.append((dy * x[window]).sum(0))
        return dx, torch.stack(d_taps)


def _or_history(inputs: Tensor, history: Tensor | None, segment: Tensor, time: Tensor) -> Tensor:
    """`inputs`, except where `time` falls before the segment's start."""
    if history is None:
        return torch.where(time[..., None] >= 0, inputs, 0)
    earlier = history[segment, history.shape[1] + time.clamp(max=-1)].to(inputs.dtype)
    return torch.where(time[..., None] >= 0, inputs, earlier)


def activate(qkv: Tensor, heads: list[int]) -> tuple[Tensor, ...]:
    """Split [..., C] into heads. `heads` has their number and size for keys, then for values."""
    keys, values = heads[:2], heads[2:]
    q, k, v = F.silu(qkv).split([keys[0] * keys[1]] * 2 + [values[0] * values[1]], -1)
    q, k = q.unflatten(-1, keys), k.unflatten(-1, keys)
    return to_length(q, keys[1] ** -0.5), to_length(k, 1.0), v.unflatten(-1, values)


def to_length(x: Tensor, length: float) -> Tensor:
    """Scale each head's vector to `length`."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=state_dtype(x.dtype))
    return (x * (length * (norm.square() + UNIT_EPS).rsqrt())).to(x.dtype)
