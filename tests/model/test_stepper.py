"""Steps in place give what the plain forward gives."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from layers.builders import assert_close
from memlayers.model import MemoryCache, Stepper, causal_lm, stepper
from memlayers.model.decoder import MemoryModel
from model.tiny import build_hybrid, build_model, tokens

GREEDY = {"max_new_tokens": 6, "pad_token_id": 0}
MODELS = {
    "gated_deltanet": ("gated_deltanet", {}),
    "mom": ("mom", {"num_memories": 3, "expand_v": 1.5}),
    "mom_bayesian": ("mom_bayesian", {"noise_groups": 2, "carry": 0.5, "shared_memory": False}),
    "learned_carry": ("bayesian", {"learned_carry": True}),
    "mamba2": ("mamba2", {"conv_size": 1}),
    "rotation": ("mom_gla", {"dynamics": "rotation", "conv_size": 0}),
    "transformer": ("transformer", {}),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(("backend", "batch"), [("chunked", 1), ("chunked", 3), ("triton", 2)])
@pytest.mark.parametrize("name", MODELS)
def test_steps_give_the_logits_and_the_state_of_a_forward(name, backend, batch, device):
    if backend == "triton":
        pytest.importorskip("triton")
    preset, options = MODELS[name]
    model = build_model(preset, device, num_hidden_layers=1, backend="chunked", **options)
    ids = tokens(batch, 7, device)
    ids[0, :2] = 0
    expected = model(ids, attention_mask=ids != 0).logits
    cache = model(ids[:, :3], attention_mask=ids[:, :3] != 0).past_key_values
    given, kept = cache.states[0], cache.copy().states[0]

    model.config.backend, step = backend, Stepper(model, cache)
    logits = torch.stack([step(ids[:, index]) for index in (3, 4, 5)], 1)
    model.config.backend = "chunked"
    last = model(ids[:, 6:], attention_mask=ids != 0, cache=cache).logits
    assert_close(torch.cat([logits, last], 1), expected[:, 3:], torch.float32)
    assert torch.equal(given[0], kept[0])


@pytest.mark.gpu
def test_a_later_stepper_captures_its_first_step_even_in_a_new_thread():
    model, ids = build_model("mom", "cuda", num_hidden_layers=1), tokens(3, 7, "cuda")
    cache = model(ids[:, :6]).past_key_values
    first, later = Stepper(model, cache.copy()), Stepper(model, cache.copy())
    expected = first(ids[:, 6])
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(later, ids[:, 6]).result(), expected)
    assert first._graph is None
    assert later._graph is not None


def test_the_cache_may_be_reordered_resized_and_outgrown_between_steps(device, monkeypatch):
    monkeypatch.setattr(stepper, "ROOM", 4)
    model, ids = build_hybrid(device), tokens(3, 14, device)
    expected, cache = model(ids).logits, model(ids[:, :2]).past_key_values
    step, rows = Stepper(model, cache), torch.arange(3, device=device)
    orders = {4: [2, 0, 0], 11: [1, 0]}
    for index in range(2, 14):
        if index in orders:
            cache.reorder_cache(torch.tensor(orders[index]))
            rows = rows[orders[index]]
        assert_close(step(ids[rows, index]), expected[rows, index], torch.float32, bayesian=True)
    with pytest.raises(ValueError, match="a token for each of its 2 sequences"):
        step(ids[:, 0])


def test_generate_reads_in_pieces_and_steps_unless_a_hook_would_be_missed(device, monkeypatch):
    monkeypatch.setattr(causal_lm, "PREFILL_TOKENS", 8)
    monkeypatch.setattr(causal_lm, "SHORTEST_PIECE", 1)
    model, ids, lengths = build_hybrid(device), tokens(2, 9, device), []
    ids[0, :5] = 0
    expected = model.generate(ids, attention_mask=ids != 0, use_cache=False, **GREEDY)

    def recording(self, input_ids, *args, **kwargs):
        lengths.append(input_ids.shape[1])
        return forward(self, input_ids, *args, **kwargs)

    forward = type(model.model).forward
    monkeypatch.setattr(type(model.model), "forward", recording)
    assert torch.equal(model.generate(ids, attention_mask=ids != 0, **GREEDY), expected)
    assert lengths == [4, 4, 1]
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert torch.equal(model.generate(ids, attention_mask=ids != 0, **GREEDY), expected)
    assert lengths[3:] == [4, 4, 1] + [1] * 5


@pytest.mark.parametrize(("last_is_real", "forwards"), [(True, 0), (False, 1)])
def test_one_more_real_token_is_a_step(last_is_real, forwards, device, monkeypatch):
    model, ids = build_hybrid().to(device).eval(), tokens(2, 9).to(device)
    mask = torch.ones_like(ids)
    mask[0, -1] = last_is_real
    options = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False}
    want = model.generate(ids, **options)
    cache = MemoryCache()
    with torch.no_grad():
        model(ids[:, :-1], cache=cache)
    calls, forward = [], MemoryModel.forward
    monkeypatch.setattr(
        MemoryModel, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs)
    )
    assert model.generate(ids, past_key_values=cache, **options).tolist() == want.tolist()
    assert len(calls) == forwards
