"""Perplexity on associative-recall hits: tokens that only the context can have taught.

A *hit* completes a pair of tokens that stood earlier in the same window, at most 1,024 tokens
back, and that the training corpus rarely has.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from memlayers.evaluation.perplexity import cut_windows, perplexity_of, token_losses

DISTANCES = ((1, 64), (65, 256), (257, 1024))  # back to the pair's latest occurrence
PAPER_COUNT, PAPER_TOKENS = 16, 130_000_000  # what is rare in the Bayesian Layer paper's corpus
COUNTING_TOKENS = 1 << 22  # of the training corpus at a time


def rare_count(training_tokens: int) -> int:
    """The most times that a rare pair occurs in a corpus of this size: the paper's frequency."""
    return math.ceil(PAPER_COUNT * training_tokens / PAPER_TOKENS)


def hit_distances(windows: Sequence[Tensor], training_ids: np.ndarray, max_count: int) -> Tensor:
    """For each token that `token_losses` scores: how far back its pair is, or 0 if it is no hit."""
    distances, repeated = [], []
    for window in windows:
        pairs = _pairs(window.cpu().numpy())
        order = pairs.argsort(kind="stable")  # so a pair follows its latest earlier occurrence
        back = np.zeros(len(pairs), np.int32)
        back[order[1:]] = np.diff(order) * (np.diff(pairs[order]) == 0)
        back[back > DISTANCES[-1][1]] = 0
        distances.append(back)
        repeated.append(pairs[back > 0])
    candidates, which = np.unique(np.concatenate(repeated), return_inverse=True)
    distance = np.concatenate(distances)
    distance[distance > 0] *= (_count(candidates, training_ids) <= max_count)[which]
    return torch.from_numpy(distance)


def hit_perplexity(
    model: PreTrainedModel,
    documents: Iterable[Tensor],
    training_ids: np.ndarray,
    context: int = 1024,
    batch_size: int = 16,
    max_count: int | None = None,
) -> dict[str, Any]:
    """`perplexity` and `tokens` for "all", "hits", "others", and hits by distance, as "1-64".

    `training_ids` is the training corpus, or a stand-in, such as `Corpus.ids`. A group with no
    tokens has a perplexity of None.
    """
    windows = cut_windows(documents, context)
    losses = token_losses(model, windows, batch_size)
    return hit_figures(windows, losses, context, training_ids, max_count)


def hit_figures(
    windows: Sequence[Tensor],
    losses: Tensor,
    context: int,
    training_ids: np.ndarray,
    max_count: int | None = None,
) -> dict[str, Any]:
    """The same, from the windows' `token_losses`."""
    max_count = rare_count(len(training_ids)) if max_count is None else max_count
    distance = hit_distances(windows, training_ids, max_count)
    groups = {"all": losses, "hits": losses[distance > 0], "others": losses[distance == 0]}
    for near, far in DISTANCES:
        groups[f"{near}-{far}"] = losses[(distance >= near) & (distance <= far)]
    return {
        "context": context,
        "max_count": max_count,
        "perplexity": {name: perplexity_of(group) for name, group in groups.items()},
        "tokens": {name: len(group) for name, group in groups.items()},
    }


def _pairs(ids: np.ndarray) -> np.ndarray:
    """One number for each two neighbouring tokens."""
    return ids[:-1].astype(np.int64) << 32 | ids[1:].astype(np.int64)


def _count(pairs: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """How often each pair occurs in `ids`. Memory does not grow with the corpus."""
    counts = np.zeros(len(pairs), np.int64)
    for start in range(0, len(ids), COUNTING_TOKENS):
        seen = np.sort(_pairs(ids[start : start + COUNTING_TOKENS + 1]))
        counts += seen.searchsorted(pairs, "right") - seen.searchsorted(pairs, "left")
    return counts
