"""Finds a checkpoint, on the disk or the Hub, and reads its tensors. It runs no code of theirs."""

import pickle
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from memlayers.files import check_model_folder, read_json
from memlayers.names import HUB_PREFIX

SAFE, PICKLED = "model.safetensors", "pytorch_model.bin"
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"),
]


def fetch(source: str | Path, check_config: Callable[[Path], object]) -> Path:
    """The folder of `source`. `check_config` may refuse a Hub model before the long download."""
    if (folder := Path(source).expanduser()).is_dir():
        check_model_folder(folder)
        return folder
    if folder.exists():
        raise ValueError(f"{source}: give the folder that holds config.json, not one of its files")
    source = str(source).removeprefix(HUB_PREFIX)
    try:
        folder = Path(snapshot_download(source, allow_patterns=["config.json"]))
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise FileNotFoundError(f"{source}: no such folder, nor a Hub model ({cause})") from None
    check_config(folder)
    wanted = ["config.json", "generation_config.json", "model*.safetensors*", *TOKENIZER_FILES]
    folder = Path(snapshot_download(source, allow_patterns=wanted))
    if not any(folder.glob("model*.safetensors")):
        snapshot_download(source, allow_patterns=["pytorch_model*.bin*"])
    return folder


def read_tensors(folder: Path) -> dict[str, Tensor]:
    for name in (SAFE, PICKLED):
        if (folder / name).is_file():
            return _read_shard(folder / name)
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            if shards:
                parts = (_read_shard(folder / Path(shard).name) for shard in shards)
                return {name: x for part in parts for name, x in part.items()}
    raise FileNotFoundError(f"{folder}: holds neither {SAFE} nor {PICKLED}")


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
