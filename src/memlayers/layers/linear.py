"""Projections, several of them fused into one product."""

import torch
from torch import Tensor, nn

from memlayers.ops import resolve_backend
from memlayers.ops.types import state_dtype

INIT_STD = 0.02
# Fused outputs are padded to a multiple of this, so that each row starts where tensor cores and
# vector loads need it to. The padding's weights are stored, and never read.
ALIGNMENT = 16
FEW_ROWS = 2  # up to here, reading the weights once a row beats a matrix product


def uses_kernels(backend: str, x: Tensor, key_dim: int = 0) -> bool:
    """Whether to take the fused forms. They go with the ops' Triton back end."""
    return resolve_backend(backend, x.device, x.dtype, key_dim) == "triton" and x.numel() > 0


def is_intercepted(module: nn.Module) -> bool:
    """Whether a user has hooked, wrapped or compiled this module, so that it has to be called."""
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    backward = torch.is_grad_enabled() and (module._backward_hooks or module._backward_pre_hooks)
    return bool(forward or backward or module._compiled_call_impl)


def widen(x: Tensor) -> Tensor:
    """At least float32."""
    return x.to(state_dtype(x.dtype))


class Linear(nn.Linear):
    """No bias, and small normal starting weights."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)

    def step(self, x: Tensor, fused: bool, residual: Tensor | None = None) -> Tensor:
        """Project one token a sequence, and add `residual`, which may be overwritten."""
        if fused and len(x) <= FEW_ROWS:
            from memlayers.ops.kernels import decoding

            return decoding.project(x, self.weight, residual=residual)
        return x @ self.weight.T if residual is None else residual.addmm_(x, self.weight.T)


class Parts:
    """Names the consecutive parts of a fused projection's output."""

    def __init__(self, widths: dict[str, int]) -> None:
        self.names = list(widths)
        self.widths = [*widths.values(), -sum(widths.values()) % ALIGNMENT]
        self.total = sum(self.widths)

    def split(self, fused: Tensor, dim: int = -1) -> dict[str, Tensor]:
        return dict(zip(self.names, fused.split(self.widths, dim)[:-1], strict=True))
