"""PyTorch's modes that would make a result wrong without a sign. Each is suspended or refused."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

# The precision of products is set for the whole process, so the last thread out restores it.
_lock = threading.Lock()
_threads_inside: Counter[str] = Counter()
_suspended: dict[str, str] = {}


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and TF32, whose rounding breaks the filter on repeated keys."""
    library = "cuda" if device.type == "cuda" else "mkldnn"
    matmul = getattr(torch.backends, library).matmul
    with _lock:
        _threads_inside[library] += 1
        if matmul.fp32_precision in ("tf32", "bf16"):
            _suspended[library], matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
            yield
    finally:
        with _lock:
            _threads_inside[library] -= 1
            if not _threads_inside[library] and (precision := _suspended.pop(library, None)):
                matmul.fp32_precision = "none"  # follows `torch.backends.fp32_precision` again
                if matmul.fp32_precision != precision:
                    matmul.fp32_precision = precision


def is_traced(x: Tensor) -> bool:
    """Whether `x` stands for a tensor whose values do not exist yet."""
    return torch.compiler.is_compiling() or isinstance(x, FakeTensor)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a `Function.backward` that autograd cannot differentiate.

    PyTorch's `once_differentiable` only adds a node that raises when visited. `autograd.grad`
    never visits it, and returns a second derivative that lacks this function's terms.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True asks for second derivatives, which need backend='reference'"
            )
        return backward(ctx, *gradients)

    return checked


def refuse_tangents(arguments: tuple[Any, ...]) -> None:
    """A kernel would drop the tangents of forward-mode differentiation."""
    if forward_ad._current_level < 0:
        return
    for x in tree_leaves(arguments):
        if isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None:
            raise RuntimeError("forward-mode derivatives need backend='reference'")
