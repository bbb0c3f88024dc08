import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from memlayers import MemoryForCausalLM
from memlayers.cli import app
from memlayers.training.tokenizer import load_tokenizer
from training.samples import write_text

TINY = ["--size", "tiny", "--context", "16", "--set", "model.num_hidden_layers=1"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on one sentence, which it learns by heart."""
    folder = tmp_path_factory.mktemp("[red] trained")
    text = write_text(folder / "a.txt", ["one two three \x1b four five six"] * 60)
    result = invoke("train", text, *TINY, "--steps", 60, "--out", folder / "run", "--json")
    return folder / "run", result


def test_train_reports_figures_on_stdout_and_progress_on_stderr(trained):
    run, result = trained
    figures = json.loads(result.stdout)
    assert figures["valid_perplexity"] < 3
    assert figures["tokens"] == 60 * 8 * 16
    assert figures["tokens_per_second"] > 0
    assert f"{figures['backend']} back end" in result.stderr
    assert "step 60/60" in result.stderr
    assert str(run) in result.stderr


def test_generate_continues_the_prompt_and_sends_no_control_character(trained):
    result = invoke("generate", trained[0], "one two", "--temperature", 0)
    assert result.stdout == "one two three \ufffd four five six\n"


def test_a_seed_repeats_a_sample(trained):
    command = ("generate", trained[0], "one", "--temperature", 5, "--max-tokens", 8, "--seed")
    first, again, other = (invoke(*command, seed).stdout for seed in (1, 1, 2))
    assert first == again != other


def test_generate_names_weights_that_were_cut_off(trained, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    os.truncate(run / "model.safetensors", 500)
    result = invoke("generate", run, "one")
    assert result.exit_code == 1
    assert "damaged or cut off" in result.stderr


def test_a_run_is_a_standard_model(trained):
    model, tokenizer = MemoryForCausalLM.from_pretrained(trained[0]), load_tokenizer(trained[0])
    with torch.no_grad():
        logits = model(**tokenizer("one two", return_tensors="pt")).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " three"


def test_a_dry_run_counts_the_steps_of_an_epoch_and_writes_nothing(tmp_path):
    text = write_text(tmp_path / "a.txt")
    counts = json.loads(invoke("tokenize", text, "--out", tmp_path / "t", "--json").stdout)
    options = ["--valid", text, "--batch-size", 1, "--epochs", 2, "--out", tmp_path / "run"]
    plan = json.loads(
        invoke("train", tmp_path / "t", *TINY, *options, "--dry-run", "--json").stdout
    )
    assert counts["documents"] == 40
    assert (plan["steps"], plan["vocab_size"]) == (counts["tokens"] // 16 * 2, counts["vocab_size"])
    assert not (tmp_path / "run").exists()
    assert "active parameters" in invoke("train", "--preset", "mom", "--dry-run").stdout


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing.txt --out run", "missing.txt: no such file"),
        ("train a.txt --valid missing.txt --out run", "missing.txt: no such file"),
        ("train empty.txt --out run", "empty.txt: holds no text"),
        ("train a.txt --out run", "fewer than one context of 2,048"),
        ("train a.txt --out run --preset baysian", "'bayesian'"),
        ("train a.txt --out run --set train.step=3", "Did you mean 'train.steps'"),
        ("train a.txt --out run --tokenizer .", "tokenizer.json is missing"),
        ("train . --out run", "choose an --out outside it"),
        ("tokenize . --out tokens", "choose an --out outside it"),
        ("train a.txt --out a.txt", "is a file"),
        ("train a.txt", "--out"),
        ("train --out run", "no training text"),
        ("generate . hello", "holds no finished model"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "a.txt")
    (tmp_path / "empty.txt").touch()
    result = invoke(*command.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.partition("error: ")[2]


@pytest.mark.parametrize(
    "arguments",
    [
        "train --help",
        *(f"{name} missing --out out" for name in ("train", "tokenize", "retrofit model")),
        *(f"{name} missing a.txt" for name in ("eval", "inspect", "generate")),
    ],
)
def test_help_and_a_mistyped_path_load_no_heavy_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "memlayers", *arguments.split()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "Usage" in result.stdout or "error: missing: " in result.stderr
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "transformers", "triton", "numpy", "matplotlib"}
