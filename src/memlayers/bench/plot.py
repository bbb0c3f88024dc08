"""The picture: bars for most suites, and curves for those that vary the length."""

from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memlayers.bench.cases import OURS
from memlayers.bench.peers import PACKAGES
from memlayers.bench.report import Row

CURVES = ("lengths", "history")
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#777777")
_IMPLEMENTATIONS = (OURS, *PACKAGES)
_LINES = dict(zip(_IMPLEMENTATIONS, ("-", "--", ":", "-.", "-.", "--"), strict=True))


def plot(rows: list[Row], title: str) -> Figure:
    timed = [row for row in rows if row["wall_ms"] and (row["correct"] or _is_peer(row))]
    suites = [(name, list(group)) for name, group in groupby(timed, lambda row: row["suite"])]
    heights = [
        3.6 if name in CURVES else 1.2 + 0.2 * len({_bar(row) for row in group})
        for name, group in suites
    ] or [1]
    figure = Figure(figsize=(13, 0.4 + sum(heights)), layout="constrained")
    figure.suptitle(title)
    strips: Any = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)
    for (name, group), (strip,) in zip(suites, strips, strict=False):
        # Users feel an op's time on the GPU, but a model's on the wall.
        of_ops = name not in ("layers", "models", "batches", "decode", "history")
        clock = "gpu_ms" if of_ops and any(row["gpu_ms"] for row in group) else "wall_ms"
        time = "GPU time (ms)" if clock == "gpu_ms" else "wall time (ms)"
        passes = list(dict.fromkeys(row["pass"] for row in group))
        panels = [(pass_, clock, time) for pass_ in passes]
        memory = ("state_mib", "state") if name == "history" else ("extra_mib", "extra memory")
        panels.append((passes[-1], memory[0], f"{memory[1]} (MiB)"))
        all_axes = strip.subplots(1, len(panels), sharey=name not in CURVES)
        for axes, (pass_, key, label) in zip(all_axes, panels, strict=True):
            shown = [row for row in group if row["pass"] == pass_ and row[key]]
            if name in CURVES:
                _curves(axes, shown, key, label)
            else:
                _bars(axes, shown, key, label, list(dict.fromkeys(map(_bar, group))))
            axes.set_title(f"{name}: {pass_}", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
        legend = dict(zip(*all_axes[0].get_legend_handles_labels()[::-1], strict=True))
        strip.legend(legend.values(), legend, loc="outside right upper", frameon=False, fontsize=8)
    return figure


def _is_peer(row: Row) -> bool:
    return row["implementation"] != OURS


def _bar(row: Row) -> tuple[str, str]:
    return row["name"], row["implementation"]


def _bars(axes: Axes, rows: list[Row], key: str, label: str, bars: list[tuple[str, str]]) -> None:
    names = list(dict.fromkeys(name for name, _ in bars))
    places = {bar: index + 0.4 * names.index(bar[0]) for index, bar in enumerate(bars)}
    for row in rows:
        by = row["implementation"]
        colour = _COLOURS[_IMPLEMENTATIONS.index(by)]
        drawn = axes.barh(places[_bar(row)], row[key], 0.9, color=colour, label=by)
        axes.bar_label(drawn, fmt="{:,.0f}" if row[key] >= 100 else "%.3g", padding=2, fontsize=7)
    firsts = [min(place for bar, place in places.items() if bar[0] == name) for name in names]
    axes.set_yticks(firsts, names, fontsize=8)
    axes.set(xlabel=label, ylim=(max(places.values()) + 0.8, -0.8))
    axes.margins(x=0.15)


def _curves(axes: Axes, rows: list[Row], key: str, label: str) -> None:
    series = list(dict.fromkeys(row["series"] for row in rows))
    for name, by in dict.fromkeys((row["series"], row["implementation"]) for row in rows):
        points = [row for row in rows if (row["series"], row["implementation"]) == (name, by)]
        axes.loglog(
            [row["length"] for row in points],
            [row[key] for row in points],
            f"o{_LINES[by]}",
            color=_COLOURS[series.index(name)],
            label=f"{name}, {by}",
            markersize=3,
        )
    lengths = sorted({row["length"] for row in rows})
    axes.set_xticks(lengths, [f"{length / 1024:g}k" for length in lengths])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel=label)
