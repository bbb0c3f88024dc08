"""A model's state as a thing to hold: continue it, copy it, reorder it, save it and load it."""

import json
import os
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from memlayers.files import writing_file
from memlayers.layers.state import AttentionState, MemoryState, State

FORMAT = "memlayers-cache"
FORMAT_VERSION = 1
WEIGHT_SAMPLE = "weight_sample"  # the tensor that tells which model a saved cache is for
_KINDS: dict[str, type[State]] = {"memory": MemoryState, "attention": AttentionState}

# What `generate` and the output classes call the cache: transformers renamed it during version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__annotations__ else "past_key_values"


class MemoryCache(Cache):
    """Each layer's state after the tokens seen so far. A model advances it in place."""

    is_compileable = False
    is_croppable = False

    def __init__(self, states: list[State] | None = None, seen_tokens: int = 0) -> None:
        super().__init__(layers=[])
        self.states = states or []
        self.seen_tokens = seen_tokens  # columns of the batch, padding included

    def __len__(self) -> int:
        return len(self.states)

    def __repr__(self) -> str:
        return (
            f"MemoryCache({len(self)} layers, {self.batch_size} sequences, "
            f"{self.seen_tokens} tokens, {self.nbytes} bytes)"
        )

    @property
    def batch_size(self) -> int:
        return self.states[0].num_sequences if self.states else 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    @property
    def is_initialized(self) -> bool:
        return bool(self.states)

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        return bool(self.states)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen_tokens

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1  # transformers' word for no limit

    def copy(self) -> "MemoryCache":
        """A cache that advances on its own."""
        return self.select(torch.arange(self.batch_size))

    def select(self, index: Tensor | list[int]) -> "MemoryCache":
        """A copy that holds the sequences `index`, in that order. They may repeat."""
        index = torch.as_tensor(index)
        return MemoryCache([state.select(index) for state in self.states], self.seen_tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.states = self.select(beam_idx).states

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    def reset(self) -> None:
        self.states, self.seen_tokens = [], 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            raise ValueError(
                "A MemoryCache cannot be cropped: a memory's writes cannot be undone, which also "
                "rules out assisted decoding. To come back to a point, keep a cache.copy() of it."
            )

    def save(self, path: str | os.PathLike[str], model: nn.Module | None = None) -> None:
        """Write one safetensors file. If that fails, an earlier file at `path` stays whole.

        With the `model` that made the cache, the file can tell it from other models.
        """
        names = {kind: name for name, kind in _KINDS.items()}
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "seen_tokens": str(self.seen_tokens),
            "layers": json.dumps([names[type(state)] for state in self.states]),
        }
        tensors = {name: part.detach().contiguous() for name, part in self._tensors().items()}
        if model is not None:
            tensors[WEIGHT_SAMPLE] = _weight_sample(model)
        with writing_file(Path(path)) as staged:
            save_file(tensors, staged, metadata)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        model: nn.Module | None = None,
    ) -> "MemoryCache":
        """With a `model`, this refuses a file that was saved with another."""
        try:
            with safe_open(path, "pt") as file:
                metadata, names = file.metadata() or {}, file.keys()
                _check_format(path, metadata)
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in names}
        except SafetensorError as error:
            raise ValueError(f"{path} is not a whole memlayers cache: {error}") from error
        if model is not None and WEIGHT_SAMPLE in tensors:
            saved, own = tensors[WEIGHT_SAMPLE].cpu(), _weight_sample(model)
            # The same weights may have been rounded to a 16-bit type.
            if saved.shape != own.shape or not torch.allclose(saved, own, 2**-7, 1e-6):
                raise ValueError(f"{path} comes from another model: the weights differ.")
        states = []
        for layer, name in enumerate(json.loads(metadata["layers"])):
            keys = {field: f"{layer}.{field}" for field in _KINDS[name]._fields}
            states.append(
                _KINDS[name](**{f: tensors[key] for f, key in keys.items() if key in tensors})
            )
        return cls(states, int(metadata["seen_tokens"]))

    def _tensors(self) -> dict[str, Tensor]:
        return {
            f"{layer}.{field}": part
            for layer, state in enumerate(self.states)
            for field, part in state._asdict().items()
            if part is not None
        }


def given_cache(cache: object, past_key_values: object) -> MemoryCache | None:
    """The cache that a model was given, under either name."""
    if cache is not None and past_key_values is not None:
        raise ValueError("cache and past_key_values are two names for one argument: pass one.")
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, MemoryCache):
        raise ValueError(f"The cache must be a MemoryCache, got {type(cache).__name__}.")
    return cache


def _weight_sample(model: nn.Module) -> Tensor:
    starts = [weight.detach().flatten()[:16].float().cpu() for weight in model.parameters()]
    return torch.cat(starts)


def _check_format(path: str | os.PathLike[str], metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"{path} is a safetensors file, but not a memlayers cache.")
    if metadata.get("format_version") != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has cache format version {metadata.get('format_version')}, and this release "
            f"of memlayers reads version {FORMAT_VERSION}. Upgrade memlayers."
        )
