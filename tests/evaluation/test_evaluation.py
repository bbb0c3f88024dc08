import json
import math
import random
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel
from typer.testing import CliRunner

from layers.builders import randomise
from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.cli import app
from memlayers.evaluation import perplexity as scoring
from memlayers.evaluation import recall
from memlayers.evaluation.loading import load_model
from memlayers.training.documents import Piece
from memlayers.training.settings import DataSettings
from memlayers.training.tokenizer import learn_tokenizer, load_tokenizer
from memlayers.training.tokens import prepare_corpus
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


def test_hits_read_text_and_token_folders_alike(folder, tmp_path):
    text = write_text(tmp_path / "a.txt", documents(6))
    prepare_corpus([str(text)], tmp_path / "t", DataSettings(tokenizer=str(folder)))
    first, second = (
        json.loads(invoke(folder, source, "--hits", source, "--max-count", 4, "--json").stdout)
        for source in (text, tmp_path / "t")
    )
    assert first == second
    (hits,), (whole,) = first["hits"], first["text"]
    assert 0 < hits["tokens"]["hits"] < hits["tokens"]["all"] == whole["tokens"]
    assert hits["perplexity"]["all"] == pytest.approx(whole["perplexity"])
    assert "hits 1-64 back" in invoke(folder, text, "--hits", text).stdout

    prepare_corpus([str(text)], tmp_path / "other", DataSettings(vocab_size=260))
    assert "another tokenizer" in invoke(folder, text, "--hits", tmp_path / "other").stderr


def test_needles_score_a_model_of_another_kind(folder, tmp_path):
    tokenizer, text = load_tokenizer(folder), write_text(tmp_path / "a.txt")
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=300, n_embd=8, n_layer=1, n_head=1)
    for part in (tokenizer, GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "gpt")
    command = [tmp_path / "gpt", "--needles", text, "--needle-task", "single_2", "--limit", 3]
    result = invoke(*command, "--context", 300, "--plot", tmp_path / "new" / "a.PNG", "--json")
    figures = json.loads(result.stdout)
    assert figures["needles"][0]["needles_by_depth"] == [1] * 3 + [0] * 7
    assert [sample["found"] for sample in figures["needle_samples"]] == [[False]] * 3
    assert (tmp_path / "new" / "a.PNG").read_bytes().startswith(b"\x89PNG")
    assert "single_2" in invoke(*command, "--context", 300).stdout
    assert "at most 300 tokens" in invoke(*command).stderr


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "mom"}, "convert"), ({"architectures": ["RobertaForMaskedLM"]}, "masked")],
)
def test_a_model_that_cannot_be_scored_is_refused(tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in invoke(tmp_path, __file__).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--task"),
        (["missing.txt"], "no such file"),
        ([__file__, "--dtype", "fp16"], "dtype"),
        ([__file__, "--max-count", 3], "--hits with the training text"),
        ([__file__, "--plot", "a.png"], "need --needles"),
        (["--needles", __file__, "--plot", "a.txt"], "Unknown image type"),
        (["--needles", __file__, "--needle-task", "single1"], "Did you mean 'single_1'"),
        (["--needles", __file__, "--context", 64], "needs a context of more than"),
    ],
)
def test_bad_input_names_the_cause(folder, arguments, cause):
    result = invoke(folder, *arguments)
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format_version": 2}, "Upgrade memlayers"), ({"intermediate_size": 8}, "does not fit")],
)
def test_a_config_that_does_not_fit_is_refused(folder, tmp_path, change, cause):
    config = shutil.copytree(folder, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert cause in invoke(config.parent, __file__).stderr


def test_a_lack_of_memory_says_what_to_do(folder, monkeypatch):
    def refuse(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(MemoryForCausalLM, "forward", refuse)
    assert "smaller batch" in invoke(folder, __file__).stderr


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
        (data / f"{task}.jsonl".upper()).write_text(lines, encoding="utf-8-sig")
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


def test_a_suites_settings_stay_within_it(folder, harness):
    both = type(harness)(["recall", "fda"], [str(harness.data.used["fda"].parent)])
    both.run(*load_model(folder), [300], limit=1)
    in_suite, alone = (tasks[0].config.generation_kwargs for tasks in both.tasks.values())
    assert in_suite["max_gen_toks"] == 48 < alone["max_gen_toks"]


def test_longbench_gives_the_mean_of_its_tasks(folder, harness, tmp_path, monkeypatch):
    """Its metrics' packages are replaced by ones that give every summary and all code 50%."""
    rouge = SimpleNamespace(get_scores=lambda *_, **__: {"rouge-l": {"f": 0.5}})
    for name, module in {
        "jieba": SimpleNamespace(cut=lambda text, **_: text.split()),
        "fuzzywuzzy": SimpleNamespace(fuzz=SimpleNamespace(ratio=lambda *_: 50)),
        "rouge": SimpleNamespace(Rouge=lambda: rouge),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    record = {"context": "a key " * 99, "question": "?", "all_classes": ["none"]}
    record["answers"] = ["Paragraph 77777 段落77777"]
    index = sys.modules[type(harness).__module__]._index({"longbench"}, [])
    for task in index.all_subtasks:
        (tmp_path / f"{task}.jsonl").write_text(json.dumps(record))
    longbench = type(harness)(["longbench"], [str(tmp_path)])
    suite = longbench.suites["longbench"]
    longbench.suites["longbench"] = suite._replace(generation={"max_gen_toks": 2})
    records = longbench.run(*load_model(folder))
    scores = {one["task"]: one["value"] for one in records if one["metric"] == "score"}
    assert len(longbench.data.used) == 21 and {one["context"] for one in records} == {32768}
    assert scores["longbench_code"] == scores["longbench_summarization"] == 0.5
    assert scores["longbench"] == pytest.approx(0.5 * 8 / 21)  # with samsum and dureader


def test_two_files_for_one_task_are_refused(folder, harness, tmp_path):
    for name in ("piqa.jsonl", "PIQA.txt"):
        (tmp_path / name).touch()
    assert "both for piqa" in invoke(folder, "--task", "piqa", "--data", tmp_path).stderr


@pytest.mark.parametrize(
    ("task", "second", "cause"),
    [
        ("comonsense", "", "Did you mean 'commonsense'"),
        ("piqa", "", "lacks a field"),
        ("piqa", '{"goal": "a"}', "line 2: no 'text' field"),
        ("piqa", '{"text": 1}', "a.jsonl: a field's type differs"),
    ],
)
def test_a_wrong_task_or_file_names_the_cause(
    folder, harness, tmp_path, monkeypatch, task, second, cause
):
    monkeypatch.setattr("memlayers.evaluation.harness.TaskManager", lambda **_: harness.manager)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n' + second)
    result = invoke(folder, "--task", task, "--data", f"piqa={tmp_path / 'a.jsonl'}")
    assert result.exit_code == 1 and cause in result.stderr
