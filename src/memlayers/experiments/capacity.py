"""Two questions that the papers leave open, both on base MQAR and beyond what the memories hold.

Does `mom_bayesian` recall more than its parents from as many numbers? Does a high read variance
mark a wrong recall? No run stops early, so all train alike.
"""

from collections import defaultdict

import torch
from matplotlib.figure import Figure
from torch import Tensor

from memlayers.experiments import mqar, recall_model, report
from memlayers.experiments.report import Table
from memlayers.experiments.runs import Figures, Plan, Request, Result, Run, with_state_of
from memlayers.tasks.mqar import Mqar
from memlayers.tasks.recall import roc_area
from memlayers.training.loop import Trainer
from memlayers.training.losses import Batch

PRESETS = ("mom_bayesian", "bayesian", "mom", "gated_deltanet")
HEAD_DIM = {"quick": 16, "paper": 32}  # of mom_bayesian, whose state the others match
STEPS = {"quick": 240, "paper": 4220}  # the presets solve base MQAR in about half as many
SEEDS = {"quick": 2, "paper": 3}
FEWEST_CASES = 30  # of right and of wrong answers, for an area to mean anything

# What might mark a wrong answer. The model's own doubt needs no filter, so it is the mark to beat.
SIGNALS = {
    "variance_1": "the first layer's read variance",
    "variance_2": "the second layer's read variance",
    "doubt": "one less the top probability",
}


def plan(request: Request) -> Plan:
    own = {"preset": PRESETS[0], "head_dim": HEAD_DIM[request.scale]}
    reference = mqar.GRIDS[request.scale]["model"] | own
    models = [with_state_of(reference, preset) for preset in request.presets or PRESETS]
    runs = [mqar.make_run(request.scale, model) for model in models]
    runs = [run | {"train": run["train"] | {"steps": STEPS[request.scale]}} for run in runs]
    yield request.repeat(runs, SEEDS[request.scale])


def measure(run: Run, request: Request) -> Figures:
    trainer, figures = mqar.train_and_score(run, request)
    for length, pairs in run["tests_on"]:  # each apart, or the load alone would tell
        task = mqar.sampler(run, Mqar(length, pairs))
        signals = _signals(trainer, recall_model.held_out(trainer, task, run["test_rows"]))
        wrong = signals.pop("wrong")
        if FEWEST_CASES <= wrong.sum() <= len(wrong) - FEWEST_CASES:
            for name, scores in signals.items():
                figures.setdefault(name, {})[pairs] = roc_area(scores, wrong)
    return figures


@torch.no_grad()
def _signals(trainer: Trainer, batches: list[Batch]) -> dict[str, Tensor]:
    """For each query: whether it is "wrong", and each signal that the model has."""
    config, found = trainer.model.config, defaultdict(list)
    rules = {config.mixer_options.get(mixer, {}).get("rule") for mixer in config.mixers}
    options = {"diagnostics": True} if rules == {"bayesian"} else {}
    for batch in batches:
        with trainer.autocast():
            logits, outputs = trainer.model(batch, **options)
        chance, answers = logits.float().softmax(2).max(2)
        found["wrong"].append(answers != batch["answers"])
        found["doubt"].append(1 - chance)
        for layer, output in enumerate(outputs if options else [], 1):
            variance = output.diagnostics.variance.flatten(2).mean(2)  # over heads and memories
            found[f"variance_{layer}"].append(variance.gather(1, batch["positions"]))
    return {name: torch.cat(parts).flatten() for name, parts in found.items()}


def tables(results: list[Result]) -> list[Table]:
    areas = [
        report.table(f"ROC area of {text}, by pairs", results, report.along(results, name))
        for name, text in SIGNALS.items()
    ]
    return [mqar.accuracy_table("Accuracy at equal state, by pairs", results), *areas]


def plot(results: list[Result]) -> Figure:
    figure, all_axes = report.panels(2, 2)
    for axes, curve in zip(all_axes, ("accuracy", *SIGNALS), strict=True):
        report.draw_curves(axes, results, curve)
        report.doubling_axis(axes, report.points_of(results, "accuracy"), "Pairs")
        axes.set(title="Recall at equal state", ylabel="Accuracy", ylim=(-0.03, 1.03))
        if curve in SIGNALS:
            axes.axhline(0.5, color="0.6", linestyle=":", linewidth=1)
            axes.set(title=SIGNALS[curve].capitalize(), ylabel="ROC area for a wrong answer")
    report.add_legend(figure)
    return figure
