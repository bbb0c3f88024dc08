"""The figures, one record for each job, as JSON and as a table."""

from collections.abc import Sequence
from importlib.metadata import distributions
from itertools import groupby
from pathlib import Path
from typing import Any

from memlayers.bench.cases import OURS
from memlayers.bench.worker import Job
from memlayers.training.storage import write_record

Row = dict[str, Any]

_LIBRARIES = ("memlayers", "torch", "triton", "transformers", "fla-core", "flash-qla", "tilelang")
_COLUMNS = {
    "gpu_ms": "GPU ms",
    "wall_ms": "Wall ms",
    "extra_mib": "Extra MiB",
    "first_call_s": "First s",
    "ours_over_peer": "Ours/peer",
    "over_floor": "x floor",
    "error": "Error",
}


class Report:
    def __init__(self, jobs: Sequence[Job], machine: dict[str, Any], out: Path) -> None:
        installed = {d.name.replace("_", "-"): d.version for d in distributions() if d.name}
        self.machine, self.out = machine, out
        self.versions = {name: installed[name] for name in _LIBRARIES if name in installed}
        self.rows: list[Row] = [
            {
                "suite": job.suite,
                "name": job.case.name,
                "series": job.case.series,
                "length": job.case.length,
                "implementation": job.implementation,
                "pass": job.pass_,
                **dict.fromkeys([*_COLUMNS, "floor_ms", "correct", "failure"]),
                "refusal_lifted": False,
            }
            for job in jobs
        ]

    @property
    def title(self) -> str:
        machine = self.machine
        threads = f", {machine['threads']} threads" if machine["device"].endswith("CPU") else ""
        return (
            f"{machine['device']}{threads}, {machine['dtype']}: "
            f"{machine['bytes_per_second'] / 1e9:,.0f} GB/s, {machine['flops'] / 1e12:.3g} TFLOP/s"
        )

    @property
    def faults(self) -> list[Row]:
        """Our own calls that failed, or gave a wrong result."""
        ours = (row for row in self.rows if row["implementation"] == OURS)
        return [row for row in ours if row["failure"] or not row["correct"]]

    def update(self, index: int, figures: Row) -> None:
        row = self.rows[index]
        row.update(figures)
        self._compare([other for other in self.rows if _work(other) == _work(row)])
        write_record(self.out / "bench.json", self.record())
        (self.out / "bench.md").write_text(self.table(), encoding="utf-8")

    def record(self) -> dict[str, Any]:
        return {"machine": self.machine, "versions": self.versions, "rows": self.rows}

    def progress(self, index: int) -> str:
        row = self.rows[index]
        return f"{row['name']}, {row['implementation']}, {row['pass']}: {_note(row) or 'checked'}"

    def table(self) -> str:
        """Markdown that also reads well as text. A cell lists its row's passes."""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        parts = [f"{self.title}\n{versions}"]
        for suite, rows in groupby(self.rows, lambda row: row["suite"]):
            parts += _suite_table(suite, list(rows))
        return "\n\n".join(parts) + "\n"

    def _compare(self, rows: list[Row]) -> None:
        """Ratios use GPU time where there is one. A wrong result of ours earns none."""
        ours = rows[0]
        if not (ours["correct"] and ours["wall_ms"]):
            return
        machine, clock = self.machine, "gpu_ms" if ours["gpu_ms"] else "wall_ms"
        moving = ours["least_bytes"] / machine["bytes_per_second"]
        floor = 1e3 * max(moving, ours["least_flops"] / machine["flops"])
        for row in rows:
            time = row[clock]
            row["floor_ms"], row["over_floor"] = floor, time and time / floor
            if row is not ours:
                row["ours_over_peer"] = time and ours[clock] / time


def _work(row: Row) -> tuple[str, str, str]:
    return row["suite"], row["name"], row["pass"]


def _note(row: Row) -> str:
    notes = [row["failure"]]
    if row["correct"] is False:
        notes.append("not finite" if row["error"] is None else "error above the tolerance")
    if row["refusal_lifted"]:
        notes.append("FLA refuses this on Hopper with this Triton; lifted for the timing")
    return "; ".join(filter(None, notes))


def _suite_table(suite: str, rows: list[Row]) -> list[str]:
    columns = [key for key in _COLUMNS if any(row[key] is not None for row in rows)]
    lines, notes = [["Work", "By", *(_COLUMNS[key] for key in columns)]], []
    for (name, by), group in groupby(rows, lambda row: (row["name"], row["implementation"])):
        passes, marks = list(group), ""
        for row in filter(_note, passes):
            note = f"{row['pass']}: {_note(row)}"
            notes += [] if note in notes else [note]
            marks += f" [{notes.index(note) + 1}]"
        cells = (" / ".join(_number(key, row[key]) for row in passes) for key in columns)
        lines.append([name if by == OURS else "", by + marks, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    heading = f"## {suite} ({' / '.join(dict.fromkeys(row['pass'] for row in rows))})"
    return [heading, table, *(f"[{number}] {note}" for number, note in enumerate(notes, 1))]


def _number(key: str, value: float | None) -> str:
    if value is None:
        return "-"
    if key == "error":
        return f"{value:.0e}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
