"""A trace's figures by layer: the means, the routing shares and each memory's favourite tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from memlayers.inspection.trace import Trace
from memlayers.tasks.encoding import token_texts

FAVOURITES = 12


def summarise(trace: Trace, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
    ids, which = trace.ids.unique(return_inverse=True)
    texts, layers = token_texts(tokenizer, ids.tolist()), []
    for layer in trace.layers:
        record: dict[str, Any] = {"layer": layer.number, "mixer": layer.mixer}
        record |= {name: float(values.mean()) for name, values in layer.diagnostics.items()}
        if layer.memories is not None:
            visits = [(layer.memories == memory).any(1) for memory in range(layer.num_memories)]
            record["shares"] = [int(visit.sum()) / layer.memories.numel() for visit in visits]
            record["favourites"] = [_favourites(visit, which, texts) for visit in visits]
        layers.append(record)
    return {"tokens": len(trace.ids), "layers": layers}


def _favourites(visits: Tensor, which: Tensor, texts: list[str]) -> list[dict[str, Any]]:
    """The tokens whose visits exceed the memory's usual rate by the most standard deviations.

    The rate alone would put first whatever occurs once.
    """
    counts = which.bincount()
    visited = which[visits].bincount(minlength=len(counts))
    excess = (visited - counts * visits.double().mean()) / counts.sqrt()
    best = torch.argsort(excess, descending=True, stable=True)[:FAVOURITES].tolist()
    return [
        {"token": texts[n], "visits": int(visited[n]), "count": int(counts[n])}
        for n in best
        if excess[n] > 0
    ]
