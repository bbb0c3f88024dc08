"""Choice of back end."""

import os
from importlib.util import find_spec

import torch

from memlayers.ops.backend import Backend

BACKENDS = ("auto", "reference", "chunked", "triton")
TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
TRITON_MAX_KEY_DIM = 256
_generations: dict[torch.device, int] = {}
_TRITON_INSTALLED = find_spec("triton") is not None


def resolve_backend(
    backend: str, device: torch.device | str, dtype: torch.dtype, key_dim: int = 0
) -> str:
    """Name the back end that a call would run on, or say why the one asked for cannot run."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be one of {', '.join(BACKENDS)}")
    if backend in ("reference", "chunked"):
        return backend
    device = torch.device(device)
    if backend == "auto":
        usable = device.type == "cuda" and not _triton_obstacle(device, dtype, key_dim)
        return "triton" if usable else "chunked"
    if obstacle := _triton_obstacle(device, dtype, key_dim):
        raise ValueError(f"backend 'triton' needs {obstacle}; backend 'chunked' has no such limit")
    return backend


def load_backend(name: str) -> Backend:
    """The module that holds a chunk-parallel back end's passes. Triton loads on first use."""
    if name == "triton":
        from memlayers.ops import kernels

        return kernels
    from memlayers.ops import chunked

    return chunked


def _triton_obstacle(device: torch.device, dtype: torch.dtype, key_dim: int) -> str | None:
    if not _TRITON_INSTALLED:
        return "the triton package, which is not installed"
    if dtype not in TRITON_DTYPES:
        return f"float16, bfloat16 or float32 inputs, but got {dtype}"
    if key_dim > TRITON_MAX_KEY_DIM:
        return f"keys of at most {TRITON_MAX_KEY_DIM} channels, but got D = {key_dim}"
    if device.type == "cuda":
        return None if generation_of(device) >= 8 else "an NVIDIA GPU of sm_80 or later"
    if device.type != "cpu" or os.environ.get("TRITON_INTERPRET") != "1":
        return f"CUDA tensors (or CPU tensors and TRITON_INTERPRET=1), but they are on {device}"
    return None


def generation_of(gpu: torch.device) -> int:
    """An NVIDIA GPU's major compute capability, or 0. Asking torch takes as long as a launch."""
    remember = not torch.compiler.is_compiling() and gpu.index is not None
    if remember and gpu in _generations:
        return _generations[gpu]
    generation = 0 if torch.version.hip else torch.cuda.get_device_properties(gpu).major
    if remember:
        _generations[gpu] = generation
    return generation
