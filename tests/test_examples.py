import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from memlayers import MemoryForCausalLM
from support.tolerances import assert_close

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(ROOT / "examples" / name))

    return run


def test_own_model(run):
    assert run("own_model.py")["accuracy"] > 0.9


def test_finetune(run):
    results = run("finetune.py")
    assert results["after"] < results["before"] / 2
    assert MemoryForCausalLM.from_pretrained("runs/finetune").config.mixers[0] == "bayesian"


def test_uncertainty(run):
    results = run("uncertainty.py")
    variance = results["variance"]
    assert variance[3] > variance[0] > variance[1] > variance[2]
    assert results["surprise"].argmax() == 4


def test_qwen(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that it runs in float32
    results = run("qwen.py", "16")
    assert results["ours"] == pytest.approx(results["theirs"])


@pytest.mark.gpu
def test_qwen_in_bfloat16(run):
    results = run("qwen.py", "16")
    ours, theirs = ({"loss": torch.tensor(results[name])} for name in ("ours", "theirs"))
    assert_close(ours, theirs, torch.bfloat16)


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None  # as on macOS and Windows
import torch
from memlayers import MemoryConfig, MemoryForCausalLM, dropin
from memlayers.ops.dispatch import resolve_backend

model = MemoryForCausalLM(MemoryConfig.from_preset("mom_bayesian", "tiny", vocab_size=20))
ids = torch.arange(20)[None]
model(ids, labels=ids).loss.backward()
print(model.eval().generate(ids, max_new_tokens=2).shape[1])
print(resolve_backend("auto", "cuda", torch.bfloat16))
"""


def test_training_and_decoding_need_no_triton():
    command = [sys.executable, "-c", WITHOUT_TRITON]
    result = subprocess.run(command, cwd=ROOT / "src", capture_output=True, text=True)
    assert result.stdout.split() == ["22", "chunked"], result.stderr
