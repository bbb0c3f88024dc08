import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from memlayers import MemoryForCausalLM
from memlayers.cli import app
from memlayers.evaluation.needles import Outcome
from memlayers.model.convert import save_for_fla
from memlayers.retrofit import load_teacher, retrofit
from memlayers.retrofit.report import Scores, compare
from memlayers.retrofit.settings import load_settings
from memlayers.training.parallel import leave_processes
from memlayers.training.run import train_language_model
from model.tiny import tokens
from retrofit.teachers import llama_teacher, memory_teacher, run, save_tokenizer, set_up
from training.samples import tiny_run, weights, write_text
from training.test_processes import TORCHRUN, launch, metrics


@pytest.fixture
def folder(tmp_path):
    set_up(tmp_path, memory_teacher(tie_word_embeddings=True))
    return tmp_path


def command(folder, *options):
    paths = [folder / "teacher", folder / "a.txt", "--out", folder / "out"]
    sizes = ["--context", 16, "--batch-size", 4, "--steps", 4, "--lengths", 640, "--samples", 1]
    return CliRunner().invoke(app, ["retrofit", *map(str, [*paths, *sizes, *options])])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*")}


def test_the_command_trains_a_student_and_both_controls_and_reports(folder):
    before = files(folder / "teacher")
    result = command(folder, "--layers", "1", "--json")
    assert result.exit_code == 0, result.output
    report, out = json.loads(result.stdout), folder / "out"
    assert files(folder / "teacher") == before
    assert list(report["scores"]) == ["teacher", "matched-control", "next-token-control", "student"]
    assert [run["next_token"] for run in report["runs"].values()] == [0.5, 0.5, 1]
    assert report["runs"]["student"]["start_logit_error"] < 1e-4
    assert len(report["scores"]["student"]["needles"]) == 7
    assert (out / "gains.png").read_bytes().startswith(b"\x89PNG")
    assert "student − matched-control" in (out / "report.md").read_text(encoding="utf-8")

    teacher = weights(folder / "teacher")
    for trained in (out, *(out / "controls").iterdir()):
        changed = {n for n, x in teacher.items() if not torch.equal(weights(trained)[n], x)}
        assert changed == {name for name in teacher if name.startswith("model.layers.1.mixer.")}
    new = load_teacher(out).config.layer_config("bayesian")
    assert (new.carry, new.learned_carry) == (1, True)
    assert CliRunner().invoke(app, ["generate", str(out), "a", "--max-tokens=2"]).exit_code == 0
    assert "finished run" in command(folder).stderr
    again = command(folder, "--overwrite", "--controls", "none", "--no-learned-carry")
    assert "needles, mean" in again.stdout
    assert not load_teacher(out).config.layer_config("bayesian").learned_carry
    assert not (out / "controls").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--layers", "1,3"], "layer 3 is out of range"),
        (["--layers", "1;2"], "--layers takes whole numbers"),
        (["--start", "exakt"], "one of auto, exact, paper"),
        (["--next-token", "2"], "between 0 and 1"),
        (["--batch-size", "1000"], "too little text"),
        (["--context", "100000"], "fewer than one context"),
        (["--lengths", "64"], "needs a context of more than"),
        (["--long-text", "{}/missing.txt"], "no such file"),
        (["--out", "{}/teacher/student"], "apart from the teacher's folder"),
        (["--out", "{}/teacher", "--overwrite"], "is not empty"),
    ],
)
def test_a_mistake_is_refused_before_any_training(folder, options, message):
    before = files(folder / "teacher")
    result = command(folder, *(option.format(folder) for option in options))
    assert result.exit_code == 1
    assert message in result.stderr
    assert not (folder / "out" / "run.json").exists()
    assert files(folder / "teacher") == before


def test_a_finished_training_run_is_not_taken_for_a_student(folder):
    train_language_model(tiny_run(folder / "a.txt", train__steps=1), folder / "out")
    with pytest.raises(FileExistsError, match="holds a finished run"):
        run(folder)


def test_a_swap_that_changes_nothing_is_pointed_out(folder):
    options = "--no-report", "--controls", "none", "--overwrite"
    assert "gated_deltanet already" in command(folder, *options, "--preset=gated_deltanet").stderr
    assert "already" not in command(folder, *options).stderr


@pytest.mark.parametrize("preset", ["bayesian", "mom", "mamba2"])
def test_a_llamas_new_layers_learn_and_the_student_generates(tmp_path, preset):
    set_up(tmp_path, llama_teacher())
    run(tmp_path, layers=[1], preset=preset, steps=16, learning_rate=1e-2, next_token=0.0)
    lines = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert lines[3]["nmse"] < lines[0]["nmse"]
    assert lines[15]["kl"] < lines[4]["kl"]
    student = MemoryForCausalLM.from_pretrained(tmp_path / "out")
    assert student.config.mixers == ["attention", preset, "attention"]
    cached, plain = (
        student.generate(tokens(1, 5), max_new_tokens=4, use_cache=flag) for flag in (True, False)
    )
    assert torch.equal(cached, plain)


def test_the_papers_recipe_on_a_small_model_of_its_layout(tmp_path):
    recipe = load_settings("paper-340m")
    budget = recipe.train.steps * recipe.train.batch_size * recipe.data.context
    assert (budget, budget * recipe.retrofit.phase_a) == pytest.approx((400e6, 100e6), rel=1e-3)
    teacher = memory_teacher(num_hidden_layers=24, num_heads=4, head_dim=8)
    save_for_fla(teacher.bfloat16(), tmp_path / "teacher")
    save_tokenizer(tmp_path / "teacher")
    text, small = write_text(tmp_path / "a.txt"), {"context": 16, "batch_size": 2, "steps": 4}
    report = retrofit(
        tmp_path / "teacher", text, tmp_path / "out", config="paper-340m", report=False, **small
    )
    assert [run["start"] for run in report["runs"].values()] == ["paper", "exact"]
    mixers = load_teacher(tmp_path / "out").config.mixers
    assert [index for index, kind in enumerate(mixers) if kind == "bayesian"] == [5, 11, 17, 23]


def stop_at(*counts):
    """A callback that asks for a stop at these reports, counted over all runs."""
    seen = []

    def on_progress(step, *_):
        seen.append(step)
        if len(seen) in counts:
            signal.raise_signal(signal.SIGTERM)

    return on_progress


def test_a_retrofit_resumes_in_the_student_and_in_a_control(folder):
    options = {"layers": [1], "controls": "matched"}
    options["settings"] = {"retrofit.ramp": 0.7}
    run(folder, "unbroken", **options)
    on_progress = stop_at(1, 9)
    for stopped in (folder / "out", folder / "out/controls/matched-control"):
        with pytest.raises(InterruptedError):
            run(folder, on_progress=on_progress, **options)
        (checkpoint,) = stopped.glob("checkpoints/step-*")
        assert b"embed_tokens" not in (checkpoint / ".metadata").read_bytes()
        with pytest.raises(ValueError, match=r"retrofit\.layers was \[1\], not \[2\]"):
            run(folder, **options | {"layers": [2]})
    run(folder, **options)
    for part in (".", "controls/matched-control"):
        got, wanted = (weights(folder / name / part) for name in ("out", "unbroken"))
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert (weights(folder / "out")["model.layers.1.mixer.rule.carry_logit"] != 0.25).all()


SPREAD = {"layers": [0, 1], "preset": "mom_bayesian", "start": "paper", "next_token": 0.5}


def in_two_processes(folder):
    for parallelism in ("ddp", "fsdp"):
        settings = {"train.parallelism": parallelism, "train.micro_batch_size": 1}
        settings["train.activation_checkpointing"] = True
        options = SPREAD | {"controls": "next-token", "settings": settings}
        with suppress(InterruptedError):
            run(folder, parallelism, on_progress=stop_at(2), **options)
        run(folder, parallelism, **options)
    leave_processes()


@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo")
def test_two_processes_match_one(folder):
    run(folder, "one", controls="next-token", **SPREAD)
    assert launch(in_two_processes, folder, *TORCHRUN) == 0
    for name in ("ddp", "fsdp"):
        for part in (".", "controls/next-token-control"):
            got, wanted = folder / name / part, folder / "one" / part
            expected = [(n, key, pytest.approx(x, rel=1e-3)) for n, key, x in metrics(wanted)]
            assert metrics(got) == expected
            torch.testing.assert_close(weights(got), weights(wanted), rtol=0, atol=1e-4)


def test_a_change_of_perplexity_has_the_interval_of_paired_windows():
    counts, base, gaps = np.full(4, 10), np.array([5.0, 50, 20, 9]), np.array([0.1, 0.3, 0.2, 0.6])
    outcomes = [Outcome("single_1", 8, ["1"], [0.5], [True], "1")]
    scores = {
        name: Scores({("text", 8): (sums, counts)}, outcomes)
        for name, sums in {"a": base + gaps, "b": base}.items()
    }
    (record,) = compare(scores, [("a", "b")])["comparisons"][0]["perplexity"]
    assert record["change"] == pytest.approx(100 * np.expm1(0.03))
    error = (gaps / 10).std(ddof=1) / 2
    assert record["margin"] == pytest.approx(100 * np.exp(0.03) * 1.96 * error, rel=1e-4)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
