"""RMS norms: of a block's input, and of a layer's reads."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from memlayers.layers.linear import widen


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor, fused: bool = False) -> Tensor:
        """The fused form returns autocast's type, which spares the next projection a copy."""
        if not fused:
            return super().forward(x)
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        vectors = x.reshape(-1, 1, x.shape[-1])
        return _by_kernel(self, vectors, None, None, None, dtype).view(x.shape)


class GatedNorm(nn.RMSNorm):
    """Mixes each token's reads, normalises each head, and gates it."""

    def forward(  # type: ignore[override]
        self, y: Tensor, gate: Tensor, weights: Tensor | None, inverse: Tensor | None, fused: bool
    ) -> Tensor:
        """`y` is an op's reads. `inverse` lists each token's rows, if they are out of order."""
        if fused:
            return _by_kernel(self, y, gate, weights, inverse, gate.dtype)
        y = y.flatten(0, 1)
        if inverse is not None:
            y = y.index_select(0, inverse)
        if weights is not None:
            y = (y.unflatten(0, weights.shape) * weights[..., None, None]).sum(1)
        y = widen(y)
        y = F.rms_norm(y, self.normalized_shape, self.weight.to(y.dtype), self.eps)
        return (y.flatten(-2) * F.silu(widen(gate))).to(gate.dtype)


def _by_kernel(
    norm: nn.RMSNorm,
    y: Tensor,
    gate: Tensor | None,
    weights: Tensor | None,
    inverse: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    from memlayers.ops.kernels.norm import MixAndNorm

    return MixAndNorm.apply(y.contiguous(), norm.weight, gate, weights, inverse, norm.eps, dtype)
