"""Multi-query associative recall (arXiv 2605.31163, figure 4): base, update and block."""

from itertools import product
from typing import Any

from matplotlib.figure import Figure

from memlayers.experiments import recall_model, report
from memlayers.experiments.report import Column, Table
from memlayers.experiments.runs import MAIN_PRESETS, Figures, Plan, Request, Result, Run
from memlayers.tasks.mqar import Mqar
from memlayers.training.loop import Trainer

VARIANTS = {"base": "Pairs", "update": "Writes of each key", "block": "Pairs"}  # with the x axis
CONVOLUTIONS = (4, 0)

# Tasks are (length, pairs). In training, the update variant also takes the third number: writes.
GRIDS: dict[str, dict[str, Any]] = {
    "quick": {
        "model": {"size": "tiny", "vocab_size": 32},
        "train": {"steps": 240, "batch_size": 32, "learning_rate": 1e-2},
        "trains_on": [(8, 2, 2), (16, 4, 2)],
        "tests_on": [(8, 2), (16, 4), (32, 8), (64, 16)],
        "test_rows": 64,
    },
    "paper": {
        "model": {"size": "tiny", "vocab_size": 8192, "hidden_size": 128, "head_dim": 64},
        # Twelve of Zoology's epochs, in which five of nine rows have four pairs.
        "train": {"steps": 8440, "batch_size": 256, "learning_rate": 1e-3, "warmup": 0.01},
        "trains_on": [(64, 4, 2)] * 5 + [(128, 8, 2), (256, 16, 4), (256, 32, 4), (256, 64, 8)],
        "tests_on": [(64, 4), (64, 8), (64, 16), (128, 32), (256, 64), (512, 128), (1024, 256)],
        "test_rows": 512,
    },
}
SOLVED = 0.99
MOST_WRITES = 16


def plan(request: Request) -> Plan:
    runs = []
    for size, variant in product(CONVOLUTIONS, VARIANTS):
        for preset in request.presets or MAIN_PRESETS:
            model = GRIDS[request.scale]["model"] | {"preset": preset, "conv_size": size}
            run = make_run(request.scale, model, variant)
            runs.append(run | {"part": _part(variant, size), "solved": SOLVED})
    yield request.repeat(runs, 1)


def make_run(scale: str, model: dict[str, Any], variant: str = "base") -> Run:
    return {"label": model["preset"], "variant": variant} | GRIDS[scale] | {"model": model}


def measure(run: Run, request: Request) -> Figures:
    return train_and_score(run, request)[1]


def train_and_score(run: Run, request: Request) -> tuple[Trainer, Figures]:
    updates, block = run["variant"] == "update", run["variant"] == "block"
    tasks = [
        Mqar(n, pairs, writes if updates else 1, block) for n, pairs, writes in run["trains_on"]
    ]
    trainer, figures = recall_model.train(run, request, [sampler(run, task) for task in tasks])
    tests = {pairs: Mqar(length, pairs, block=block) for length, pairs in run["tests_on"]}
    if updates:  # as many writes in all as the longest task of training, over ever fewer keys
        counts = (2**n for n in range(min(MOST_WRITES, tasks[-1].pairs).bit_length()))
        tests = {writes: tasks[-1]._replace(writes=writes) for writes in counts}
    samplers = {x: sampler(run, task) for x, task in tests.items()}
    return trainer, figures | recall_model.score(trainer, samplers, run["test_rows"])


def sampler(run: Run, task: Mqar) -> recall_model.Task:
    return lambda rows, device: task.sample(rows, run["model"]["vocab_size"], device)


def accuracy_table(title: str, results: list[Result]) -> Table:
    sizes = {"State": Column("state_size", style=",.0f"), "Steps": Column("steps", style=",.0f")}
    return report.table(title, results, sizes | report.along(results, "accuracy"))


def tables(results: list[Result]) -> list[Table]:
    parts = {_part(name, size): VARIANTS[name] for size, name in product(CONVOLUTIONS, VARIANTS)}
    return [
        accuracy_table(f"{part}: accuracy, by {axis.lower()}", report.where(results, part=part))
        for part, axis in parts.items()
    ]


def plot(results: list[Result]) -> Figure:
    figure, all_axes = report.panels(len(CONVOLUTIONS), len(VARIANTS))
    for axes, (size, variant) in zip(all_axes, product(CONVOLUTIONS, VARIANTS), strict=True):
        shown = report.where(results, part=_part(variant, size))
        report.draw_curves(axes, shown, "accuracy")
        report.doubling_axis(axes, report.points_of(shown, "accuracy"), VARIANTS[variant])
        axes.set(title=_part(variant, size), ylabel="Accuracy", ylim=(-0.03, 1.03))
    report.add_legend(figure)
    return figure


def _part(variant: str, conv_size: int) -> str:
    return f"{variant.title()}, {'with' if conv_size else 'without'} convolution"
