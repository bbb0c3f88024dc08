"""Sequence mixers as plain torch modules: the memory layer, and attention for baselines."""

from memlayers.layers.attention import Attention
from memlayers.layers.config import PRESETS, LayerConfig
from memlayers.layers.memory import MemoryLayer
from memlayers.layers.sequences import Sequences
from memlayers.layers.state import AttentionState, LayerOutput, MemoryState

__all__ = [
    "PRESETS",
    "Attention",
    "AttentionState",
    "LayerConfig",
    "LayerOutput",
    "MemoryLayer",
    "MemoryState",
    "Sequences",
]
