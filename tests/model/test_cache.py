import copy

import pytest
import torch
from safetensors.torch import save_file

from layers.builders import assert_close
from memlayers import MemoryCache
from memlayers.model import PRESETS
from memlayers.model import cache as cache_module
from model.tiny import build_hybrid, build_model, tokens

GREEDY = {"max_new_tokens": 4, "pad_token_id": 0}
SEARCHES = {
    "greedy": GREEDY,
    "beams": GREEDY | {"num_beams": 3, "num_return_sequences": 2},
    "samples": GREEDY | {"do_sample": True, "num_return_sequences": 2},
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model(device):
    return build_hybrid(device)


def same(got, expected):
    assert_close(got, expected, torch.float32, bayesian=True)


def generate(model, ids, **options):
    torch.manual_seed(0)
    return model.generate(ids, attention_mask=(ids != 0).long(), **options)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_continued_cache_gives_the_logits_of_the_float64_reference(preset, device):
    model, ids, cache = build_model(preset, device), tokens(2, 12, device), MemoryCache()
    logits = [model(piece, past_key_values=cache).logits for piece in ids.split([2, 1, 2, 7], 1)]
    exact = build_model(preset, backend="reference").double()
    expected = exact(ids.cpu()).logits
    assert_close(torch.cat(logits, 1).cpu(), expected, torch.float32, bayesian="bayesian" in preset)
    assert cache.get_seq_length() == 12


@pytest.mark.parametrize("search", SEARCHES)
def test_generating_is_the_same_with_no_cache_a_new_one_or_a_given_one(model, search, device):
    ids, options = tokens(2, 7, device), SEARCHES[search]
    ids[0, :3] = 0
    expected = generate(model, ids, use_cache=False, **options)
    assert torch.equal(generate(model, ids, **options), expected)
    cache = model(ids[:, :5], attention_mask=ids[:, :5] != 0).past_key_values
    assert torch.equal(generate(model, ids, past_key_values=cache, **options), expected)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_searches_beams_from_a_saved_cache_as_without_one(preset, device, tmp_path):
    model, ids = build_model(preset, device), tokens(2, 7, device)
    model(ids[:, :5]).past_key_values.save(tmp_path / "cache")
    options = SEARCHES["beams"] | {"return_dict_in_generate": True, "output_scores": True}
    got = generate(
        model, ids, past_key_values=MemoryCache.load(tmp_path / "cache", device), **options
    )
    expected = generate(model, ids, use_cache=False, **options)
    assert torch.equal(got.sequences, expected.sequences)
    same(got.sequences_scores, expected.sequences_scores)


def test_left_padding_and_prefill_in_pieces_change_no_text(model, device):
    ids = tokens(2, 7, device)
    ids[0, :4] = 0
    together = generate(model, ids, **GREEDY)
    assert torch.equal(together[:1, 4:], generate(model, ids[:1, 4:], **GREEDY))
    assert torch.equal(together, generate(model, ids, prefill_chunk_size=3, **GREEDY))


def test_a_document_is_read_once_and_asked_many_questions(model, device, tmp_path):
    document, questions = tokens(1, 9, device), tokens(3, 4, device, seed=1)
    expected = model(torch.cat([document.expand(3, -1), questions], 1)).logits[:, 9:]
    cache = model(document).past_key_values
    cache.save(tmp_path / "document.safetensors")
    loaded = MemoryCache.load(tmp_path / "document.safetensors", device)
    for index, held in enumerate([cache.copy(), copy.deepcopy(cache), loaded]):
        same(model(questions[index, None], past_key_values=held).logits[0], expected[index])
        assert held.get_seq_length() == 13
    same(model(questions, cache=cache.select([0, 0, 0])).logits, expected)
    assert cache.get_seq_length() == 9


def test_reordering_moves_whole_sequences(model, device):
    ids, order = tokens(3, 8, device), torch.tensor([2, 0, 2, 1], device=device)
    cache = model(ids[:, :6]).past_key_values
    cache.reorder_cache(order)
    same(model(ids[order, 6:], past_key_values=cache).logits, model(ids).logits[order, 6:])


def test_the_state_of_memory_layers_does_not_grow():
    model = build_model("mom_bayesian")
    assert len({model(tokens(1, n)).past_key_values.nbytes for n in (1, 40)}) == 1


def test_rolling_back_is_refused(model, device):
    ids = tokens(1, 5, device)
    with pytest.raises(ValueError, match="cannot be cropped"):
        model(ids).past_key_values.crop(-1)
    with pytest.raises(ValueError, match=r"stateful|can be cropped"):
        generate(model, ids, prompt_lookup_num_tokens=2, **GREEDY)


def test_misuse_is_refused_and_leaves_the_cache_as_it_was(model, device):
    ids = tokens(2, 6, device)
    cache = model(ids[:, :5]).past_key_values
    with pytest.raises(ValueError, match="has seen 5 tokens"):
        generate(model, ids[:, :5], past_key_values=cache, **GREEDY)
    with pytest.raises(ValueError, match="cannot be continued with prefill_chunk_size"):
        generate(model, ids, past_key_values=cache, prefill_chunk_size=2, **GREEDY)
    with pytest.raises(ValueError, match="must cover the 5 cached and 6 new tokens"):
        model(ids, attention_mask=ids != 0, past_key_values=cache)
    with pytest.raises(ValueError, match="another number of sequences"):
        model(ids[:1], past_key_values=cache)
    with pytest.raises(ValueError, match="has 3 layers and this model 2"):
        build_model("mom", device)(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="must be a MemoryState"):
        build_model("mom_bayesian", device, num_hidden_layers=3)(ids, past_key_values=cache)
    same(model(ids[:, 5:], past_key_values=cache).logits, model(ids).logits[:, 5:])


def test_files_that_are_not_caches_of_this_format_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "cache"
    with pytest.raises(FileNotFoundError):
        MemoryCache.load(path)
    save_file({"weight": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match="not a memlayers cache"):
        MemoryCache.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "FORMAT_VERSION", 2)
        build_model("mom")(tokens(1, 3)).past_key_values.save(path)
    with pytest.raises(ValueError, match="cache format version 2"):
        MemoryCache.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole memlayers cache"):
        MemoryCache.load(path)
