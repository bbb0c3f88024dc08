"""Random-key recall (arXiv 2605.31163, figure 7): more pairs than the addresses have dimensions."""

from matplotlib.figure import Figure

from memlayers.experiments import recall_model, report
from memlayers.experiments.addressed_mixer import addressed_runs
from memlayers.experiments.report import Table
from memlayers.experiments.runs import Figures, Plan, Request, Result, Run
from memlayers.tasks.addressed import ADDRESS_DIM, random_keys

TRAIN_LOADS = (1, 2, 3, 4)  # pairs for each dimension
TEST_LOADS = (1, 2, 4, 6, 8, 12, 16)

SETTINGS = {
    "quick": {"train": {"steps": 200, "batch_size": 16, "learning_rate": 3e-3}, "test_rows": 16},
    "paper": {"train": {"steps": 1000, "batch_size": 64, "learning_rate": 3e-3}, "test_rows": 256},
}
SEEDS = {"quick": 1, "paper": 3}


def plan(request: Request) -> Plan:
    yield request.repeat(addressed_runs(request, **SETTINGS[request.scale]), SEEDS[request.scale])


def measure(run: Run, request: Request) -> Figures:
    trainer, figures = recall_model.train(run, request, list(map(_task, TRAIN_LOADS)))
    tests = {load: _task(load) for load in TEST_LOADS}
    return figures | recall_model.score(trainer, tests, run["test_rows"])


def _task(load: int) -> recall_model.Task:
    return lambda rows, device: random_keys(rows, load * ADDRESS_DIM, device)


def tables(results: list[Result]) -> list[Table]:
    return [
        report.table(f"{curve.title()}, by n / D", results, report.along(results, curve))
        for curve in ("loss", "accuracy")
    ]


def plot(results: list[Result]) -> Figure:
    figure, all_axes = report.panels(1, 2, height=4)
    for axes, curve in zip(all_axes, ("loss", "accuracy"), strict=True):
        axes.axvspan(TRAIN_LOADS[0], TRAIN_LOADS[-1], color="0.94", label="as in training")
        report.draw_curves(axes, results, curve)
        report.doubling_axis(axes, TEST_LOADS, "Pairs for each dimension, n / D")
        axes.set_ylabel(curve.title())
    report.add_legend(figure)
    return figure
