"""Small texts and runs that the training and command tests share."""

import random

from safetensors.torch import load_file

from memlayers.training.settings import load_settings

WORDS = ["the", "memory", "keeps", "a", "key", "and", "its", "value", "café", "記憶", "forgets"]


def documents(count=40, seed=0):
    rng = random.Random(seed)

    def line():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))

    return ["\n".join(line() for _ in range(rng.randint(1, 4))) for _ in range(count)]


def write_text(path, texts=None):
    texts = documents() if texts is None else texts
    path.write_text("".join(f"{text}\n<|endoftext|>\n" for text in texts), encoding="utf-8")
    return path


TINY_RUN = {
    "model.preset": "gated_deltanet",
    "model.size": "tiny",
    "model.num_hidden_layers": 1,
    "data.vocab_size": 300,
    "data.context": 16,
    "train.batch_size": 4,
    "train.steps": 6,
    "train.log_every": 1,
    "train.precision": "float32",
}


def tiny_run(text, **overrides):
    """Settings for a run of a moment. An override such as train.seed is spelt train__seed."""
    named = {name.replace("__", "."): value for name, value in overrides.items()}
    return load_settings(overrides=TINY_RUN | {"data.train": [str(text)]} | named)


def weights(folder):
    return load_file(folder / "model.safetensors")
