import json

from matplotlib.image import imread
from typer.testing import CliRunner

from memlayers.cli import app
from memlayers.experiments import demo


def test_the_demos_task_is_learned():
    run = demo.learn_recall("gated_deltanet", demo.TASK, seed=0)
    assert run["curve"][0][1] < 0.15
    assert run["accuracy"] > 0.95


def test_the_demo_leaves_its_tables_and_a_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "MAX_STEPS", 2)
    monkeypatch.setattr(demo, "TEST_ROWS", 8)
    command = ["demo", "--out", str(tmp_path)]
    printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
    for text in (printed, (tmp_path / "demo.md").read_text()):
        assert all(word in text for word in ("0.72309", "0.35138", "0.00054", *demo.PRESETS))
    assert imread(tmp_path / "demo.png").std() > 0
    figures = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert [run["steps"] for run in figures["recall"].values()] == [2, 2, 2]
