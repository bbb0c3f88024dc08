"""Reads checkpoints in our format, FLA's or Llama's as our model, and writes FLA's format."""

import json
import logging
import shutil
from collections.abc import Callable, Collection
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from memlayers.files import read_json, writing_folder
from memlayers.model import fla_format, llama_format
from memlayers.model.causal_lm import MemoryForCausalLM
from memlayers.model.checkpoint_files import SAFE, TOKENIZER_FILES, fetch, read_tensors
from memlayers.model.config import MemoryConfig

logger = logging.getLogger(__name__)

OURS = MemoryConfig.model_type
# What reads the config.json of each model_type.
_READERS: dict[str, Callable[[dict[str, Any]], MemoryConfig]] = {
    OURS: MemoryConfig.from_dict,
    **dict.fromkeys(fla_format.MODEL_TYPES, fla_format.read_config),
    **dict.fromkeys(llama_format.MODEL_TYPES, llama_format.read_config),
}


def convert(source: str | Path, out: Path) -> dict[str, Any]:
    """Writes the folder `out`, whole or not at all, in the format that `source` does not have."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out}: is already there; choose a new folder")
    folder, stored, config = _open(source, [*fla_format.MODEL_TYPES, OURS])
    if to_fla := stored["model_type"] == OURS:
        fla_format.write_config(config)  # refuse before loading
    model = _load(folder, stored, config)
    copied = [name for name in TOKENIZER_FILES if (folder / name).is_file()]
    with writing_folder(out, "config.json") as staged:
        if to_fla:
            save_for_fla(model, staged)
        else:
            model.save_pretrained(staged)
        for name in copied:
            shutil.copyfile(folder / name, staged / name)
    if not copied:
        logger.warning("%s has no tokenizer; copy one into %s to use it on text", source, out)
    return {
        "from": stored["model_type"],
        "to": "gated_deltanet" if to_fla else OURS,
        "parameters": model.num_parameters(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "out": str(out),
    }


def load_from_fla(source: str | Path) -> MemoryForCausalLM:
    """A model from FLA's or linear-moe-hub's checkpoint, in a folder or under a Hub name."""
    return _load(*_open(source, fla_format.MODEL_TYPES))


def load_any(source: str | Path) -> tuple[MemoryForCausalLM, Path]:
    """A model in our format, FLA's or Llama's, as one of ours; and the folder that holds it."""
    folder, stored, config = _open(source, _READERS)
    return _load(folder, stored, config), folder


def save_for_fla(model: MemoryForCausalLM, folder: Path) -> None:
    """Writes a Gated DeltaNet model as FLA's `GatedDeltaNetForCausalLM` would."""
    config = fla_format.write_config(model.config)
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    tensors = {name: view.to("cpu", copy=True) for name, view in fla_format.tensor_views(model)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / SAFE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _open(source: str | Path, kinds: Collection[str]) -> tuple[Path, dict[str, Any], MemoryConfig]:
    folder = fetch(source, partial(_read_config, kinds=kinds))
    return folder, *_read_config(folder, kinds)


def _read_config(folder: Path, kinds: Collection[str]) -> tuple[dict[str, Any], MemoryConfig]:
    """What config.json holds, and the model that it describes."""
    stored = read_json(folder / "config.json")
    try:
        kind = stored.get("model_type")
        if not isinstance(kind, str) or kind not in kinds:
            raise ValueError(f"model_type is {kind!r}, but must be one of {', '.join(kinds)}")
        return stored, _READERS[kind](stored)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / 'config.json'}: {error}") from None


def _load(folder: Path, stored: dict[str, Any], config: MemoryConfig) -> MemoryForCausalLM:
    """Unlike `from_pretrained`, this never makes up a tensor that is missing."""
    tensors = read_tensors(folder)
    model = _empty_model(config, tensors)
    if stored["model_type"] in fla_format.MODEL_TYPES:
        tensors = _tie(fla_format.modernise(tensors, config), config, "model.embeddings.weight")
        one_projection = bool(stored.get("single_kv_proj") or stored.get("single_expert"))
        views = fla_format.tensor_views(model, one_projection)
    elif stored["model_type"] in llama_format.MODEL_TYPES:
        tensors = _tie(llama_format.ungroup(tensors, config), config, "model.embed_tokens.weight")
        views = llama_format.tensor_views(model)
    else:
        views = [(name, weight.detach()) for name, weight in model.named_parameters()]
    _fill(views, tensors, folder)
    if (path := folder / "generation_config.json").is_file():  # with what ends a chat's turn
        ends = read_json(path).get("eos_token_id")
        model.generation_config.eos_token_id = config.eos_token_id if ends is None else ends
    return model.eval()


def _empty_model(config: MemoryConfig, tensors: dict[str, Tensor]) -> MemoryForCausalLM:
    """Zeros, in the widest of the checkpoint's types, so that nothing is rounded."""
    dtype = reduce(torch.promote_types, {x.dtype for x in tensors.values()})
    with torch.device("meta"):
        model: Any = MemoryForCausalLM(config)
    model.to(dtype).to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.detach().zero_()  # fused projections have padding that no checkpoint fills
    return model


def _fill(views: list[tuple[str, Tensor]], tensors: dict[str, Tensor], folder: Path) -> None:
    wanted = dict(views)
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "of the wrong shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(view.shape)}"
            for name, view in wanted.items()
            if name in tensors and tensors[name].shape != view.shape
        ],
    }
    found = [f"{len(n)} {fault} ({'; '.join(n[:3])})" for fault, n in faults.items() if n]
    if found:
        raise ValueError(f"{folder}: the tensors do not fit config.json: {', '.join(found)}")
    for name, view in views:
        view.copy_(tensors[name])


def _tie(tensors: dict[str, Tensor], config: MemoryConfig, embeddings: str) -> dict[str, Tensor]:
    if config.tie_word_embeddings and "lm_head.weight" in tensors:  # either name may be stored
        head = tensors.pop("lm_head.weight")
        if not torch.equal(head, tensors.setdefault(embeddings, head)):
            raise ValueError("tie_word_embeddings is true, but lm_head and the embeddings differ")
    return tensors
