"""Opens a model for scoring."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerFast

from memlayers.layers.config import check_choice
from memlayers.model import MemoryConfig, MemoryForCausalLM
from memlayers.training.tokenizer import load_tokenizer


def load_model(folder: Path, dtype: str) -> tuple[MemoryForCausalLM, PreTrainedTokenizerFast]:
    """On the best device. A score from weights that were made up would look real, so refuse."""
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder}: holds no finished model (config.json is missing)")
    kind = MemoryConfig.get_config_dict(folder)[0].get("model_type")
    if kind != MemoryConfig.model_type:
        raise ValueError(f"{folder}: holds a {kind!r} model; `memlayers convert` reads FLA's")
    tokenizer = load_tokenizer(folder)
    model: Any
    loading: dict[str, Any]
    try:
        model, loading = MemoryForCausalLM.from_pretrained(  # type: ignore[misc]
            folder, dtype=getattr(torch, dtype), output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"{folder}: the weights are damaged or cut off ({error})") from None
    if loading["missing_keys"]:
        raise ValueError(f"{folder}: the weights lack {min(loading['missing_keys'])}")
    model.config.use_cache = False  # scoring needs no final state, and `generate` asks for its own
    # Without it, an answer that has ended would run on for as long as the rest of its batch.
    if model.generation_config.eos_token_id is None:
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return model.to(device), tokenizer
