"""Language modelling at matched state size (arXiv 2605.31163, table 2), on the user's text."""

from matplotlib.figure import Figure

from memlayers.evaluation.hits import DISTANCES
from memlayers.experiments import language_model, report
from memlayers.experiments.language_model import SCORES, SIZES, draw_losses, make_run
from memlayers.experiments.report import Column, Table
from memlayers.experiments.runs import MAIN_PRESETS, Plan, Request, Result, with_state_of

# The size of the Bayesian model whose state the others match, and `make_run`'s numbers.
GRIDS = {"quick": ("tiny", (256, 2, 6e-3)), "paper": ("small", (1024, 3, 2e-3))}
SEEDS = {"quick": 1, "paper": 3}

_HITS = {
    "Others": Column("perplexity", "others", ".2f"),
    "All hits": SCORES["On AR hits"],
    **{f"{a}–{b} back": Column("perplexity", f"{a}-{b}", ".1f") for a, b in DISTANCES},
}

measure = language_model.measure


def plan(request: Request) -> Plan:
    size, training = GRIDS[request.scale]
    reference = {"preset": "bayesian", "size": size}
    runs = [
        make_run(request, preset, with_state_of(reference, preset), *training)
        for preset in request.presets or MAIN_PRESETS
    ]
    yield request.repeat(runs, SEEDS[request.scale])


def tables(results: list[Result]) -> list[Table]:
    first = results[0].figures
    hits = (
        f"Perplexity on {first['scored_tokens']['hits']:,} AR hits, whose pairs have a count of "
        f"at most {first['rare_count']} in the training text"
    )
    return [
        report.table("Sizes; a state counts M and P of every memory", results, SIZES),
        report.table(f"After {first['tokens']:,} tokens", results, SCORES),
        report.table(hits, results, _HITS),
    ]


def plot(results: list[Result]) -> Figure:
    figure, (losses, *others) = report.panels(2, 3, height=3.2)
    draw_losses(losses, results)
    columns = {"All tokens": SCORES["Perplexity"], **_HITS}
    del columns["Others"]  # they are nearly all tokens
    for axes, (title, column) in zip(others, columns.items(), strict=True):
        report.draw_dots(axes, results, column, title)
        axes.set_xlabel("Perplexity")
    return figure
