"""Sequence layers with a fixed-size memory, and language models built from them.

Each name loads when first used, so that the command starts without torch, and the ops and layers
work without transformers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memlayers import ops
    from memlayers.layers import LayerConfig, MemoryLayer
    from memlayers.model import MemoryCache, MemoryConfig, MemoryForCausalLM, MemoryModel

__all__ = [
    "LayerConfig",
    "MemoryCache",
    "MemoryConfig",
    "MemoryForCausalLM",
    "MemoryLayer",
    "MemoryModel",
    "ops",
]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("memlayers.ops")
    if name in ("LayerConfig", "MemoryLayer"):
        return getattr(import_module("memlayers.layers"), name)
    if name in __all__:
        return getattr(import_module("memlayers.model"), name)
    raise AttributeError(f"module 'memlayers' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
