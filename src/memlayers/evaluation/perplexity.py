"""Perplexity at a given context length. Every length scores the same tokens, so they compare."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast

from memlayers.model import MemoryCache, MemoryForCausalLM
from memlayers.tasks import IGNORED
from memlayers.training.documents import Piece

STEP_TOKENS = 4096  # in one call, so that a long context's logits are never all held


def tokenize_documents(
    pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerFast, max_tokens: int | None = None
) -> list[Tensor]:
    """Each document's ids, closed by the end-of-text token as in training."""
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    parts: list[Tensor]
    documents, parts, total = [], [], 0
    for piece in pieces:
        ids = tokenizer.encode(
            piece.text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        ids = [tokenizer.bos_token_id] * (adds_bos and not parts) + ids
        ids += [tokenizer.eos_token_id] * piece.ends_document
        parts.append(torch.tensor(ids[: max_tokens and max_tokens - total], dtype=torch.int32))
        total += len(parts[-1])
        if piece.ends_document or total == max_tokens:
            documents.append(torch.cat(parts))
            parts = []
        if total == max_tokens:
            break
    return documents


@torch.no_grad()
def perplexity(
    model: MemoryForCausalLM, documents: list[Tensor], context: int, batch_size: int = 16
) -> dict[str, Any]:
    """Cuts each document into windows, each read from an empty memory.

    Windows overlap by one token, so only each document's first token goes unscored.
    """
    windows = [
        document[start : start + context + 1]
        for document in documents
        for start in range(0, len(document) - 1, context)
    ]
    if not windows:
        raise ValueError("the text has no token to predict")
    windows.sort(key=len, reverse=True)
    loss = torch.zeros((), dtype=torch.float64)
    for first in range(0, len(windows), batch_size):
        rows = pad_sequence(windows[first : first + batch_size], True, IGNORED)
        rows, cache = rows.to(model.device).long(), MemoryCache()
        columns = max(1, STEP_TOKENS // len(rows))
        inputs, targets = rows[:, :-1].clamp(min=0), rows[:, 1:]  # padding follows all targets
        for ids, wanted in zip(inputs.split(columns, 1), targets.split(columns, 1), strict=True):
            logits = model(ids, past_key_values=cache).logits.flatten(0, 1).float()
            loss += F.cross_entropy(logits, wanted.flatten(), reduction="sum").cpu()
    counts = [len(window) - 1 for window in windows]
    tokens = sum(counts)
    return {
        "context": context,
        "perplexity": float((loss / tokens).exp()),
        "tokens": tokens,
        "mean_history": sum(count * (count + 1) for count in counts) / (2 * tokens),
    }
