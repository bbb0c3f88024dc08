"""The demo: the paper's collision, computed, and three tiny models that learn to recall."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import nn

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.markdown import markdown_table
from memlayers.tasks.collision import FLOOD_START, WRITES, collision_trajectories
from memlayers.tasks.recall import RecallTask, accuracy
from memlayers.training.loop import Trainer
from memlayers.training.losses import Batch, Loss
from memlayers.training.settings import TrainSettings

logger = logging.getLogger(__name__)

PRESETS = ("gated_deltanet", "bayesian", "mom")
TASK = RecallTask(pairs=8, symbols=16)
TEST_ROWS = 256
LEARNED = 0.98  # the accuracy at which training stops
MAX_STEPS = 800
STEPS_PER_PAIR = 30

_RULE_NAMES = {"bayesian": "Bayesian", "delta": "Delta rule", "additive": "Additive"}
_COLOURS = {
    "bayesian": "#0072B2",
    "delta": "#E69F00",
    "gated_deltanet": "#E69F00",
    "additive": "#777777",
    "mom": "#009E73",
}

TitledTable = tuple[str, list[str], list[list[str]]]


def run_demo(out: Path, seed: int = 0) -> dict[str, Any]:
    """Writes demo.md and demo.png in `out`, and returns the figures behind them."""
    out.mkdir(parents=True, exist_ok=True)
    figures = {
        "collision": {rule: p.tolist() for rule, p in collision_trajectories().items()},
        "recall": {preset: learn_recall(preset, TASK, seed) for preset in PRESETS},
    }
    (out / "demo.md").write_text("\n".join(map(_markdown, tables(figures))), encoding="utf-8")
    _plot(figures).savefig(out / "demo.png", dpi=150)
    return figures


def learn_recall(preset: str, task: RecallTask, seed: int) -> dict[str, Any]:
    """Trains a tiny model on fresh rows until it recalls, and then scores it on others."""
    logger.info("Training %s to recall %d pairs", preset, task.pairs)
    started = time.perf_counter()
    torch.manual_seed(seed)
    config = MemoryConfig.from_preset(preset, size="tiny", vocab_size=task.vocab_size)
    model = MemoryForCausalLM(config)
    valid, test = task.sample(TEST_ROWS // 4), task.sample(TEST_ROWS)
    settings = TrainSettings(
        steps=MAX_STEPS, batch_size=32, learning_rate=3e-3, warmup=0.01, seed=seed
    )
    trainer, curve = Trainer(model, settings), []

    def fresh_rows(rows: range) -> Batch:
        # With all pairs from the start, a model can sit for long at guessing any stored value.
        pairs = min(task.pairs, 2 + trainer.step // STEPS_PER_PAIR)
        return replace(task, pairs=pairs).sample(len(rows))

    for report in trainer.train(fresh_rows):
        curve.append((report.step, trainer.evaluate([valid], _score)["accuracy"]))
        if curve[-1][1] >= LEARNED:
            break
    return {
        "parameters": model.num_parameters(),
        "steps": trainer.step,
        "accuracy": trainer.evaluate([test], _score)["accuracy"],
        "seconds": time.perf_counter() - started,
        "curve": curve,
    }


def _score(model: nn.Module, batch: Batch) -> Loss:
    right = accuracy(model(batch["input_ids"], use_cache=False).logits, batch["labels"])
    return Loss(-right, {"accuracy": right}, torch.ones_like(right))


def tables(figures: dict[str, Any]) -> list[TitledTable]:
    moments = {"After 40 writes of B": FLOOD_START, "After 60 writes of A": len(WRITES)}
    collision = [
        [f"{name} (t = {t})", *(f"{figures['collision'][rule][t - 1]:.5f}" for rule in _RULE_NAMES)]
        for name, t in moments.items()
    ]
    recall = [
        [name, *map("{:,}".format, (run["parameters"], run["steps"])), f"{run['accuracy']:.1%}"]
        for name, run in figures["recall"].items()
    ]
    return [
        (
            "Collision: the chance that B's key recalls B, and not the overlapping A",
            ["", *_RULE_NAMES.values()],
            collision,
        ),
        (
            f"Recall of {TASK.pairs} fresh pairs (guessing scores {1 / TASK.symbols:.1%})",
            ["Preset", "Parameters", "Steps", "Accuracy"],
            recall,
        ),
    ]


def _markdown(table: TitledTable) -> str:
    title, header, rows = table
    return f"## {title}\n\n{markdown_table(header, rows)}"


def _plot(figures: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    collision, recall = figure.subplots(1, 2)

    for rule, chances in figures["collision"].items():
        times = range(1, len(chances) + 1)
        collision.plot(times, chances, color=_COLOURS[rule], label=_RULE_NAMES[rule])
    collision.axvspan(FLOOD_START, len(WRITES), color="0.94", label="Flood of A")
    collision.axhline(0.5, color="0.6", linestyle=":", linewidth=1)
    collision.set(title="Does B survive an overlapping key?", xlabel="Writes")
    collision.set_ylabel("Chance that B's key recalls B")
    collision.legend(frameon=False, loc="lower left")

    for preset, run in figures["recall"].items():
        recall.plot(*zip(*run["curve"], strict=True), color=_COLOURS[preset], label=preset)
    recall.set(title=f"Learning to recall {TASK.pairs} pairs", xlabel="Training steps")
    recall.set_ylabel("Accuracy on held-out rows")
    recall.yaxis.set_major_formatter(PercentFormatter(1))
    recall.legend(frameon=False, loc="lower right")

    for axes in (collision, recall):
        axes.set(xlim=(0, None), ylim=(-0.02, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
