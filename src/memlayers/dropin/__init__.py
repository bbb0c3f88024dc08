"""Our ops under flash-linear-attention's names, and inside transformers' Qwen models."""

from memlayers.dropin.fla import (
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_kda,
    chunk_simple_gla,
    fused_recurrent_gated_delta_rule,
)
from memlayers.dropin.qwen import patch_qwen

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "patch_qwen",
]
