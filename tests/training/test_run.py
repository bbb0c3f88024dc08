import json
import math
import signal

import pytest
import torch
from accelerate import tracking

from memlayers import MemoryForCausalLM
from memlayers.training import run
from memlayers.training.run import train_language_model
from memlayers.training.tokenizer import load_tokenizer
from training.samples import documents, tiny_run, weights, write_text


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "a.txt")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, text):
    out = tmp_path_factory.mktemp("finished")
    train_language_model(tiny_run(text), out)
    return out


def signal_at(at, number):
    return lambda step, *_: step == at and signal.raise_signal(number)


def test_perplexity_is_that_of_the_saved_model_on_each_document_alone(tmp_path, text):
    texts = documents(3, seed=5)
    valid = [str(write_text(tmp_path / "valid.txt", texts))]
    settings = tiny_run(text, data__valid=valid, data__context=256, train__steps=2)
    result = train_language_model(settings, tmp_path / "run")
    model = MemoryForCausalLM.from_pretrained(tmp_path / "run")
    tokenizer = load_tokenizer(tmp_path / "run")
    alone = [torch.tensor([[*ids, tokenizer.eos_token_id]]) for ids in tokenizer(texts).input_ids]
    total = sum(model(ids, labels=ids).lm_loss.item() * (ids.numel() - 1) for ids in alone)
    expected = math.exp(total / sum(ids.numel() - 1 for ids in alone))
    assert result["valid_perplexity"] == pytest.approx(expected, rel=1e-4)


def test_a_token_folder_trains_the_same_model_as_its_text(tmp_path, finished):
    train_language_model(tiny_run(finished / "tokens" / "train"), tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(finished), rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_the_run_resumes_exactly(tmp_path, text, finished, number):
    with pytest.raises(InterruptedError, match="saved after step 2"):
        train_language_model(
            tiny_run(text, train__log_every=5), tmp_path, on_progress=signal_at(1, number)
        )
    with pytest.raises(ValueError, match=r"unfinished run whose train\.seed was 0, not 1"):
        train_language_model(tiny_run(text, train__seed=1), tmp_path)
    steps = []
    train_language_model(tiny_run(text), tmp_path, on_progress=lambda step, *_: steps.append(step))
    assert steps[0] == 3
    torch.testing.assert_close(weights(tmp_path), weights(finished), rtol=0, atol=0)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    tmp_path, text, finished, monkeypatch
):
    def spoil(step, *_):
        if step == 3:
            monkeypatch.setattr(run.Trainer, "learning_rate", lambda *_: math.inf)

    settings = tiny_run(text, train__save_every=3)
    with pytest.raises(FloatingPointError, match=r"nan in steps 5 to 5; .*step-0+3"):
        train_language_model(settings, tmp_path, on_progress=spoil)
    monkeypatch.undo()
    train_language_model(settings, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(finished), rtol=0, atol=0)


def test_nothing_is_overwritten_unasked(tmp_path, text):
    out = tmp_path / "run"
    train_language_model(tiny_run(text, train__steps=1), out)
    with pytest.raises(FileExistsError, match="finished run"):
        train_language_model(tiny_run(text), out)
    with pytest.raises(FileNotFoundError):
        train_language_model(tiny_run(tmp_path / "missing.txt"), out, overwrite=True)
    assert json.loads((out / "result.json").read_text())["steps"] == 1
    assert train_language_model(tiny_run(text, train__steps=2), out, overwrite=True)["steps"] == 2
    with pytest.raises(FileExistsError, match="is not a run"):
        train_language_model(tiny_run(text), tmp_path, overwrite=True)


@pytest.mark.filterwarnings("ignore:.*no supported trackers")
def test_figures_reach_the_tracker_and_the_log(tmp_path, text, monkeypatch):
    logged = []

    class Recorder(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "wandb", False, None

        def __init__(self, _project):
            super().__init__()

        def log(self, values, step):
            logged.append({"step": step, **values})

    settings = tiny_run(text, train__tracker="wandb", train__valid_every=4)
    monkeypatch.setattr(tracking, "get_available_trackers", list)
    with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
        train_language_model(settings, tmp_path)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: [tracking.LoggerType.WANDB])
    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "wandb", Recorder)
    train_language_model(settings, tmp_path)
    assert logged == list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in logged if "valid_loss" in line] == [4, 6]
