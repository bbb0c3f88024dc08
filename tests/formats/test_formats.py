"""What earlier releases stored still opens, and means the same. See make_fixtures.py."""

import hashlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from layers.builders import assert_close
from memlayers import MemoryCache
from memlayers.evaluation.loading import load_model
from memlayers.training.tokens import Corpus, read_ids


@pytest.fixture(params=["v1"])
def stored(request):
    return Path(__file__).with_name(request.param)


@pytest.mark.parametrize("from_cache", [False, True])
def test_a_stored_model_and_cache_give_the_stored_logits(stored, from_cache):
    model = load_model(stored / "model")[0].cpu()
    expected = load_file(stored / "expected.safetensors")
    cache = MemoryCache.load(stored / "cache.safetensors") if from_cache else MemoryCache()
    with torch.no_grad():
        logits = model(expected["ids"][:, cache.seen_tokens :], cache=cache).logits
    assert_close(logits[:, -expected["logits"].shape[1] :], expected["logits"], torch.float32)


def test_stored_tokens_are_those_that_their_text_gives_today(stored):
    corpus = Corpus.open(stored / "tokens")
    assert corpus.documents == 2 and corpus.sha256 == hashlib.sha256(corpus.ids).hexdigest()
    assert corpus.ids.tolist() == read_ids([str(stored / "text.txt")], corpus.tokenizer).tolist()
