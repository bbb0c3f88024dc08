"""`memlayers experiment`: its output, resuming, failures, processes and bad input."""

import json
import os
import time

import pytest
from matplotlib.image import imread
from typer.testing import CliRunner

from memlayers.cli import app
from memlayers.experiments import EXPERIMENTS, random_keys
from memlayers.experiments.report import Column
from memlayers.experiments.sweep import load
from memlayers.experiments.workers import Failure, Workers


def invoke(*arguments):
    return CliRunner().invoke(app, ["experiment", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def measured(monkeypatch):
    """The runs that random-keys is given, which it answers at once, and with trouble for two."""
    runs = []

    def measure(run, request):
        runs.append((run["label"], run["train"]["seed"]))
        if run["label"] in (errors := {"gla": RuntimeError, "kda": FloatingPointError}):
            raise errors[run["label"]]("the cause")
        return {"loss": {1: 1.0 + 2 * run["train"]["seed"]}}

    monkeypatch.setattr(random_keys, "measure", measure)
    return runs


def test_the_list_names_experiments_that_load():
    assert json.loads(invoke("--list", "--json").stdout) == EXPERIMENTS
    assert all(callable(load(name).plan) for name in EXPERIMENTS)


def test_the_collision_leaves_the_papers_figures_and_a_plot(tmp_path):
    printed = invoke("collision", "--out", tmp_path).stdout
    assert all(figure in printed for figure in ("0.72309", "0.35138", "0.00054", "0.618034"))
    record = json.loads((tmp_path / "collision-quick.json").read_text())
    assert (record["format_version"], record["runs_left"]) == (1, 0)
    assert record["runs"][0]["hardware"]
    assert "torch" in record["runs"][0]["versions"]
    assert imread(tmp_path / "collision-quick.png").std() > 0


def test_a_sweep_runs_only_what_its_file_lacks_and_loses_nothing(tmp_path, measured):
    def sweep(*options):
        return json.loads(invoke("random-keys", "--out", tmp_path, "--json", *options).stdout)

    sweep("--preset", "mom")
    sweep("--preset", "retnet")
    assert (
        sweep("--preset", "mom", "--seeds", 3, "--time-limit", 0)["random-keys"]["runs_left"] == 2
    )
    record = sweep("--preset", "mom", "--seeds", 3)["random-keys"]
    assert measured == [("mom", 0), ("retnet", 0), ("mom", 1), ("mom", 2)]
    assert len(record["runs"]) == 4
    assert record["tables"][0]["rows"] == [["mom", "3", "3.000 ± 2.000"]]


def test_a_failed_run_is_tried_again_and_a_diverged_one_is_not(tmp_path, measured):
    presets = ["--preset", "gla", "--preset", "kda", "--preset", "mom"]
    for _ in range(2):
        result = invoke("random-keys", "--out", tmp_path, "--seeds", 2, *presets)
        assert result.exit_code == 1
        assert "RuntimeError: the cause" in result.stderr
        assert "kda, seed 1 diverged" in result.stderr
        assert "2.000 ± 1.414" in result.stdout
    assert measured == [("gla", 0), ("kda", 0), ("mom", 0), ("kda", 1), ("mom", 1), ("gla", 0)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name an experiment"),
        (["mqr"], "Did you mean 'mqar'"),
        (["mqar", "--scale", "huge"], "quick, paper"),
        (["mqar", "--preset", "baysian"], "Did you mean 'bayesian'"),
        (["mqar", "--text", "a.txt"], "makes its own data"),
        (["language"], "give --text"),
        (["language", "--text", "missing.txt"], "no such file"),
        (["collision", "--preset", "transformer"], "has none"),
        (["capacity"], "damaged"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, arguments, message):
    (damaged := tmp_path / "capacity-quick.json").write_text("{")
    result = invoke(*arguments, "--out", tmp_path)
    assert result.exit_code == 1
    assert message in result.stderr
    assert damaged.read_text() == "{"


def test_workers_outlive_errors_and_deaths_and_stop_at_the_deadline():
    workers = Workers(2)
    try:
        outcomes = dict(workers.map(int, iter(["1", "x", "3"])))
        assert (outcomes["1"], outcomes["3"]) == (1, 3)
        assert "ValueError" in outcomes["x"].message
        assert [type(outcome) for _, outcome in workers.map(os._exit, iter([1]))] == [Failure]

        def last_before_the_deadline():
            workers.deadline = time.monotonic()
            yield 3600

        assert list(workers.map(time.sleep, last_before_the_deadline())) == []
    finally:
        workers.close()


def test_a_column_gives_the_spread_of_what_was_measured():
    seeds = [{"curve": {"8": 1.0}, "size": 5}, {"curve": {"8": 2.0, "9": None}, "size": 5}, {}]
    columns = [Column("curve", 8, ".1f"), Column("curve", 9), Column("size", style=",.0f")]
    assert [column.text(seeds) for column in columns] == ["1.5 ± 0.7", "–", "5"]
