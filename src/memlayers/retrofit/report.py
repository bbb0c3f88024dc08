"""Scores models on the same text and the same needles, and sets them side by side."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from memlayers.evaluation.hits import PAPER_TOKENS, hit_distances, rare_count
from memlayers.evaluation.needle_plot import plot_needles
from memlayers.evaluation.needles import MEAN, Z_95, Outcome, score_needles, summarise
from memlayers.evaluation.perplexity import cut_windows, split_documents, token_losses
from memlayers.markdown import markdown_table
from memlayers.model.config import ATTENTION
from memlayers.retrofit.settings import ReportSettings, RetrofitSettings
from memlayers.tasks.needles import TASKS, Needles
from memlayers.training.batches import PackedRows
from memlayers.training.tokens import read_ids

LENGTHS = [2048, 4096, 8192, 16384]
GPU_SIZES = ReportSettings(lengths=LENGTHS, samples=100, tokens=1 << 19)
CPU_SIZES = ReportSettings(lengths=LENGTHS, samples=10, tokens=1 << 15)
LARGE_FOR_A_CPU = 10**7  # parameters; a larger model is scored at the first length alone
NEEDLE_BATCH_TOKENS = 1 << 21  # for fixed-size states; attention keeps every token, so has fewer
ATTENTION_BATCH_TOKENS = 1 << 15

Table = tuple[list[str], list[list[str]]]  # the header, and the rows


class Scores(NamedTuple):
    # By measure and length: each window's summed loss, and its number of tokens.
    losses: dict[tuple[str, int], tuple[np.ndarray, np.ndarray]]
    outcomes: list[Outcome]


class Exam:
    """What every model is asked. Making it refuses whatever could not be scored later."""

    def __init__(
        self,
        settings: RetrofitSettings,
        tokenizer: PreTrainedTokenizerFast,
        rows: PackedRows,
        valid: PackedRows,
        device: torch.device,
        parameters: int,
    ) -> None:
        given, on_cpu = settings.report, device.type == "cpu"
        sizes: Any = CPU_SIZES if on_cpu else GPU_SIZES
        by_default = sizes.lengths[: 1 if on_cpu and parameters > LARGE_FOR_A_CPU else None]
        self.lengths = sorted(set(given.lengths or by_default))
        self.samples, tokens = given.samples or sizes.samples, given.tokens or sizes.tokens
        self.needles = Needles(tokenizer, valid.ids)
        for task in TASKS:
            self.needles.samples(task, self.lengths[0], self.samples)

        long = ids = valid.ids[:tokens]
        if given.text:
            long = read_ids(given.text, tokenizer, settings.data.text_field, tokens)
        documents = split_documents(long, valid.end_id)
        self.windows = {("long text", n): cut_windows(documents, n) for n in self.lengths}
        windows = cut_windows(split_documents(ids, valid.end_id), valid.context)
        self.windows["validation", valid.context] = windows
        training = rows.ids[:PAPER_TOKENS]
        self.is_hit = hit_distances(windows, training, rare_count(len(training))).numpy() > 0

    def score(self, model: PreTrainedModel) -> Scores:
        losses = {}
        for (name, length), windows in self.windows.items():
            by_token = token_losses(model, windows).double().numpy()
            starts = np.cumsum([0, *(len(window) - 1 for window in windows[:-1])])
            groups = {name: np.ones(len(by_token), bool)}
            if name == "validation":
                groups |= {"AR hits": self.is_hit, "other tokens": ~self.is_hit}
            for group, mask in groups.items():
                sums, counts = (np.add.reduceat(x, starts) for x in (by_token * mask, 1 * mask))
                losses[group, length] = sums, counts
        grows = ATTENTION in model.config.mixers
        room = ATTENTION_BATCH_TOKENS if grows else NEEDLE_BATCH_TOKENS
        outcomes = []
        for length in self.lengths:
            batch_size = max(1, min(room // length, GPU_SIZES.samples or 1))
            outcomes += score_needles(
                model, self.needles, [length], self.samples, batch_size=batch_size
            )
        return Scores(losses, outcomes)


def compare(scores: Mapping[str, Scores], pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Each model's figures, and those of each pair of a model and its baseline."""
    return {
        "scores": {
            name: {"perplexity": _perplexities(own), "needles": summarise(own.outcomes)}
            for name, own in scores.items()
        },
        "comparisons": [
            {
                "model": name,
                "baseline": baseline,
                "perplexity": _changes(scores[name], scores[baseline]),
                "needles": summarise(scores[name].outcomes, scores[baseline].outcomes),
            }
            for name, baseline in pairs
        ],
    }


def _perplexities(scores: Scores) -> list[dict[str, Any]]:
    return [
        {"measure": measure, "length": length, "tokens": int(counts.sum())}
        | {"perplexity": float(np.exp(sums.sum() / counts.sum())) if counts.any() else None}
        for (measure, length), (sums, counts) in scores.losses.items()
    ]


def _changes(scores: Scores, baseline: Scores) -> list[dict[str, Any]]:
    """In percent, with half of a 95% interval. Windows are the units, paired between the models."""
    records = []
    for (measure, length), (sums, counts) in scores.losses.items():
        change = margin = None
        gaps = sums - baseline.losses[measure, length][0]
        if windows := np.count_nonzero(counts):
            gap = gaps.sum() / counts.sum()
            change = 100 * math.expm1(gap)
        if windows > 1:
            error = np.linalg.norm(gaps - gap * counts) / counts.sum()
            margin = float(100 * math.exp(gap) * Z_95 * error * (windows / (windows - 1)) ** 0.5)
        records.append({"measure": measure, "length": length, "change": change, "margin": margin})
    return records


def tables(report: Mapping[str, Any]) -> list[Table]:
    """The models side by side; then the changes, of perplexity in percent and needles in points."""

    def cell(record: dict[str, Any], key: str, form: str) -> str:
        if record[key] is None:
            return "–"
        margin = record.get("margin")
        return f"{record[key]:{form}}" + ("" if margin is None else f" ± {margin:{form[-3:]}}")

    def table(columns: Mapping[str, Any], signed: bool) -> Table:
        rows: dict[tuple[str, str], list[str]] = {}
        for figures in columns.values():
            for record in figures["perplexity"]:
                name = f"{record['measure']}, {'%' if signed else 'perplexity'}"
                text = cell(record, *(("change", "+.2f") if signed else ("perplexity", ",.2f")))
                rows.setdefault((name, f"{record['length']:,}"), []).append(text)
            for record in figures["needles"]:
                if record["task"] == MEAN or not signed:
                    name = f"needles, {record['task']}"
                    text = cell(record, "score", "+.1f" if signed else ".1f")
                    rows.setdefault((name, f"{record['length']:,}"), []).append(text)
        return ["", "tokens", *columns], [[*label, *cells] for label, cells in rows.items()]

    pairs = {f"{pair['model']} − {pair['baseline']}": pair for pair in report["comparisons"]}
    return [table(report["scores"], False), table(pairs, True)]


def markdown(report: Mapping[str, Any]) -> str:
    return "\n".join(markdown_table(*table) for table in tables(report))


def write_pages(report: Mapping[str, Any], folder: Path, maps: Mapping[str, tuple]) -> None:
    """report.md, and under each name in `maps` the needle gains of that model over its baseline."""
    (folder / "report.md").write_text(markdown(report), encoding="utf-8")
    gains = {(pair["model"], pair["baseline"]): pair["needles"] for pair in report["comparisons"]}
    for name, pair in maps.items():
        if pair in gains:
            plot_needles(gains[pair], " − ".join(pair), gains=True).savefig(folder / name, dpi=130)
