"""Files as people save them, damaged files, a full disk and a lack of memory, for each command."""

import json
import re
import shlex
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

from memlayers import MemoryForCausalLM, files
from memlayers.cli import app
from memlayers.experiments.sweep import Sweep
from memlayers.training import documents as reader
from memlayers.training import driver
from training.samples import documents, write_text

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats exactly")

SHORT = "--context 16 --batch-size 2 --steps 1 --out out"
TINY = "--preset gated_deltanet --size tiny --set model.num_hidden_layers=1"
TRAIN = f"train {{text}} {TINY} {SHORT} --json"
RETROFIT = f"retrofit {{model}} {{text}} {SHORT} --no-report --controls none --json"
TOKENIZE = "tokenize {text} --out out --json"
EVAL = "eval {model} {text} --max-tokens 99 --hits {text} --json"
INSPECT = "inspect {model} {text} --max-tokens 99 --out out/a.html --json"
EXPERIMENT = "experiment language --text {text} --out out --json"
GENERATE = "generate {model} the --max-tokens 1"
CONVERT = "convert {model} out"
READ_TEXT = [TRAIN, TOKENIZE, EVAL, INSPECT, EXPERIMENT, RETROFIT]
READ_MODELS = [GENERATE, EVAL, INSPECT, RETROFIT, CONVERT]
BOM, DEEP = b"\xef\xbb\xbf", b"[" * 100_000


def each(commands):
    return pytest.mark.parametrize("command", commands, ids=lambda text: text.split()[0])


def invoke(command, text="a.txt", model="model"):
    line = command.format(text=shlex.quote(str(text)), model=shlex.quote(str(model)))
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def error_of(command, **paths):
    result = invoke(command, **paths)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr.partition("error: ")[2]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(folder)
        write_text(folder / "a.txt")
        assert invoke(TRAIN).exit_code == 0
    return folder / "out"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, trained):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "a.txt")
    shutil.copytree(trained, "model")


@each(READ_TEXT)
def test_text_saved_on_windows_gives_the_clean_files_result(command, monkeypatch):
    def report_text(sweep, _):
        return {"tables": [], "runs_left": 0, "failures": []} | sweep.request.texts.digests

    def figures(**paths):
        result = invoke(command, **paths)
        assert result.exit_code == 0, result.stderr
        shutil.rmtree("out", ignore_errors=True)
        varying = ("tokens_per_second", "peak_memory_gib", "teacher")
        return [line for line in result.stdout.splitlines() if not any(x in line for x in varying)]

    monkeypatch.setattr(Sweep, "run", report_text)
    folder = Path("Mes données [記憶]")
    model = shutil.copytree("model", folder / "Mon modèle")
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in documents())
    records = "\n\n".join(lines)
    saved = {"My Text.TXT": f"\n{Path('a.txt').read_text('utf-8')}\n", "My Text.JSONL": records}
    clean = figures()
    for name, text in saved.items():
        (folder / name).write_text(text, "utf-8-sig", newline="\r\n")
        assert figures(text=folder / name, model=model) == clean


@each(READ_TEXT)
def test_bad_text_is_named_with_its_line(command, monkeypatch):
    monkeypatch.setattr(reader, "RECORD_LIMIT", len(DEEP))
    for second, cause in {
        '{"text": "café"}'.encode("cp1252"): "not UTF-8",
        b'{"text": "cut': "not one JSON object",
        b'{"body": "a"}': "no 'text' field",
        DEEP: "not one JSON object",
        b" " + DEEP: "longer than the 100,000 characters",
    }.items():
        Path("my file.jsonl").write_bytes(b'{"text": "the key"}\r\n' + second)
        assert f"my file.jsonl, line 2: {cause}" in error_of(command, text="my file.jsonl")
    assert "no such file" in error_of(command, text="my flie.jsonl")
    assert not contents("out")


@each([TRAIN, RETROFIT])
def test_settings_as_people_save_them(command):
    path, command = Path("My Réglages.TOML"), f"{command} --config 'My Réglages.TOML'"
    for content, cause in {
        "[train]\n# café".encode("cp1252"): ", line 2: not UTF-8",
        "[train]".encode("utf-16"): ", line 1: not UTF-8",
        b"a = " + DEEP: ": not TOML",
        b"#" * (files.CONFIG_LIMIT + 1): ": too large; settings may take 16 MiB",
    }.items():
        path.write_bytes(content)
        assert f"{path}{cause}" in error_of(command)
    path.write_text("\n# 記憶\n\n[train]\nseed = 7\n", "utf-8-sig", newline="\r\n")
    assert invoke(command).exit_code == 0
    assert json.loads(Path("out/run.json").read_text())["settings"]["train"]["seed"] == 7


def changed(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


def halved(content):
    return content[: len(content) // 2]


@contextmanager
def damaged(path, damage):
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    yield
    path.write_bytes(whole)


@each(READ_MODELS)
def test_a_damaged_or_newer_model_is_refused_before_any_work(command):
    cases = [
        ("model.safetensors", halved, "cut off"),
        ("config.json", halved, "config.json: not JSON"),
        ("config.json", lambda _: DEEP, "config.json: not JSON"),
        ("config.json", lambda _: b"[]", "config.json: not a JSON object"),
        ("config.json", changed(format_version=2), "Upgrade memlayers"),
        ("config.json", changed(norm_eps="small"), "norm_eps must be a number"),
        ("config.json", changed(mixer_options={"gated_deltanet": {"conv_size": 0}}), "conv.weight"),
        ("generation_config.json", halved, "generation_config.json: not JSON"),
    ]
    if command != CONVERT:  # which reads past the mark, and only copies a tokenizer
        cases += [
            ("config.json", BOM.__add__, "config.json: transformers cannot read a byte-order mark"),
            ("tokenizer.json", halved, "tokenizer.json is unreadable"),
            ("tokenizer.json", lambda _: b"{}", "tokenizer.json is unreadable"),
        ]
    for name, damage, cause in cases:
        with damaged(Path("model", name), damage):
            assert cause in error_of(command)
    assert not contents("out")


@each([f"{TRAIN} --tokenizer model", EVAL, INSPECT, RETROFIT])
def test_tokens_that_do_not_fit_are_refused(command):
    tokens = Path("model/tokens/train")
    for name, damage, cause in [
        ("tokens.bin", halved, "cut off"),
        ("tokens.json", changed(format_version=2), "upgrade memlayers"),
        ("tokens.json", lambda _: b'{"format_version": 1}', "tokens.json: damaged"),
    ]:
        with damaged(tokens / name, damage):
            assert cause in error_of(command, text=tokens)
    invoke("tokenize a.txt --out other --vocab-size 260")
    assert "another tokenizer" in error_of(command, text="other")


def test_tokenising_again_keeps_other_files_and_newer_formats():
    invoke(TOKENIZE)
    notes = write_text(Path("out/notes.txt"), documents(seed=1))
    assert invoke(TOKENIZE, text=notes).exit_code == 0 and notes.exists()
    with damaged(Path("out/tokens.json"), changed(format_version=2)):
        assert "upgrade memlayers" in error_of(TOKENIZE)


@contextmanager
def room_for(size):
    """No file can grow past `size`, whichever library writes it."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch.object(sys, "dont_write_bytecode", True):  # or it would keep a cut-off .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@each([f"{TRAIN} --overwrite --seed 1", f"{RETROFIT} --overwrite --seed 1"])
def test_a_full_disk_keeps_the_earlier_model(command):
    assert invoke(command.partition("--overwrite")[0]).exit_code == 0
    model = {name: Path("out", name).read_bytes() for name in ("model.safetensors", "config.json")}
    with room_for(50_000):
        assert "out: could not be written" in error_of(f"{command} --set model.conv_size=2")
    assert {name: Path("out", name).read_bytes() for name in model} == model
    assert not list(Path("out").glob(".*"))


@each([TOKENIZE, INSPECT, CONVERT])
def test_a_full_disk_leaves_no_part_of_a_result(command):
    before = contents(".")
    with room_for(4000):
        assert "could not be written" in error_of(command)
    assert contents(".") == before


def test_a_run_warns_at_its_start_that_the_disk_is_too_full(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "make room now" in invoke(TRAIN).stderr


def test_a_checkpoint_outlives_a_full_disk_and_a_damaged_one_is_named(monkeypatch):
    command = f"{TRAIN} --steps 4 --set train.save_every=1 --set train.log_every=1"
    with monkeypatch.context() as stopping:
        stopping.setattr(driver.RunFolder, "log", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert invoke(command).exit_code == 130
    saved = contents("out/checkpoints")
    with room_for(50_000):
        assert "is the disk full" in error_of(command)
    assert contents("out/checkpoints") == saved
    checkpoint = Path("out/checkpoints/step-000000002")
    for path in checkpoint.iterdir():
        with damaged(path, halved):
            assert re.match(r".*step-0+2\S*: damaged", error_of(command))
    with damaged(checkpoint / "checkpoint.json", changed(format_version=2)):
        assert "upgrade memlayers" in error_of(command)
    assert "Resuming after step 2" in invoke(command).stderr
    assert Path("out/result.json").exists()


@each([TRAIN, *READ_MODELS])
def test_a_lack_of_memory_is_named(command, monkeypatch):
    monkeypatch.setattr(MemoryForCausalLM, "post_init", lambda _: torch.empty(2**56, device="cpu"))
    assert "ran out of memory; try a smaller model" in error_of(command)


def test_a_lack_of_memory_in_training_names_the_settings(monkeypatch):
    monkeypatch.setattr(MemoryForCausalLM, "forward", lambda *_, **__: torch.empty(2**56))
    assert "train.micro_batch_size" in error_of(TRAIN)


def test_a_prompt_that_is_not_utf8_is_refused():
    assert "not utf-8" in error_of("generate model caf\udce9")
