"""The studies of Mixture-of-Memories (arXiv 2502.13685), with small models on the user's text."""

import statistics
from typing import Any

from matplotlib.figure import Figure

from memlayers.experiments import language_model, report
from memlayers.experiments.language_model import SCORES, SIZES, draw_losses, make_run
from memlayers.experiments.report import Column, Table
from memlayers.experiments.runs import Plan, Request, Result, with_active_parameters_of

# The size, `make_run`'s numbers, the long contexts, and the counts of memories.
GRIDS = {
    "quick": ("tiny", (256, 1, 6e-3), [256, 512, 1024], (1, 2, 4)),
    "paper": ("mini", (2048, 2, 3e-3), [2048, 4096, 8192, 16384, 32768], (1, 2, 4, 8, 16)),
}
MAIN, ABLATIONS, COUNTS = "Main comparison", "Ablations", "Number of memories"
SEEDS = {"quick": {MAIN: 1, ABLATIONS: 1, COUNTS: 1}, "paper": {MAIN: 3, ABLATIONS: 2, COUNTS: 1}}
WIDENED = {"expand_v": 3}  # as much state as two routed memories and the shared one
ACTIVE_SHARES = (0.5, 0.25)

measure = language_model.measure


def plan(request: Request) -> Plan:
    size, training, contexts, counts = GRIDS[request.scale]
    parts = _parts(size, counts)
    if request.presets:
        parts = {MAIN: {preset: {"preset": preset} for preset in request.presets}}
    stage = []
    for part, models in parts.items():
        runs = [
            make_run(request, label, {"size": size} | model, *training) | {"part": part}
            for label, model in models.items()
        ]
        if part == MAIN and request.texts:
            long = {"long_contexts": contexts, "long_text": request.texts.digests["long"]}
            runs = [run | long for run in runs]
        stage += request.repeat(runs, SEEDS[request.scale][part])
    yield stage


def _parts(size: str, counts: tuple[int, ...]) -> dict[str, dict[str, dict[str, Any]]]:
    mom, single = {"preset": "mom"}, {"preset": "gated_deltanet", "size": size}
    routings = [(n, max(1, int(n * share))) for n in counts for share in ACTIVE_SHARES]
    return {
        MAIN: {
            "mom": mom,
            "gated_deltanet": single,
            "gated_deltanet, widened": single | WIDENED,
            "mom, equal active parameters": with_active_parameters_of(single, "mom"),
            "transformer": {"preset": "transformer"},
        },
        ABLATIONS: {
            "mom, no shared memory": mom | {"shared_memory": False},
            **{f"mom, balance weight {w}": mom | {"balance_weight": w} for w in (0.0, 5e-3, 1e-2)},
            "mom_hybrid": {"preset": "mom_hybrid"},
            "gla, widened": {"preset": "gla"} | WIDENED,
            "mom_gla": {"preset": "mom_gla"},
        },
        COUNTS: {
            f"{k} of {n} memories": mom | {"num_memories": n, "top_k": k}
            for n, k in routings
            if (n, k) != (4, 2)  # which is `mom`
        },
    }


def tables(results: list[Result]) -> list[Table]:
    scores = SCORES | {"Balance loss": Column("balance_loss", style=".2f")}
    long = report.along(results, "long_perplexity", ".1f")
    return [
        report.table("Sizes", results, SIZES),
        report.table(f"After {results[0].figures['tokens']:,} tokens", results, scores),
        report.table("Perplexity on the long documents, by context", results, long),
    ]


def plot(results: list[Result]) -> Figure:
    figure, (everything, hits, losses, count_all, count_hits, long) = report.panels(2, 3, height=4)
    main = report.where(results, part=MAIN)
    shown = main + report.where(results, part=ABLATIONS)
    routed = report.where(results, label="mom") + report.where(results, part=COUNTS)
    for dots, curve, name in (
        (everything, count_all, "Perplexity"),
        (hits, count_hits, "On AR hits"),
    ):
        report.draw_dots(dots, shown, SCORES[name], name)
        report.draw_curves(curve, _by_count(routed, SCORES[name]), "by_count")
        report.doubling_axis(curve, {_routing(run)[0] for run, _ in routed}, "Routed memories")
        curve.set_title(name)
        report.add_legend(curve)
    draw_losses(losses, main)
    report.draw_curves(long, main, "long_perplexity")
    report.doubling_axis(long, report.points_of(main, "long_perplexity"), "Context")
    report.add_legend(long)
    long.set_title("Perplexity on the long documents")
    # Attention falls apart beyond its training length, and would flatten the other curves.
    if values := [y for _, figures in main for y in figures["long_perplexity"].values()]:
        long.set_ylim(0.98 * min(values), min(1.02 * max(values), 1.5 * statistics.median(values)))
    return figure


def _by_count(results: list[Result], column: Column) -> list[Result]:
    """Each run as a point on the curve of its share of active memories. One memory is on both."""
    return [
        Result({"label": f"{share:.0%} active"}, {"by_count": {str(count): value}})
        for share in ACTIVE_SHARES
        for run, figures in results
        for count, top_k in [_routing(run)]
        for value in column.values([figures])
        if count == 1 or top_k == count * share
    ]


def _routing(run: dict[str, Any]) -> tuple[int, int]:
    return run["model"].get("num_memories", 4), run["model"].get("top_k", 2)
