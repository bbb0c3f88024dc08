"""The deterministic collision and the gain floor (arXiv 2605.31163, appendix E)."""

from matplotlib.figure import Figure

from memlayers.experiments import report
from memlayers.experiments.report import Column, Table
from memlayers.experiments.runs import Figures, Plan, Request, Result, Run
from memlayers.layers import PRESETS
from memlayers.model.config import PRESETS as MIXERS
from memlayers.tasks.collision import (
    FLOOD_START,
    NOISE_VAR,
    WRITES,
    collision_trajectories,
    gain_floor,
    repeated_write,
)

OVERLAP = 0.92
OVERLAP_STEPS = {"quick": 20, "paper": 100}
GROWTH_OVERLAPS = (0.0, 0.2, 0.4, 0.6, 0.8, OVERLAP, 1.0)
NOISE_RATIOS = (0.01, 0.1, 1.0, 10.0, 100.0)  # ℓ² / r²


def plan(request: Request) -> Plan:
    """With no decay, no router and nothing learned, a preset is its write rule."""
    runs = []
    for preset in request.presets or ("bayesian", "deltanet", "linear_attention"):
        if (mixer := MIXERS[preset][0]) not in PRESETS:
            raise ValueError(f"collision computes write rules, and {preset} has none")
        steps = OVERLAP_STEPS[request.scale]
        runs.append({"label": preset, "rule": PRESETS[mixer]["rule"], "overlap_steps": steps})
    yield runs


def measure(run: Run, request: Request) -> Figures:
    rule, steps = run["rule"], run["overlap_steps"]
    overlaps = [step / steps for step in range(steps + 1)]
    figures: Figures = {
        "chance": dict(enumerate(collision_trajectories(OVERLAP)[rule].tolist(), 1)),
        "by_overlap": {x: collision_trajectories(x)[rule][-1].item() for x in overlaps},
    }
    if rule == "bayesian":
        gains = {ratio: repeated_write(ratio * NOISE_VAR)[0] for ratio in NOISE_RATIOS}
        figures["gain"] = {ratio: gain[-1].item() for ratio, gain in gains.items()}
        growth = {x: repeated_write(NOISE_VAR, x)[1].diff()[-1].item() for x in GROWTH_OVERLAPS}
        figures["variance_growth"] = growth
    return figures


def tables(results: list[Result]) -> list[Table]:
    moments = {f"t = {t}": Column("chance", t, ".5f") for t in (FLOOD_START, len(WRITES))}
    rows = []
    for _, figures in report.where(results, rule="bayesian")[:1]:
        checks = {
            f"Gain at ℓ² / r² = {float(x):g}": (gain, gain_floor(float(x) * NOISE_VAR))
            for x, gain in figures["gain"].items()
        }
        growth = figures["variance_growth"][str(OVERLAP)], _growth(OVERLAP)
        checks[f"Variance gained a step at ρ = {OVERLAP}"] = growth
        rows = [[name, *(f"{x:.6f}" for x in pair)] for name, pair in checks.items()]
    return [
        report.table("The chance that B's key recalls B, and not A", results, moments),
        Table("The filter under repeated writes", ["", "Computed", "Closed form"], rows),
    ]


def plot(results: list[Result]) -> Figure:
    figure, (time, overlap, floor, growth) = report.panels(2, 2)
    time.axvspan(FLOOD_START, len(WRITES), color="0.94", label="flood of A")
    for axes, curve in ((time, "chance"), (overlap, "by_overlap")):
        report.draw_curves(axes, results, curve, marked=False)
        axes.axhline(0.5, color="0.6", linestyle=":", linewidth=1)
        axes.set_ylabel("Chance that B's key recalls B")
    time.set(title=f"A flood at ρ = {OVERLAP}", xlabel="Writes")
    overlap.set(title="After the flood", xlabel="Overlap ρ")

    ratios, overlaps = [10 ** (n / 10) for n in range(-20, 21)], [n / 50 for n in range(51)]
    floor.plot(ratios, [gain_floor(x * NOISE_VAR) for x in ratios], "0.6", label="closed form")
    growth.plot(overlaps, list(map(_growth, overlaps)), "0.6", label="(1 − ρ²) ℓ²")
    report.draw_curves(floor, results, "gain", "")
    report.draw_curves(growth, results, "variance_growth", "")
    floor.set(title="The gain floor", xscale="log", xlabel="ℓ² / r²", ylabel="Gain")
    growth.set(title="Variance along another key", xlabel="Overlap ρ", ylabel="Growth a step")
    for axes in figure.axes:
        report.add_legend(axes)
    return figure


def _growth(overlap: float) -> float:
    return (1 - overlap**2) * NOISE_VAR
