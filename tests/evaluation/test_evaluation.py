import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from layers.builders import randomise
from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.cli import app
from memlayers.evaluation import perplexity as scoring
from memlayers.evaluation import recall
from memlayers.evaluation.loading import load_model
from memlayers.training.documents import Piece
from memlayers.training.tokenizer import learn_tokenizer
from training.samples import WORDS, documents, write_text


def invoke(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = learn_tokenizer((Piece(text, True) for text in documents()), 300)
    tokenizer.save_pretrained(folder)
    config = MemoryConfig.from_preset("mom", "tiny", vocab_size=len(tokenizer), num_hidden_layers=1)
    randomise(MemoryForCausalLM(config)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("batch_size", [1, 5])
def test_perplexity_scores_each_window_from_an_empty_memory(folder, batch_size, monkeypatch):
    monkeypatch.setattr(scoring, "STEP_TOKENS", 15)
    model, _ = load_model(folder, "float32")
    torch.manual_seed(0)
    texts = [torch.randint(200, (length,)) for length in (45, 1, 2, 21)]
    windows = [texts[0][:21], texts[0][20:41], texts[0][40:], *texts[2:]]
    with torch.no_grad():
        losses = [
            F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            for ids in (window.to(model.device) for window in windows)
        ]
    figures = scoring.perplexity(model, texts, 20, batch_size)
    assert figures["tokens"] == 44 + 1 + 20
    assert figures["perplexity"] == pytest.approx(math.exp(torch.cat(losses).mean()), rel=1e-4)


def test_every_context_scores_the_same_tokens(folder, tmp_path):
    text = write_text(tmp_path / "a.txt", documents(6))
    result = invoke(folder, text, "--context", 4, "--context", 64, "--max-tokens", 50, "--json")
    short, long = json.loads(result.stdout)["text"]
    assert 40 < short["tokens"] == long["tokens"] < 50
    assert short["mean_history"] < long["mean_history"]
    assert short["perplexity"] != long["perplexity"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "--task"), (["missing.txt"], "no such file"), ([__file__, "--dtype", "fp16"], "dtype")],
)
def test_bad_input_names_the_cause(folder, arguments, cause):
    result = invoke(folder, *arguments)
    assert result.exit_code == 1 and cause in result.stderr


def test_recall_prompts_and_scores():
    record = {
        "context": "[DOC] Paris is big. It is in",
        "question": "it is in",
        "answers": ["France"],
    }
    assert recall.prompt(record) == "Paris is big. it is in"
    assert [recall.score(record, [text])["contains"] for text in (" FRANCE,", "Spain")] == [1, 0]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """The two suites, on a few made-up records that hold every task's fields."""
    module = pytest.importorskip("memlayers.evaluation.harness", exc_type=ModuleNotFoundError)
    data, rng = tmp_path_factory.mktemp("data"), random.Random(0)

    def words():
        return " ".join(rng.choices(WORDS, k=rng.randint(2, 9)))

    def record():
        texts = ["question", "goal", "sol1", "sol2", "text", "option1", "option2", "context", "ctx"]
        return {name: words() for name in [*texts, "activity_label"]} | {
            "choices": {"text": [words(), words()], "label": ["A", "B"]},
            "endings": [words(), words()],
            "sentence": f"{words()} _ {words()}",
            "answerKey": "A",
            "label": 1,
            "answer": "2",
            "value": "e",
            "answers": ["e", "a"],
        }

    for task in [*module.SUITES["recall"].tasks, *module.SUITES["commonsense"].tasks]:
        lines = "".join(f"{json.dumps(record())}\r\n" for _ in range(3))
        (data / f"{task}.jsonl").write_text(lines, encoding="utf-8-sig")
    pages = write_text(tmp_path_factory.mktemp("text") / "pages.txt", documents(3))
    return module.Harness(["recall", "commonsense"], [str(data), f"wikitext={pages}"])


def test_suites_run_on_local_data_and_batch_size_changes_nothing(folder, harness):
    model, tokenizer = load_model(folder, "float32")
    alone, together = (
        {(s["task"], s["metric"]): s["value"] for s in harness.run(model, tokenizer, [64], size)}
        for size in (1, 16)
    )
    assert alone == pytest.approx(together, rel=1e-3)
    assert len({task for task, _ in alone}) == 6 + 7 + 2
    contains = [value for (_, metric), value in alone.items() if metric == "contains"]
    assert 0 < alone["recall", "mean"] == pytest.approx(sum(contains) / 6)


@pytest.mark.parametrize(
    ("task", "data", "cause"),
    [("comonsense", "piqa", "Did you mean 'commonsense'"), ("piqa", "piqa", "lacks a field")],
)
def test_a_wrong_task_or_file_names_the_cause(
    folder, harness, tmp_path, monkeypatch, task, data, cause
):
    monkeypatch.setattr("memlayers.evaluation.harness.TaskManager", lambda **_: harness.manager)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n')
    result = invoke(folder, "--task", task, "--data", f"{data}={tmp_path / 'a.jsonl'}")
    assert result.exit_code == 1 and cause in result.stderr
