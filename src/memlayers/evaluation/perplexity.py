"""Perplexity at a given context length. Every length scores the same tokens, so they compare."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from memlayers.model import MemoryCache, MemoryForCausalLM
from memlayers.resources import explaining_lack_of_memory
from memlayers.tasks import IGNORED

# The most that one call takes, so that a long context's logits are never all held.
STEP_TOKENS = 1 << 15
STEP_LOGITS = 1 << 27


def split_documents(ids: np.ndarray, end_id: int) -> list[Tensor]:
    """The documents of a stream such as `Corpus.ids`, each with its end-of-text token."""
    parts = np.split(ids.astype(np.int32), np.flatnonzero(ids == end_id) + 1)
    return [torch.from_numpy(part) for part in parts if len(part)]


def cut_windows(documents: Iterable[Tensor], context: int) -> list[Tensor]:
    """Windows overlap by one token, so only each document's first token goes unscored."""
    windows = [
        document[start : start + context + 1]
        for document in documents
        for start in range(0, len(document) - 1, context)
    ]
    if not windows:
        raise ValueError("the text has no token to predict")
    return windows


@contextmanager
def scoring(model: PreTrainedModel, length: int) -> Iterator[None]:
    """No dropout and no gradients, for inputs of `length` tokens. The model's mode is put back."""
    positions = getattr(model.config, "n_positions", length)  # learned ones, which simply end
    if length > positions:
        raise ValueError(f"this model reads at most {positions:,} tokens, not {length:,}")
    was_training = model.training
    try:
        with torch.no_grad(), explaining_lack_of_memory("try a smaller batch or context"):
            model.eval()
            yield
    finally:
        model.train(was_training)


def token_losses(model: PreTrainedModel, windows: Sequence[Tensor], batch_size: int = 16) -> Tensor:
    """The loss of all but each window's first token, end to end. Any causal model will do."""
    step = min(STEP_TOKENS, STEP_LOGITS // int(model.config.get_text_config().vocab_size))
    longest = max(map(len, windows)) - 1
    # Not every model's cache can take many tokens at once, so only ours read a window in pieces.
    in_pieces = isinstance(model, MemoryForCausalLM)
    if not in_pieces:
        batch_size = max(1, min(batch_size, step // longest))
    order = sorted(range(len(windows)), key=lambda index: -len(windows[index]))  # to pad less
    losses: dict[int, Tensor] = {}
    with scoring(model, longest):
        for first in range(0, len(windows), batch_size):
            chosen = order[first : first + batch_size]
            rows = pad_sequence([windows[index] for index in chosen], True, IGNORED)
            rows = rows.to(model.device).long()
            inputs, targets = rows[:, :-1].clamp(min=0), rows[:, 1:]  # padding follows all targets
            columns = max(1, step // len(rows))
            logits: Iterable[Tensor]
            if in_pieces and inputs.shape[1] > columns:
                cache = MemoryCache()
                logits = (model(ids, cache=cache).logits for ids in inputs.split(columns, 1))
            else:
                logits = model(inputs, use_cache=False).logits.split(columns, 1)
            pieces = [
                F.cross_entropy(piece.flatten(0, 1).float(), wanted.flatten(), reduction="none")
                for piece, wanted in zip(logits, targets.split(columns, 1), strict=True)
            ]
            by_row = torch.cat([piece.view(len(rows), -1) for piece in pieces], 1)
            for index, row in zip(chosen, by_row.cpu(), strict=True):
                losses[index] = row[: len(windows[index]) - 1]
    return torch.cat([losses[index] for index in range(len(windows))])


def perplexity_of(losses: Tensor) -> float | None:
    return float(losses.mean(dtype=torch.float64).exp()) if len(losses) else None


def perplexity(
    model: PreTrainedModel, documents: Iterable[Tensor], context: int, batch_size: int = 16
) -> dict[str, Any]:
    """Cuts each document into windows, each read from an empty memory."""
    windows = cut_windows(documents, context)
    return perplexity_figures(windows, token_losses(model, windows, batch_size), context)


def perplexity_figures(windows: Sequence[Tensor], losses: Tensor, context: int) -> dict[str, Any]:
    """From the windows' `token_losses`."""
    counts = [len(window) - 1 for window in windows]
    tokens = sum(counts)
    return {
        "context": context,
        "perplexity": perplexity_of(losses),
        "tokens": tokens,
        "mean_history": sum(count * (count + 1) for count in counts) / (2 * tokens),
    }
