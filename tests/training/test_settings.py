import pytest

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.training.plan import describe_run, model_config, model_sizes
from memlayers.training.settings import load_settings, parse_overrides, recipe_names


def test_the_command_line_overrides_a_file_saved_on_windows(tmp_path):
    lines = ["[data]", 'train = "é.txt"', "[train]", "steps = 1e3", "seed = 4", "warmup = 0"]
    (tmp_path / "run.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert load_settings(str(tmp_path / "run.toml")).train.steps == 1000
    overrides = parse_overrides(["train.epochs=2", "model.preset = mom", "model.top_k=1"])
    settings = load_settings(str(tmp_path / "run.toml"), overrides)
    assert settings.model == {"preset": "mom", "size": "small", "top_k": 1}
    assert settings.data.train == ["é.txt"]
    assert (settings.train.steps, settings.train.epochs, settings.train.seed) == (None, 2, 4)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[train]\nlearnig_rate = 1", r"Did you mean 'train\.learning_rate'"),
        ("[trian]\nsteps = 1", r"Did you mean 'train\.steps'"),
        ("[train]\ncontext = 8", r"Did you mean 'data\.context'"),
        ("preset = 'mom'", r"Did you mean 'model\.preset'"),
        ("[model]\nnum_memorys = 2", "num_memories"),
        ("[model]\ncarry = 'all'", "carry must be"),
        ("[model]\nmixers = 3", "wrong type"),
        ("[model]\nmixer_options = 3", "mixer_options must hold a table"),
        ("[model]\nbalance_weight = 'low'", "balance_weight must be a number"),
        ("[model]\ntie_word_embeddings = 'no'", "true or false"),
        ("[model]\nnum_hidden_layers = 1_000_000_000", "at most 4096"),
        ("[data]\nvocab_size = 1e12", "at most 16,777,216"),
        ("[train]\nbeta2 = 1", "train.beta2 must be at least 0 and below 1"),
        ("[train]\nseed = 1e30", "train.seed must be"),
        ('[data]\ntrain = "C:\\Users"', "line 2.*single quotes"),
        ("[model]\nvocab_size = 9", r"did you mean data\.vocab_size"),
        ("[train]\nsteps = 1.5", "train.steps must be a whole number"),
        ("[train]\nsteps = true", "train.steps must be a whole number"),
        ("[train]\nsteps = 0", "train.steps must be at least 1"),
        ("[train]\nlearning_rate = nan", "must be a positive number"),
        ("[train]\nwarmup = 100", "between 0 and 1"),
        ("[train]\nprecision = 'fp8'", "one of auto, bfloat16, float32"),
        ("[train]\nsteps = 1\nepochs = 1", "not both"),
        ("", "holds no settings"),
        ("[train]\nsteps = ", r"run\.toml"),
    ],
)
def test_a_mistake_is_named(tmp_path, toml, message):
    (tmp_path / "run.toml").write_text(toml)
    with pytest.raises(ValueError, match=message):
        model_config(load_settings(str(tmp_path / "run.toml")), vocab_size=300)


@pytest.mark.parametrize("recipe", recipe_names())
def test_each_recipe_builds_and_has_its_papers_budget(recipe):
    plan = describe_run(load_settings(recipe))
    budget = {"380m": 15e9, "1.3b": 100e9, "small": 520e6}[plan["size"]]
    assert plan["tokens"] == pytest.approx(budget, rel=1e-3)


def test_a_misspelt_recipe_is_suggested():
    with pytest.raises(ValueError, match="Did you mean 'mom-380m'"):
        load_settings("mom_380M")


def test_sizes_are_those_of_a_real_state():
    model = MemoryForCausalLM(MemoryConfig.from_preset("mom_bayesian", "tiny", vocab_size=16))
    sizes = model_sizes(model)
    states = model(model.dummy_inputs["input_ids"][:1], use_cache=True).past_key_values.states
    assert sizes["state_size"] == sum(state.mean.numel() + state.cov.numel() for state in states)
    assert sizes["active_state_size"] * 5 == sizes["state_size"] * 3
    own = sum(p.numel() for name, p in model.named_parameters() if "memory_proj" in name)
    assert sizes["parameters"] - sizes["active_parameters"] == own * 2 // 5
