"""What earlier releases stored still opens, and means the same. See make_fixtures.py."""

import hashlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from layers.builders import assert_close
from memlayers import MemoryCache
from memlayers.evaluation.loading import load_model
from memlayers.retrofit import load_teacher
from memlayers.training.tokens import Corpus, read_ids


@pytest.fixture(params=["v1", "v1-options"])
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.mark.parametrize(
    ("load", "from_cache"), [(lambda folder: load_model(folder)[0], True), (load_teacher, False)]
)
def test_a_stored_model_and_cache_give_the_stored_logits(stored, load, from_cache):
    model, expected = load(stored / "model").cpu(), load_file(stored / "expected.safetensors")
    cache = MemoryCache()
    if from_cache:
        cache = MemoryCache.load(stored / "cache.safetensors", model=model)
    with torch.no_grad():
        logits = model(expected["ids"][:, cache.seen_tokens :], cache=cache).logits
    assert_close(logits[:, -expected["logits"].shape[1] :], expected["logits"], torch.float32)


def test_stored_tokens_are_those_that_their_text_gives_today(stored):
    corpus = Corpus.open(stored / "tokens")
    assert corpus.documents == 2 and corpus.sha256 == hashlib.sha256(corpus.ids).hexdigest()
    assert corpus.ids.tolist() == read_ids([str(stored / "text.txt")], corpus.tokenizer).tolist()
