"""The study's sizes and its text."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from memlayers.tasks.needles import Needles
from memlayers.training.tokens import Corpus

ECHO_PERIODS = (8, 64)

open_corpus = cache(Corpus.open)


@dataclass(frozen=True)
class Study:
    train: Path
    valid: Path
    long_text: str
    out: Path
    size: str = "small"  # with the MLP below and tied embeddings, 15M parameters
    mlp: int = 896
    layers: tuple[int, ...] = (1, 3)
    context: int = 2048
    short: int = 256  # tokens of the short documents, which teach recall sooner
    batch_size: int = 8  # the teacher's is twice this
    teacher_steps: int = 1800
    check_every: int = 100
    steps: int = 400
    lengths: tuple[int, ...] = (2048, 4096, 8192, 16384)
    samples: int = 100
    tokens: int = 1 << 19

    def text(self, rows: int, seed: int, needle_share: float, echo_share: float = 0) -> np.ndarray:
        """The ids of so many rows: needle text, echoes, and for the rest the training text.

        An echo is a document that repeats a few random tokens, so only copying predicts it.
        """
        corpus, rng = open_corpus(self.train), np.random.default_rng(seed)
        parts, shorts = [], self.context // self.short
        for _ in range(round(echo_share * rows) * shorts):
            period = rng.integers(len(corpus.tokenizer), size=rng.integers(*ECHO_PERIODS))
            parts += [np.resize(period, self.short - 1), np.array([corpus.tokenizer.eos_token_id])]
        half = round(needle_share * (1 - echo_share) * rows / 2)
        needles = needles_in(self.train)
        parts.append(needles.training_rows(half * shorts, self.short, 2 * seed).ravel())
        parts.append(needles.training_rows(half, self.context, 2 * seed + 1).ravel())
        plain = rows - sum(map(len, parts)) // self.context
        starts = rng.integers(len(corpus.ids) - self.context, size=plain)
        parts += [corpus.ids[start : start + self.context] for start in starts]
        return np.concatenate(parts, dtype=np.int32, casting="unsafe")


QUICK: dict[str, Any] = {"size": "tiny", "mlp": 64, "layers": (1,), "context": 512, "batch_size": 1}
QUICK |= {"teacher_steps": 30, "check_every": 10, "steps": 8}
QUICK |= {"lengths": (512, 1024), "samples": 2, "tokens": 4096}


@cache
def needles_in(folder: Path) -> Needles:
    corpus = open_corpus(folder)
    return Needles(corpus.tokenizer, corpus.ids)
