"""Tables and plots of results. Runs with one label are seeds: they give a mean and its spread."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memlayers.experiments.runs import Figures, Result

COLOURS = {
    "bayesian": "#0072B2",
    "gated_deltanet": "#E69F00",
    "mamba2": "#CC79A7",
    "mom": "#009E73",
    "mom_bayesian": "#56B4E9",
    "linear_attention": "#777777",
    "transformer": "#000000",
}
_OTHER_COLOURS = ("#D55E00", "#882255", "#999933", "#332288", "#44AA99")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class Column(NamedTuple):
    figure: str
    point: Any = None  # of a curve
    style: str = ".3f"

    def values(self, seeds: Iterable[Figures]) -> list[float]:
        found = (figures.get(self.figure) for figures in seeds)
        if self.point is not None:
            found = (curve.get(str(self.point)) for curve in found if curve)
        return [value for value in found if value is not None]

    def text(self, seeds: Iterable[Figures]) -> str:
        if not (values := self.values(seeds)):
            return "–"
        mean, deviation = mean_and_deviation(values)
        is_fixed = len(values) == 1 or isinstance(values[0], int)
        return f"{mean:{self.style}}" + ("" if is_fixed else f" ± {deviation:{self.style}}")


def mean_and_deviation(values: list[float]) -> tuple[float, float]:
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0


def by_label(results: Iterable[Result]) -> dict[str, list[Figures]]:
    groups = defaultdict(list)
    for run, figures in results:
        groups[run["label"]].append(figures)
    return groups


def where(results: Iterable[Result], **settings: Any) -> list[Result]:
    return [each for each in results if all(each.run.get(k) == v for k, v in settings.items())]


def points_of(results: Iterable[Result], curve: str) -> list[str]:
    return sorted({x for _, figures in results for x in figures.get(curve, {})}, key=float)


def along(results: list[Result], curve: str, style: str = ".3f") -> dict[str, Column]:
    """A column for each point of a curve."""
    return {x: Column(curve, x, style) for x in points_of(results, curve)}


def table(title: str, results: list[Result], columns: Mapping[str, Column]) -> Table:
    rows = [
        [label, str(len(seeds)), *(column.text(seeds) for column in columns.values())]
        for label, seeds in by_label(results).items()
        if any(column.values(seeds) for column in columns.values())
    ]
    return Table(title, ["Model", "Seeds", *columns], rows)


def panels(rows: int, columns: int, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(4.6 * columns, 0.3 + height * rows), layout="constrained")
    figure.subplots(rows, columns)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def draw_curves(
    axes: Axes, results: list[Result], curve: str, line: str = "-", marked: bool = True
) -> None:
    """Each label's mean, in a band of one standard deviation. Dotted lines get no legend entry."""
    groups, other_colours = by_label(results), cycle(_OTHER_COLOURS)
    # Hollow marks of different shapes keep curves visible where they coincide.
    for (label, seeds), marker in zip(groups.items(), cycle("osD^vP<>")):
        colour = COLOURS.get(label) or next(other_colours)
        points = points_of(where(results, label=label), curve)
        found = sorted((float(x), Column(curve, x).values(seeds)) for x in points)
        if spreads := [(x, *mean_and_deviation(values)) for x, values in found if values]:
            xs, means, deviations = np.array(spreads).T
            style: dict[str, Any] = {"marker": marker, "fillstyle": "none"} if marked else {}
            axes.plot(xs, means, ls=line, c=colour, label=None if line == ":" else label, **style)
            low, high = means - deviations, means + deviations
            axes.fill_between(xs, low, high, color=colour, alpha=0.15, linewidth=0)


def add_legend(target: Axes | Figure) -> None:
    """On some axes, of their curves; on a figure, of all its curves, and beside them."""
    all_axes = target.axes if isinstance(target, Figure) else [target]
    entries = {
        label: handle
        for axes in all_axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    place: Any = {"loc": "outside right center"} if isinstance(target, Figure) else {}
    if entries:
        target.legend(entries.values(), entries, frameon=False, fontsize=8, **place)


def doubling_axis(axes: Axes, points: Iterable[Any], label: str) -> None:
    """A logarithmic x axis, marked at `points`."""
    if ticks := sorted(map(float, points)):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{x:,.0f}" for x in ticks])
        axes.set_xticks([], minor=True)
    axes.set_xlabel(label)


def draw_dots(axes: Axes, results: list[Result], column: Column, title: str) -> None:
    """A row for each label, with a dot for each seed and a stroke at their mean."""
    groups = by_label(results)
    for row, (label, seeds) in enumerate(groups.items()):
        if values := column.values(seeds):
            colour = COLOURS.get(where(results, label=label)[0].run["model"]["preset"], "#D55E00")
            axes.plot(values, [row] * len(values), "o", color=colour, markersize=4, alpha=0.7)
            axes.plot(statistics.fmean(values), row, "|", color=colour, markersize=11)
    axes.set_yticks(range(len(groups)), list(groups), fontsize=8)
    axes.set(title=title, ylim=(max(len(groups), 1) - 0.5, -0.5))
    axes.locator_params("x", nbins=4)
    if not axes.lines:
        axes.set_xticks([])
        axes.text(0.5, 0.5, "Not measured", ha="center", transform=axes.transAxes)
    axes.grid(axis="y", color="0.93")
