"""Reads a text with a model, and records what each memory layer does with each token."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from memlayers.evaluation.perplexity import cut_windows, token_losses
from memlayers.layers import MemoryLayer
from memlayers.layers.state import LayerOutput
from memlayers.model import MemoryForCausalLM


class LayerTrace(NamedTuple):
    number: int
    mixer: str
    num_memories: int  # the routed ones
    memories: Tensor | None  # [tokens, top_k], the first choice first; None without a router
    # A Bayesian layer's gain, surprise and variance, each [tokens]: means over the heads, the noise
    # groups and the memories that the token visits.
    diagnostics: dict[str, Tensor]


class Trace(NamedTuple):
    ids: Tensor  # [tokens]; a document's last token is only predicted, so it is not among them
    loss: Tensor  # [tokens], of predicting each; NaN for a document's first
    resets: list[int]  # the tokens that meet an empty memory
    layers: list[LayerTrace]


def trace_model(model: PreTrainedModel, documents: Sequence[Tensor], context: int = 2048) -> Trace:
    """Reads each document in windows of `context` tokens, as perplexity does."""
    blocks = model.model.layers if isinstance(model, MemoryForCausalLM) else []
    layers = {n: b.mixer for n, b in enumerate(blocks) if isinstance(b.mixer, MemoryLayer)}
    if not layers:
        raise ValueError("this model has no memory layer to inspect")
    windows = cut_windows(documents, context)
    with _recording(layers) as records:
        losses = torch.cat([token_losses(model, [window]) for window in windows])

    traces = []
    for number, layer in layers.items():
        parts = {name: torch.cat(pieces) for name, pieces in records[number].items()}
        memories, mixer = parts.pop("memories", None), model.config.mixers[number]
        traces.append(LayerTrace(number, mixer, layer.config.num_memories, memories, parts))
    by_document = losses.split([len(document) - 1 for document in documents])
    sizes = torch.tensor([0, *(len(window) - 1 for window in windows[:-1])])
    return Trace(
        ids=torch.cat([window[:-1] for window in windows]),
        loss=torch.cat([F.pad(part, (1, 0), value=math.nan)[:-1] for part in by_document]),
        resets=sizes.cumsum(0).tolist(),
        layers=traces,
    )


@contextmanager
def _recording(layers: dict[int, MemoryLayer]) -> Iterator[dict[int, dict[str, list[Tensor]]]]:
    """What each layer reports in every call, for a batch of one row."""
    records: dict[int, dict[str, list[Tensor]]] = {number: defaultdict(list) for number in layers}

    def ask(layer: MemoryLayer, args: Any, options: dict[str, Any]) -> Any:
        return args, options | {"diagnostics": layer.config.rule == "bayesian"}

    def keep(record: dict[str, list[Tensor]], layer: Any, args: Any, output: LayerOutput) -> None:
        if output.memories is not None:
            record["memories"].append(output.memories[0].cpu())
        for name in ("gain", "surprise", "variance") if output.diagnostics else ():
            values = getattr(output.diagnostics, name)[0]
            record[name].append(values.float().flatten(1).mean(1).cpu())

    with ExitStack() as hooks:
        for number, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(ask, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(partial(keep, records[number])))
        yield records
