"""Opens a model for scoring."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from memlayers.files import check_for_transformers, check_model_folder
from memlayers.model import MemoryForCausalLM
from memlayers.model.fla_format import MODEL_TYPES as FLA_TYPES
from memlayers.names import HUB_PREFIX, check_choice
from memlayers.training.tokenizer import load_tokenizer


def load_model(
    source: Path | str, dtype: str = "float32"
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """Any causal transformers model, from a folder or hub:OWNER/NAME, on the best device.

    A score from weights that were made up would look real, so missing ones are refused. The
    `dtype` "auto" is the checkpoint's own.
    """
    check_choice("dtype", dtype, ("float32", "bfloat16", "float16", "auto"))
    check_model_folder(source)
    folder = str(source).removeprefix(HUB_PREFIX)
    check_for_transformers(Path(folder))
    stored = PreTrainedConfig.get_config_dict(folder)[0]
    if (kind := stored.get("model_type")) in FLA_TYPES:
        raise ValueError(f"{folder}: holds a {kind!r} model; `memlayers convert` reads FLA's")
    if any(name.endswith("ForMaskedLM") for name in stored.get("architectures") or []):
        raise ValueError(f"{folder}: holds a masked model, which would see what it has to predict")
    model: Any
    loading: dict[str, Any]
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(  # type: ignore[misc]
            folder,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
        )
    except SafetensorError as error:
        raise ValueError(f"{folder}: the weights are damaged or cut off ({error})") from None
    if loading["missing_keys"]:
        raise ValueError(f"{folder}: the weights lack {min(loading['missing_keys'])}")
    if loading["mismatched_keys"]:
        name = min(loading["mismatched_keys"])[0]
        raise ValueError(f"{folder}: the shape of {name} does not fit config.json")
    if (unused := loading["unexpected_keys"]) and isinstance(model, MemoryForCausalLM):
        raise ValueError(f"{folder}: config.json has no place for {min(unused)}")
    tokenizer = load_tokenizer(folder)
    if len(tokenizer) > model.config.get_text_config().vocab_size:
        raise ValueError(f"{folder}: the tokenizer has more tokens than the model; is it its own?")
    model.config.use_cache = False  # scoring needs no final state, and `generate` asks for its own
    # Without it, an answer that has ended would run on for as long as the rest of its batch.
    if model.generation_config.eos_token_id is None:
        model.generation_config.eos_token_id = tokenizer.eos_token_id
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    return model.to(device), tokenizer
