"""The learned collision (arXiv 2605.31163, figure 3): short floods in training, long in testing."""

from matplotlib.figure import Figure

from memlayers.experiments import recall_model, report
from memlayers.experiments.addressed_mixer import addressed_runs
from memlayers.experiments.report import Table
from memlayers.experiments.runs import Figures, Plan, Request, Result, Run
from memlayers.tasks.addressed import flooded_targets

TRAIN_FLOODS, TRAIN_OVERLAPS = (1, 2, 4, 8), (0.6, 0.8)
TEST_FLOODS, OVERLAP = (1, 4, 8, 16, 32, 64, 128, 256), 0.8
TEST_OVERLAPS, FLOODS = (0.6, 0.7, 0.8, 0.85, 0.9, 0.95), 64

SETTINGS = {
    "quick": {"train": {"steps": 200, "batch_size": 16, "learning_rate": 3e-3}, "test_rows": 16},
    "paper": {"train": {"steps": 2500, "batch_size": 256, "learning_rate": 3e-4}, "test_rows": 256},
}
SEEDS = {"quick": 1, "paper": 3}


def plan(request: Request) -> Plan:
    yield request.repeat(addressed_runs(request, **SETTINGS[request.scale]), SEEDS[request.scale])


def measure(run: Run, request: Request) -> Figures:
    tasks = [_task(floods, TRAIN_OVERLAPS) for floods in TRAIN_FLOODS]
    trainer, figures = recall_model.train(run, request, tasks)
    by_floods = {floods: _task(floods, (OVERLAP, OVERLAP)) for floods in TEST_FLOODS}
    by_overlap = {overlap: _task(FLOODS, (overlap, overlap)) for overlap in TEST_OVERLAPS}
    figures["accuracy"] = recall_model.score(trainer, by_floods, run["test_rows"])["accuracy"]
    figures["margin"] = recall_model.score(trainer, by_overlap, run["test_rows"])["margin"]
    return figures


def _task(floods: int, overlaps: tuple[float, float]) -> recall_model.Task:
    return lambda rows, device: flooded_targets(rows, floods, overlaps, device)


def tables(results: list[Result]) -> list[Table]:
    titles = {
        "accuracy": f"Accuracy at ρ = {OVERLAP}, by floods",
        "margin": f"The target's probability less its rival's after {FLOODS} floods, by ρ",
    }
    return [
        report.table(title, results, report.along(results, curve, ".2f"))
        for curve, title in titles.items()
    ]


def plot(results: list[Result]) -> Figure:
    figure, (accuracy, margin) = report.panels(1, 2, height=4)
    accuracy.axvspan(TRAIN_FLOODS[0], TRAIN_FLOODS[-1], color="0.94", label="as in training")
    margin.axvspan(*TRAIN_OVERLAPS, color="0.94")
    report.draw_curves(accuracy, results, "accuracy")
    report.draw_curves(margin, results, "margin")
    report.doubling_axis(accuracy, TEST_FLOODS, "Floods of each target")
    accuracy.set(title=f"At ρ = {OVERLAP}", ylabel="Accuracy", ylim=(-0.03, 1.03))
    margin.set(title=f"After {FLOODS} floods", xlabel="Overlap ρ", ylim=(-1.05, 1.05))
    margin.set_ylabel("p(target) − p(rival)")
    report.add_legend(figure)
    return figure
