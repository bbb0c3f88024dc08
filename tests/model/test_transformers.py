"""Calls that transformers documents, and that the libraries around it make."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from memlayers import MemoryCache, MemoryForCausalLM
from model.tiny import VOCABULARY, build_hybrid, tokens


@pytest.fixture(scope="module")
def model():
    return build_hybrid().requires_grad_(False)


@pytest.mark.parametrize("cached", [0, 4, 8])
def test_generate_continues_embeddings_as_it_does_their_ids(model, cached):
    ids, cache = tokens(2, 9), MemoryCache()
    if cached:
        model(ids[:, :cached], cache=cache)
    embeddings = model.get_input_embeddings()(ids)
    new = model.generate(inputs_embeds=embeddings, cache=cache, max_new_tokens=3)
    assert new.tolist() == model.generate(ids, max_new_tokens=3)[:, 9:].tolist()


def test_generate_stops_at_a_string(model):
    letters = [chr(ord("A") + token) for token in range(VOCABULARY)]
    spelling = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    spelling.decoder = decoders.Fuse()
    tokenizer, ids = PreTrainedTokenizerFast(tokenizer_object=spelling), tokens(1, 4)
    new = model.generate(ids, max_new_tokens=4)[0, 4:].tolist()
    stopped = model.generate(
        ids, max_new_tokens=4, stop_strings=letters[new[1]], tokenizer=tokenizer
    )
    assert stopped[0, 4:].tolist() == new[: new.index(new[1]) + 1]


@pytest.mark.parametrize("positions", [[3], [4, 0]])
def test_logits_to_keep_may_list_positions(model, positions):
    kept = model(tokens(2, 6), logits_to_keep=torch.tensor(positions)).logits
    torch.testing.assert_close(kept, model(tokens(2, 6)).logits[:, positions])


@pytest.mark.parametrize("count", [np.int64(2), torch.tensor(2)])
def test_logits_to_keep_counts_with_any_kind_of_integer(model, count):
    kept = model(tokens(2, 6), logits_to_keep=count).logits
    torch.testing.assert_close(kept, model(tokens(2, 6)).logits[:, -2:])


def test_attention_options_are_taken_or_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = MemoryForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa")
    logits = loaded(tokens(1, 3), output_attentions=None).logits  # as PEFT calls it
    torch.testing.assert_close(logits, model(tokens(1, 3)).logits)
    with pytest.raises(ValueError, match="no attention weights"):
        model.generate(tokens(1, 3), max_new_tokens=2, output_attentions=True)


def test_the_cache_answers_what_any_cache_is_asked(model):
    cache = MemoryCache()
    assert not cache.is_initialized and not cache.has_previous_state()
    model(tokens(1, 3), cache=cache)
    assert cache.is_initialized and cache.has_previous_state() and cache.get_max_length() == -1
