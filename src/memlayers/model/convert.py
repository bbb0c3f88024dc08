"""Converts checkpoints from FLA's format to ours, and back. It runs no code that they hold."""

import json
import logging
import pickle
import shutil
from collections.abc import Callable, Mapping
from functools import reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from memlayers.model import fla_format, llama_format
from memlayers.model.causal_lm import MemoryForCausalLM
from memlayers.model.config import MemoryConfig
from memlayers.names import HUB_PREFIX

logger = logging.getLogger(__name__)

_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"
_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
]
# What reads the config.json of each model_type.
_Formats = Mapping[str, Callable[[dict[str, Any]], MemoryConfig]]
_FLA: _Formats = dict.fromkeys(fla_format.MODEL_TYPES, fla_format.read_config)
_FORMATS: _Formats = {
    MemoryConfig.model_type: MemoryConfig.from_dict,
    **_FLA,
    **dict.fromkeys(llama_format.MODEL_TYPES, llama_format.read_config),
}


def convert(source: str | Path, out: Path) -> dict[str, Any]:
    """Writes the folder `out`, whole or not at all, in the format that `source` does not have."""
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise FileExistsError(f"{out}: is already there; choose a new folder")
    folder = _fetch(source)
    stored = _read_json(folder / "config.json")
    to_fla = stored.get("model_type") == MemoryConfig.model_type
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as temporary:
        staged = Path(temporary, "model")
        staged.mkdir()
        if to_fla:
            fla_format.write_config(MemoryConfig.from_dict(stored))  # refuse before loading
            model = _load_ours(folder, stored)
            save_for_fla(model, staged)
        else:
            model = load_from_fla(folder)
            model.save_pretrained(staged)
        copied = [name for name in _TOKENIZER_FILES if (folder / name).is_file()]
        for name in copied:
            shutil.copyfile(folder / name, staged / name)
        if out.exists():
            out.rmdir()
        staged.rename(out)
    if not copied:
        logger.warning("%s has no tokenizer; copy one into %s to use it on text", source, out)
    return {
        "from": stored["model_type"],
        "to": "gated_deltanet" if to_fla else MemoryConfig.model_type,
        "parameters": model.num_parameters(),
        "dtype": str(model.dtype).removeprefix("torch."),
        "out": str(out),
    }


def load_from_fla(source: str | Path) -> MemoryForCausalLM:
    """A model from FLA's or linear-moe-hub's checkpoint, in a folder or under a Hub name."""
    folder = _fetch(source)
    stored = _read_json(folder / "config.json")
    config = _read_config(stored, source)
    tensors = _modernise(_read_tensors(folder), config)
    model = _empty_model(config, tensors)
    one_projection = bool(stored.get("single_kv_proj") or stored.get("single_expert"))
    _fill(fla_format.tensor_views(model, one_projection), tensors, folder)
    return model.eval()


def load_any(source: str | Path) -> tuple[MemoryForCausalLM, Path]:
    """A model in our format, FLA's or Llama's, as one of ours; and the folder that holds it."""
    folder = _fetch(source, _FORMATS)
    stored = _read_json(folder / "config.json")
    config = _read_config(stored, source, _FORMATS)
    if stored["model_type"] in fla_format.MODEL_TYPES:
        return load_from_fla(folder), folder
    if stored["model_type"] == MemoryConfig.model_type:
        return _load_ours(folder, stored).eval(), folder
    tensors = _tie(_read_tensors(folder), config, "model.embed_tokens.weight")
    tensors = llama_format.ungroup(tensors, config)
    model = _empty_model(config, tensors)
    _fill(llama_format.tensor_views(model), tensors, folder)
    return model.eval(), folder


def save_for_fla(model: MemoryForCausalLM, folder: Path) -> None:
    """Writes a Gated DeltaNet model as FLA's `GatedDeltaNetForCausalLM` would."""
    config = fla_format.write_config(model.config)
    config["dtype"] = str(model.dtype).removeprefix("torch.")
    tensors = {name: view.to("cpu", copy=True) for name, view in fla_format.tensor_views(model)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / _SAFE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _load_ours(folder: Path, stored: dict[str, Any]) -> MemoryForCausalLM:
    """Unlike `from_pretrained`, this never makes up a tensor that is missing."""
    tensors = _read_tensors(folder)
    model = _empty_model(MemoryConfig.from_dict(stored), tensors)
    _fill([(name, x.detach()) for name, x in model.named_parameters()], tensors, folder)
    return model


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


def _modernise(tensors: dict[str, Tensor], config: MemoryConfig) -> dict[str, Tensor]:
    """Older files have an unused `D`, and hold the MLP's gate and up projections as one."""
    for layer in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
        tensors.pop(f"{layer}.attn.D", None)
        gate, up = f"{layer}.mlp.gate_proj.weight", f"{layer}.mlp.up_proj.weight"
        fused = (2 * config.intermediate_size, config.hidden_size)
        if up not in tensors and gate in tensors and tensors[gate].shape == fused:
            tensors[gate], tensors[up] = tensors[gate].chunk(2)
    return _tie(tensors, config, "model.embeddings.weight")


def _tie(tensors: dict[str, Tensor], config: MemoryConfig, embeddings: str) -> dict[str, Tensor]:
    if config.tie_word_embeddings and "lm_head.weight" in tensors:  # either name may be stored
        head = tensors.pop("lm_head.weight")
        if not torch.equal(head, tensors.setdefault(embeddings, head)):
            raise ValueError("tie_word_embeddings is true, but lm_head and the embeddings differ")
    return tensors


def _fetch(source: str | Path, formats: _Formats = _FLA) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists():
        raise ValueError(f"{source}: give the folder that holds config.json, not one of its files")
    source = str(source).removeprefix(HUB_PREFIX)
    try:
        folder = Path(snapshot_download(source, allow_patterns=["config.json"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise FileNotFoundError(f"{source}: no such folder, nor a Hub model ({cause})") from None
    stored = _read_json(folder / "config.json")
    if stored.get("model_type") != MemoryConfig.model_type:
        _read_config(stored, source, formats)  # refuse before the long download
    wanted = ["config.json", "generation_config.json", "model*.safetensors*", *_TOKENIZER_FILES]
    folder = Path(snapshot_download(source, allow_patterns=wanted))
    if not any(folder.glob("model*.safetensors")):
        snapshot_download(source, allow_patterns=["pytorch_model*.bin*"])
    return folder


def _read_config(
    stored: dict[str, Any], source: str | Path, formats: _Formats = _FLA
) -> MemoryConfig:
    try:
        kind = stored.get("model_type")
        if not isinstance(kind, str) or kind not in formats:
            raise ValueError(f"model_type is {kind!r}, but must be one of {', '.join(formats)}")
        return formats[kind](stored)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source}, config.json: {error}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: not JSON ({error})") from None
    if not isinstance(record, dict):
        raise ValueError(f"{path}: not a JSON object")
    return record


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    for name in (_SAFE, _PICKLED):
        if (folder / name).is_file():
            return _read_shard(folder / name)
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(_read_json(index).get("weight_map", {}).values()))
            if shards:
                parts = (_read_shard(folder / Path(shard).name) for shard in shards)
                return {name: x for part in parts for name, x in part.items()}
    raise FileNotFoundError(f"{folder}: holds neither {_SAFE} nor {_PICKLED}")


def _read_shard(path: Path) -> dict[str, Tensor]:
    try:
        is_safe = path.suffix == ".safetensors"
        tensors = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path}: damaged, or holds objects other than tensors") from None
    except (SafetensorError, RuntimeError, EOFError) as error:
        raise ValueError(f"{path}: damaged or cut off ({error})") from None
    values = list(tensors.values()) if isinstance(tensors, dict) else []
    if not values or not all(isinstance(x, Tensor) and x.is_floating_point() for x in values):
        raise ValueError(f"{path}: must hold floating-point tensors by name, and nothing else")
    return tensors
