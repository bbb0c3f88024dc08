"""The text of the language experiments, tokenised once for all runs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memlayers.training.documents import find_sources, read_documents
from memlayers.training.plan import training_tokens
from memlayers.training.settings import DataSettings
from memlayers.training.tokenizer import learn_tokenizer
from memlayers.training.tokens import Corpus, prepare_corpus, token_folder

# The quick scale reads only the start of each text, and learns a small BPE from fewer pieces yet.
QUICK_TOKENS, QUICK_VALID_TOKENS, QUICK_VOCAB_SIZE, QUICK_PIECES = 160_000, 8192, 512, 30


class Span(NamedTuple):
    """Tokens of a token folder, which each process maps for itself."""

    folder: Path
    start: int
    stop: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def ids(self) -> np.ndarray:
        return Corpus.open(self.folder).ids[self.start : self.stop]


@dataclass(frozen=True)
class Texts:
    spans: dict[str, Span]  # "train", "valid", and "long" documents
    # Runs name their text by these, so that a sweep resumes on a machine with other paths.
    digests: dict[str, str]
    vocab_size: int
    end_id: int

    @classmethod
    def prepare(
        cls,
        train: Sequence[str],
        valid: Sequence[str],
        long: Sequence[str],
        scale: str,
        out: Path,
        text_field: str = "text",
    ) -> "Texts":
        quick, tokenizer = scale == "quick", None
        limit = QUICK_TOKENS if quick else None
        data = DataSettings(valid=list(valid), text_field=text_field, max_tokens=limit)
        find_sources([*valid, *long])  # a mistyped name should not cost a pass over the text
        if quick and not token_folder(train):
            pieces = islice(read_documents(find_sources(train), text_field), QUICK_PIECES)
            tokenizer = learn_tokenizer(pieces, QUICK_VOCAB_SIZE)

        spans = {}
        for name, sources in {"train": train, "valid": valid, "long": long}.items():
            if sources:
                folder = out / f"tokens-{scale}" / name
                corpus = prepare_corpus(sources, folder, data, tokenizer)
                tokenizer, length = corpus.tokenizer, len(corpus.ids[: data.max_tokens])
                spans[name] = Span(token_folder(sources) or folder, 0, length)
        whole = spans["train"]
        spans["train"] = whole._replace(stop=training_tokens(data, whole.stop))
        rest = spans.setdefault("valid", whole._replace(start=spans["train"].stop))
        if quick:
            spans["valid"] = rest._replace(stop=min(rest.stop, rest.start + QUICK_VALID_TOKENS))
        spans.setdefault("long", spans["valid"])
        digests = {
            name: f"{span.tokens} tokens, {hashlib.sha256(span.ids().data).hexdigest()[:16]}"
            for name, span in spans.items()
        }
        return cls(spans, digests, len(corpus.tokenizer), corpus.tokenizer.eos_token_id)
