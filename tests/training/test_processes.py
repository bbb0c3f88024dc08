"""Runs in several processes, and one that is killed. They run on the CPU, and talk on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from memlayers import MemoryForCausalLM
from memlayers.layers.routing import Router
from memlayers.training import checkpoints
from memlayers.training.parallel import leave_processes
from memlayers.training.run import train_language_model
from training.samples import tiny_run, weights, write_text

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs gloo and SIGKILL")

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def mixture(folder, **overrides):
    options = {"model__preset": "mom", "model__tie_word_embeddings": True, "train__valid_every": 2}
    return tiny_run(folder / "a.txt", **options, **overrides)


def starve_first_memory():
    route = Router.forward

    def forward(self, *arguments):
        chosen = route(self, *arguments)
        runners_up = chosen.scores[:, 1:].topk(2).indices + 1
        return chosen._replace(memories=torch.cat([runners_up, chosen.memories[:, 2:]], 1))

    Router.forward = forward


def in_two_processes(folder):
    def stop_once(step, *_):  # on the first process alone
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    starve_first_memory()
    for parallelism in ("ddp", "fsdp"):
        settings = mixture(folder, train__parallelism=parallelism, train__micro_batch_size=1)
        with suppress(InterruptedError):
            train_language_model(settings, folder / parallelism, on_progress=stop_once)
        assert (folder / parallelism / "checkpoints" / "step-000000003").is_dir()
        # Resumed as `accelerate launch` asks for it.
        os.environ["ACCELERATE_USE_FSDP"] = str(parallelism == "fsdp")
        os.environ["FSDP_SYNC_MODULE_STATES"] = "true"
        result = train_language_model(mixture(folder), folder / parallelism)
        assert result["parallelism"] == parallelism
    leave_processes()


def killed_while_saving(folder):
    starve_first_memory()
    train_language_model(mixture(folder), folder / "unbroken")
    publish = checkpoints.publish
    checkpoints.publish = lambda path: (
        os.kill(os.getpid(), signal.SIGKILL) if path.name.endswith("4") else publish(path)
    )
    train_language_model(mixture(folder, train__save_every=2), folder / "killed")


def resumed(folder):
    starve_first_memory()
    train_language_model(mixture(folder, train__save_every=2), folder / "killed")


def launch(job, folder, *launcher):
    paths = os.pathsep.join(sys.path)
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [sys.executable, *launcher, job.__code__.co_filename, job.__name__, folder],
        env=os.environ | environment | {"PYTHONPATH": paths},
        timeout=600,
    ).returncode


def metrics(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    compared = ("loss", "grad_norm", "valid_loss")
    return [(line["step"], name, line[name]) for line in lines for name in compared if name in line]


def test_a_killed_run_and_runs_in_two_processes_match_the_unbroken_run(tmp_path):
    write_text(tmp_path / "a.txt")
    assert launch(killed_while_saving, tmp_path) == -signal.SIGKILL
    unbroken = tmp_path / "unbroken"
    assert [path.name for path in tmp_path.glob("killed/checkpoints/step-*")] == ["step-000000002"]
    assert launch(resumed, tmp_path) == 0
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(unbroken), rtol=0, atol=0)

    assert launch(in_two_processes, tmp_path, *TORCHRUN) == 0
    expected = [(step, name, pytest.approx(x, rel=1e-4)) for step, name, x in metrics(unbroken)]
    for parallelism in ("ddp", "fsdp"):
        assert metrics(tmp_path / parallelism) == expected
        model = MemoryForCausalLM.from_pretrained(tmp_path / parallelism)
        assert model.config.architectures == ["MemoryForCausalLM"]
        assert model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(
            weights(tmp_path / parallelism), weights(unbroken), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("method", ["deepspeed", "megatron_lm", "parallelism_config"])
def test_accelerates_other_methods_are_refused(tmp_path, monkeypatch, method):
    monkeypatch.setenv(f"ACCELERATE_USE_{method.upper()}", "true")
    with pytest.raises(ValueError, match=f"use_{method}, which memlayers does not support"):
        train_language_model(tiny_run(write_text(tmp_path / "a.txt")), tmp_path / "run")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
