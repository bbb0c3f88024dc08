"""Each experiment's models and plan, and a rehearsal of each."""

import json
import shutil

import pytest
import torch

from memlayers import MemoryConfig, ops
from memlayers.experiments import language, mom, recall_model, tuning
from memlayers.experiments.addressed_mixer import AddressedMemory, addressed_runs
from memlayers.experiments.runs import (
    MAIN_PRESETS,
    Request,
    Result,
    sizes_of,
    with_active_parameters_of,
    with_state_of,
)
from memlayers.experiments.sweep import Sweep, load
from memlayers.experiments.texts import Span, Texts
from memlayers.experiments.workers import Workers
from memlayers.layers import LayerConfig
from memlayers.model.config import PRESETS
from memlayers.tasks.addressed import flooded_targets
from training.samples import write_text

WIKI = Texts(
    {"train": Span(None, 0, 23_000_000)}, dict.fromkeys(["train", "valid", "long"]), 8192, 0
)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    documents = [" ".join(str(n * k % 97) for n in range(300)) for k in range(1, 9)]
    text = [str(write_text(folder / "a.txt", documents))]
    return Texts.prepare(
        text, [], [str(write_text(folder / "b.txt", documents[:1]))], "quick", folder
    )


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("learned-collision", "mamba2"),
        ("random-keys", "mom_bayesian"),
        ("mqar", "transformer"),
        ("capacity", "mom_bayesian"),
        ("language", "mom_hybrid"),
        ("mom", "mom"),
        ("tuning", "transformer"),
    ],
)
def test_a_rehearsal_fills_its_tables(name, preset, texts, tmp_path):
    request = Request(presets=[preset], seeds=1, max_steps=2, texts=texts)
    record = Sweep(name, request, tmp_path).run(Workers(1))
    assert (record["failures"], record["runs_left"]) == ({}, 0)
    assert len(record["tables"]) >= (1 if name == "capacity" else 2)
    assert all(row[0].startswith(preset) for table in record["tables"] for row in table["rows"])


@pytest.mark.parametrize("preset", PRESETS)
def test_any_preset_takes_addresses_and_trains_what_it_uses(preset):
    (run,) = addressed_runs(Request(presets=[preset]))
    model = recall_model.RecallModel(MemoryConfig.from_preset(**run["model"]), run["fixed"])
    batch = flooded_targets(2, 1, (0.6, 0.8), torch.device("cpu"))
    recall_model.recall_loss(model, batch).objective.backward()
    idle = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]
    assert all(name.endswith("write_bias") for name in idle)  # r² is fixed


def test_an_addressed_memory_sees_only_its_own_tokens(monkeypatch):
    torch.manual_seed(0)
    config = LayerConfig.from_preset("mom_bayesian", hidden_size=8, num_heads=1, head_dim=16)
    layer, x, keys = AddressedMemory(config, {}), torch.randn(1, 20, 8), torch.randn(1, 20, 16)
    bayesian, calls = ops.bayesian, []
    monkeypatch.setattr(ops, "bayesian", lambda *a, **k: calls.append((a, k)) or bayesian(*a, **k))
    layer(x, keys, keys)
    ((arguments, options),), seen = calls, layer._route(x, keys)[1][..., 0]
    assert seen.sum(0).tolist() == [3] * 20
    reads = bayesian(*arguments, **options)[0]
    for memory, own in enumerate(seen):

        def cut(value, memory=memory, own=own):
            return value[memory, own][None] if isinstance(value, torch.Tensor) else value

        alone = bayesian(*map(cut, arguments), **{name: cut(v) for name, v in options.items()})[0]
        torch.testing.assert_close(cut(reads), alone)


def test_the_filter_learns_to_outlast_a_flood_that_its_reset_does_not():
    experiment, train = load("learned-collision"), {"steps": 12, "batch_size": 8, "seed": 0}
    runs = addressed_runs(Request(), train=train, test_rows=2)[:2]
    filtered, reset = (experiment.measure(run, Request())["accuracy"][256] for run in runs)
    assert (filtered, reset) == (1, 0)


@pytest.mark.parametrize("preset", MAIN_PRESETS)
def test_states_are_matched_with_every_covariance_and_memory(preset):
    model = with_state_of({"preset": "bayesian", "size": "small"}, preset)
    assert sizes_of(model)["state_size"] == pytest.approx(4 * 4 * 2 * 128**2, rel=0.07)


def test_active_parameters_are_matched():
    single = {"preset": "gated_deltanet", "size": "mini", "vocab_size": 256}
    sizes = [
        sizes_of(m)["active_parameters"] for m in (single, with_active_parameters_of(single, "mom"))
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.005)


@pytest.mark.parametrize("experiment", [language, mom])
def test_the_papers_scale_builds_and_keeps_within_four_passes(experiment):
    (runs,) = experiment.plan(Request("paper", texts=WIKI))
    for run in runs:
        MemoryConfig.from_preset(**run["model"])
        assert run["train"]["steps"] * run["train"]["batch_size"] * run["context"] <= 4 * 23e6


def test_tuning_treats_both_alike_and_gives_the_slower_fewer_steps():
    def answer(run):
        is_best = run["train"]["learning_rate"] == 6e-3 and run["change"] in (None, "rotation")
        loss = 4 - is_best - 0.5 * is_best * bool(run["change"])
        step_ms = 20 if run["model"]["preset"] == "bayesian" else 15
        return Result(run, {"final_valid_loss": loss, "step_ms": step_ms})

    plan = tuning.plan(Request("paper", texts=WIKI))
    stages = [next(plan)]
    while len(stages) < 4:
        stages.append(plan.send(list(map(answer, stages[-1]))))
    presets = [run["model"]["preset"] for run in stages[0] + stages[1]]
    assert presets.count("bayesian") == presets.count("gated_deltanet") == 20
    assert all(run["alone"] for run in stages[2])
    assert {run["label"]: run["train"]["steps"] for run in stages[3]} == {
        "bayesian, rate 0.003, rotation": 5612,
        "gated_deltanet, rate 0.003, rotation": 5612,
        "bayesian, rate 0.003, rotation, equal time": 4209,
    }


def test_starting_values_reach_the_model(texts):
    request = Request(presets=["bayesian"], max_steps=1, texts=texts)
    ((run,),) = language.plan(request)
    losses = [
        language.measure(run | {"starts": starts}, request)["final_train_loss"]
        for starts in ({}, {"write_bias": -3.8}, {"write_bias": 3.0})
    ]
    assert losses[0] == losses[1] != losses[2]


def test_runs_name_their_text_by_content(texts, tmp_path):
    shutil.copytree(texts.spans["train"].folder, tmp_path / "moved")
    moved = Texts.prepare([str(tmp_path / "moved")], [], [], "quick", tmp_path)
    plans = [json.dumps(list(language.plan(Request(texts=each)))) for each in (texts, moved)]
    assert plans[0] == plans[1]
    with pytest.raises(ValueError, match="one step at the paper scale takes 16,384"):
        next(language.plan(Request("paper", texts=moved)))


@pytest.mark.gpu
@pytest.mark.parametrize("run", addressed_runs(Request()), ids=lambda run: ascii(run["label"]))
def test_the_kernels_give_an_addressed_model_the_cpus_gradients(run):
    torch.manual_seed(0)
    model = recall_model.RecallModel(MemoryConfig.from_preset(**run["model"]), run["fixed"])
    batch, gradients = flooded_targets(64, 8, (0.6, 0.8), torch.device("cpu")), []
    for device in ("cpu", "cuda"):
        model.to(device).zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = recall_model.recall_loss(model, {k: x.to(device) for k, x in batch.items()})
        loss.objective.backward()
        found = [p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]
        gradients.append(torch.cat(found))
    # Wider than an op's tolerance: rounding builds up over layers, and flips near ties in routing.
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
