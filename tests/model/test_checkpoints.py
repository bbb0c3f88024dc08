import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from layers.builders import assert_close
from memlayers import MemoryCache, MemoryConfig, MemoryForCausalLM, layers
from memlayers.model import PRESETS
from model.tiny import build_hybrid, build_model, tiny_config, tokens


@pytest.mark.parametrize("preset", PRESETS)
def test_a_saved_model_loads_through_the_auto_class(preset, tmp_path):
    model, ids = build_model(preset), tokens(1, 5)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(loaded(ids).logits, model(ids).logits, torch.float32)


def test_the_saved_config_has_a_version_all_options_and_no_back_end(tmp_path, monkeypatch):
    tiny_config("bayesian", backend="reference", prior_var=3.0).save_pretrained(tmp_path)
    monkeypatch.setitem(layers.PRESETS, "bayesian", {"rule": "bayesian", "dynamics": "rotation"})
    loaded = MemoryConfig.from_pretrained(tmp_path)
    layer = loaded.layer_config("bayesian")
    assert (layer.dynamics, layer.prior_var, loaded.backend) == ("scalar", 3.0, "auto")
    assert MemoryConfig.from_pretrained(tmp_path, backend="chunked").backend == "chunked"

    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["format_version"] == 1
    (tmp_path / "config.json").write_text(json.dumps(saved | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        MemoryConfig.from_pretrained(tmp_path)


def test_the_back_end_follows_the_config():
    model = build_model("mom")
    model.config.backend = "fastest"
    with pytest.raises(ValueError, match="fastest"):
        model(tokens(1, 2))


@pytest.mark.parametrize("dynamics", ["scalar", "diagonal", "rotation"])
def test_a_model_built_on_the_meta_device_initialises_every_parameter(dynamics):
    with torch.device("meta"):
        model = MemoryForCausalLM(tiny_config("mom_hybrid", rule="bayesian", dynamics=dynamics))
    model.to_empty(device="cpu")
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    model.init_weights()
    assert all(weight.isfinite().all() and weight.any() for weight in model.parameters())


def test_a_missing_weight_is_initialised_and_its_neighbours_are_kept(tmp_path):
    build_model("bayesian").save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.0.mixer.dynamics.dt_bias"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    loaded = MemoryForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(loaded[name], weight) for name, weight in weights.items())
    step = torch.nn.functional.softplus(loaded["model.layers.0.mixer.dynamics.dt_bias"])
    assert ((step > 0.99e-3) & (step < 0.101)).all()


def test_a_model_loaded_in_bfloat16_generates_from_a_float32_memory(tmp_path, device):
    MemoryForCausalLM(build_hybrid().config).save_pretrained(tmp_path)
    model = MemoryForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    assert all(weight.isfinite().all() for weight in model.parameters())
    out = model.generate(
        tokens(2, 5, device), max_new_tokens=3, return_dict_in_generate=True, output_logits=True
    )
    state = out.past_key_values.states[0]
    assert torch.stack(out.logits).isfinite().all()
    assert state.mean.dtype == state.cov.dtype == torch.float32


@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_vocabulary_keeps_the_old_logits_and_the_tie(tied, tmp_path):
    model, ids = build_model("bayesian", tie_word_embeddings=tied), tokens(1, 5)
    before = model(ids).logits
    model.resize_token_embeddings(60, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = MemoryForCausalLM.from_pretrained(tmp_path)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == tied
    torch.testing.assert_close(loaded(ids).logits[..., :50], before)
    assert loaded(ids + 10).logits.isfinite().all()


def test_a_saved_cache_tells_its_model_from_others_of_the_same_shape(tmp_path):
    model, path = build_model("bayesian"), tmp_path / "cache"
    model(tokens(1, 5)).past_key_values.save(path, model)
    assert MemoryCache.load(path).seen_tokens == 5
    assert MemoryCache.load(path, model=model.bfloat16()).seen_tokens == 5
    model.model.layers[1].mixer.out_proj.weight.data *= 1.05
    for other in (model, build_model("mom")):
        with pytest.raises(ValueError, match="comes from another model"):
            MemoryCache.load(path, model=other)


@pytest.mark.parametrize(("preset", "millions"), [("gated_deltanet", 400), ("mom", 602)])
def test_380m_has_the_published_models_parameter_count(preset, millions):
    with torch.device("meta"):
        model = MemoryForCausalLM(MemoryConfig.from_preset(preset, "380m"))
    assert model.num_parameters() / 1e6 == pytest.approx(millions, rel=3e-3)


def test_the_hybrid_has_attention_at_any_depth():
    assert (
        MemoryConfig.from_preset("mom_hybrid", "380m").mixers == (["mom"] * 7 + ["attention"]) * 3
    )
    assert MemoryConfig.from_preset("mom_hybrid", "tiny").mixers == ["mom", "attention"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"preset": "baysian"}, "Unknown preset 'baysian'. Did you mean 'bayesian'"),
        ({"size": "380M"}, "Unknown size '380M'. Did you mean '380m'"),
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be a whole number"),
        ({"mixers": ["mom", "attn"]}, "Unknown mixer 'attn'"),
        ({"mixers": "mom"}, "mixers must list"),
        ({"mixer_options": {"kda": {}}}, "Unknown mixer in mixer_options 'kda'"),
        ({"shared_memory": "no"}, "shared_memory must be true or false"),
        ({"top_k": 9}, "top_k must be at most num_memories"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MemoryConfig.from_preset(**{"preset": "mom"} | arguments)
