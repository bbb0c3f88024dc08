"""Does the Bayesian Layer beat a Gated DeltaNet that has had as much tuning?

Each preset gets equally many trials at a small size: of the rate, and then of one change at a time.
Its best trial then trains at a larger size, once for equal tokens and once for equal time.
"""

import math
import statistics
from contextlib import suppress
from typing import Any

from matplotlib.figure import Figure

from memlayers import MemoryConfig
from memlayers.experiments import language_model, report
from memlayers.experiments.language_model import SCORES, SIZES, draw_losses, make_run
from memlayers.experiments.report import Column, Table
from memlayers.experiments.runs import Plan, Request, Result, Run
from memlayers.model import SIZES as MODEL_SIZES

PRESETS = ("bayesian", "gated_deltanet")
# The trials and the finals each have a size, passes over the text, and seeds.
GRIDS: dict[str, dict[str, Any]] = {
    "quick": {"context": 256, "trial": ("tiny", 1, 1), "final": ("tiny", 2, 1), "rate": 6e-3},
    "paper": {"context": 1024, "trial": ("mini", 2, 2), "final": ("small", 4, 3), "rate": 3e-3},
}
RATE_FACTORS = (0.5, 1, 2)
TIMED_STEPS = 120
TRIAL, TIMING, FINAL = "trial", "timing", "final"

measure = language_model.measure


def changes(preset: str, size: str) -> dict[str, tuple[dict[str, Any], dict[str, float]]]:
    """What is tried, as options and starting values. Three are common, and four suit the rule."""
    config = MemoryConfig.from_preset(preset, size)
    heads, dim = config.num_heads, config.head_dim
    tried: dict[str, tuple[dict[str, Any], dict[str, float]]] = {
        "diagonal decay": ({"dynamics": "diagonal"}, {}),
        "rotation": ({"dynamics": "rotation"}, {}),
        "slow decay at first": ({}, {"A_log": 0.0}),
    }
    rules = {options["rule"] for options in config.mixer_options.values()}
    if "bayesian" in rules:
        tried["r² = ℓ² at first"] = {}, {"write_bias": 0.0}
        tried["r² = 400 ℓ² at first"] = {}, {"write_bias": -6.0}
        tried["two noise groups"] = {"noise_groups": 2}, {}
        tried["learned carry"] = {"learned_carry": True}, {}
    else:
        tried["doubled values"] = {"expand_v": 2}, {}
        tried["wider heads"] = {"num_heads": heads // 2, "head_dim": 2 * dim}, {}
        tried["narrower heads"] = {"num_heads": 2 * heads, "head_dim": dim // 2}, {}
        tried["convolution of 2"] = {"conv_size": 2}, {}
    fitting = {}
    for name, (options, starts) in tried.items() if rules else ():
        with suppress(ValueError):  # such as a decay by channel in Mamba-2
            MemoryConfig.from_preset(preset, size, **options)
            fitting[name] = options, starts
    return fitting


def plan(request: Request) -> Plan:
    grid, presets = GRIDS[request.scale], request.presets or PRESETS
    (trial_size, _, trial_seeds), (final_size, _, final_seeds) = grid[TRIAL], grid[FINAL]

    def make(part: str, preset: str, rate: float, change: str | None = None) -> Run:
        size, passes, _ = grid[part]
        options, starts = changes(preset, size)[change] if change else ({}, {})
        label = ", ".join(filter(None, [preset, f"rate {rate:g}", change]))
        model = {"preset": preset, "size": size} | options
        run = make_run(request, label, model, grid["context"], passes, rate)
        return run | {"part": part, "change": change, "starts": starts}

    rates = [make(TRIAL, preset, grid["rate"] * f) for f in RATE_FACTORS for preset in presets]
    trials = yield request.repeat(rates, trial_seeds)
    changed = [
        make(TRIAL, preset, best["train"]["learning_rate"], change)
        for preset, best in _best(trials).items()
        for change in changes(preset, trial_size)
    ]
    trials += yield request.repeat(changed, trial_seeds)

    # A good rate falls as the width grows.
    shrink = MODEL_SIZES[trial_size]["hidden_size"] / MODEL_SIZES[final_size]["hidden_size"]
    finals = [
        make(FINAL, preset, shrink * best["train"]["learning_rate"], best["change"])
        for preset, best in _best(trials).items()
    ]
    timed = [_cut(run, TIMED_STEPS) | {"part": TIMING, "alone": True} for run in finals]
    timings = report.by_label((yield request.repeat(timed, 1)))
    step_ms = {label: _mean(seeds, "step_ms") for label, seeds in timings.items()}
    # The slower take fewer steps, since more for the fastest would be more passes over the text.
    for run in list(finals):
        if run["label"] in step_ms and (share := min(step_ms.values()) / step_ms[run["label"]]) < 1:
            steps = math.ceil(share * run["train"]["steps"])
            finals.append(_cut(run, steps) | {"label": f"{run['label']}, equal time"})
    yield request.repeat(finals, final_seeds)


def _cut(run: Run, steps: int) -> Run:
    return run | {"train": run["train"] | {"steps": min(steps, run["train"]["steps"])}}


def _best(trials: list[Result]) -> dict[str, Run]:
    """For each preset, its trial with the lowest mean validation loss."""
    losses = {k: _mean(seeds, "final_valid_loss") for k, seeds in report.by_label(trials).items()}
    best_last = sorted((run for run, _ in trials), key=lambda run: -losses[run["label"]])
    return dict(sorted({run["model"]["preset"]: run for run in best_last}.items()))


def _mean(seeds: list[dict[str, Any]], figure: str) -> float:
    return statistics.fmean(figures[figure] for figures in seeds)


def _trials(results: list[Result]) -> list[Result]:
    return sorted(report.where(results, part=TRIAL), key=lambda each: each.run["model"]["preset"])


def tables(results: list[Result]) -> list[Table]:
    sizes = {name: SIZES[name] for name in ("Parameters", "State")}
    finals, tokens = report.where(results, part=FINAL), {"Tokens": Column("tokens", style=",.0f")}
    return [
        report.table("Trials", _trials(results), SCORES),
        report.table(
            "A step, with the device to itself",
            report.where(results, part=TIMING),
            {"ms": Column("step_ms", style=".2f")},
        ),
        report.table("The sizes of the best trials, grown", finals, sizes | tokens),
        report.table("Their scores", finals, SCORES),
    ]


def plot(results: list[Result]) -> Figure:
    figure = Figure(figsize=(14, 9), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(3, 2)).flat
    finals, names = report.where(results, part=FINAL), ("Perplexity", "On AR hits")
    *final_axes, losses = bottom.subplots(1, 3, width_ratios=(1, 1, 2))
    for name, trial, final in zip(names, top.subplots(1, 2, sharey=True), final_axes, strict=True):
        report.draw_dots(trial, _trials(results), SCORES[name], f"Trials. {name}")
        report.draw_dots(final, finals, SCORES[name], f"Finals. {name}")
    final_axes[1].tick_params(labelleft=False)
    draw_losses(losses, finals)
    return figure
