"""Puts the gated delta rule of transformers' Qwen3-Next and Qwen3.5 on our ops."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

from torch import Tensor

from memlayers.dropin.fla import Result, chunk_gated_delta_rule

_MODELS = ("qwen3_next", "qwen3_5", "qwen3_5_moe")
_FUNCTIONS = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
# The models also pass on whatever they were called with, such as `use_cache`.
_ARGUMENTS = (
    "g",
    "beta",
    "initial_state",
    "output_final_state",
    "use_qk_l2norm_in_kernel",
    "cu_seqlens",
)


def patch_qwen(backend: str = "auto") -> ExitStack:
    """Takes effect at once, for loaded models too. Close the result, or use `with`, to undo it."""

    def rule(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Result:
        arguments = {name: given[name] for name in _ARGUMENTS if name in given}
        return chunk_gated_delta_rule(query, key, value, **arguments, backend=backend)

    with ExitStack() as undo:
        for model in _MODELS:
            module = import_module(f"transformers.models.{model}.modeling_{model}")
            for name in _FUNCTIONS:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, rule)
        return undo.pop_all()
