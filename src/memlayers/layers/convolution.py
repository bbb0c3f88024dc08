"""The short causal convolution, over packed rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.linear import widen
from memlayers.layers.routing import Segments


class ShortConvolution(nn.Module):
    """Each channel mixes its last few inputs, and never looks past its segment's start."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, size))  # the newest input's tap is last
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(
        self, x: Tensor, segments: Segments, history: Tensor | None, return_state: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Convolve [rows, C]. `history`, [segments, size − 1, C], is what came before each."""
        rows, reach = x.shape[0], self.weight.shape[1] - 1
        taps = widen(self.weight).T.contiguous().unbind()
        padded = F.pad(x, (0, 0, reach, 0))

        def or_history(inputs: Tensor, segment: Tensor, time: Tensor) -> Tensor:
            """`inputs`, except where `time` falls before the segment's start."""
            if history is None:
                return torch.where(time[..., None] >= 0, inputs, 0)
            earlier = history[segment, (reach + time).clamp(max=reach - 1)].to(x.dtype)
            return torch.where(time[..., None] >= 0, inputs, earlier)

        borders = segments.cu_seqlens.long()
        time = torch.arange(rows, device=x.device) - borders[segments.segment]
        y = x * taps[reach]
        for tap in range(reach):
            shifted = or_history(padded[tap : tap + rows], segments.segment, time + tap - reach)
            y.addcmul_(shifted, taps[tap])  # in place, or autocast would save float32 copies

        if not return_state:
            return y.to(x.dtype), None
        last = borders[1:, None] + torch.arange(reach, device=x.device)
        segment = torch.arange(last.shape[0], device=x.device)[:, None]
        return y.to(x.dtype), or_history(padded[last], segment, last - reach - borders[:-1, None])
