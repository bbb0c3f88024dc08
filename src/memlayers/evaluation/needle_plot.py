"""Heat maps of the needle tasks, by length and depth."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from memlayers.tasks.needles import DECILES


def plot_needles(records: Sequence[dict[str, Any]], title: str = "", gains: bool = False) -> Figure:
    """A panel for each task among `summarise`'s records. Set `gains` if it had a baseline."""
    tasks = list(dict.fromkeys(record["task"] for record in records))
    columns = min(2, len(tasks))
    rows, lengths = -(-len(tasks) // columns), len(records) // len(tasks)
    size = (1 + 6 * columns, 0.5 + rows * (1 + 0.45 * lengths))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, parse_math=False)
    largest = max(abs(cell or 0) for record in records for cell in record["by_depth"])
    low, high = (-max(largest, 1), max(largest, 1)) if gains else (0, 100)
    number = "{:+.1f}" if gains else "{:.0f}"
    for index, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, index + 1)
        shown = [record for record in records if record["task"] == task]
        cells = np.array([record["by_depth"] for record in shown], float)  # None becomes NaN
        image = axes.pcolormesh(cells, cmap="RdBu" if gains else "Blues", vmin=low, vmax=high)
        for (row, decile), cell in np.ndenumerate(cells):
            count = shown[row]["needles_by_depth"][decile]
            style: Any = {"ha": "center", "color": "white" if abs(cell) > 0.6 * high else "black"}
            score = "–" if np.isnan(cell) else number.format(cell)
            axes.text(decile + 0.5, row + 0.5, score, fontsize=9, **style)
            axes.text(decile + 0.5, row + 0.85, f"n={count}", fontsize=6.5, **style)
        axes.set_xticks(range(DECILES + 1), [f"{100 * n // DECILES}" for n in range(DECILES + 1)])
        axes.set_yticks(np.arange(len(shown)) + 0.5, [f"{one['length']:,}" for one in shown])
        axes.set(title=task, xlabel="depth of the needle (%)", ylabel="tokens")
        axes.invert_yaxis()
    label = "gain (points)" if gains else "values found (%)"
    figure.colorbar(image, ax=figure.axes, label=label, aspect=12 * rows)
    return figure
