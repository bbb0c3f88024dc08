"""One run of the language experiments: it trains a model and scores it, and keeps no weights."""

import statistics
from dataclasses import replace
from typing import Any

import torch
from matplotlib.axes import Axes

from memlayers import MemoryConfig, MemoryForCausalLM
from memlayers.evaluation.hits import hit_perplexity
from memlayers.evaluation.perplexity import perplexity, split_documents
from memlayers.experiments import report
from memlayers.experiments.report import Column
from memlayers.experiments.runs import Figures, Request, Result, Run, set_starts
from memlayers.training.batches import PackedRows
from memlayers.training.loop import Trainer
from memlayers.training.plan import model_sizes
from memlayers.training.settings import TrainSettings

STEP_TOKENS = {"quick": 1024, "paper": 16384}
REPORTS = 12
LONG_DOCUMENTS = 4  # each is scored over twice the longest context

SIZES = {
    "Parameters": Column("parameters", style=",.0f"),
    "Active": Column("active_parameters", style=",.0f"),
    "State": Column("state_size", style=",.0f"),
    "Active state": Column("active_state_size", style=",.0f"),
}
SCORES = {
    "Training loss": Column("final_train_loss"),
    "Validation loss": Column("final_valid_loss"),
    "Perplexity": Column("perplexity", "all", ".2f"),
    "On AR hits": Column("perplexity", "hits", ".1f"),
}


def make_run(
    request: Request, label: str, model: dict[str, Any], context: int, passes: int, rate: float
) -> Run:
    texts, step_tokens = request.texts, STEP_TOKENS[request.scale]
    assert texts is not None
    if (tokens := texts.spans["train"].tokens) < step_tokens:
        raise ValueError(
            f"--text gives {tokens:,} tokens to train on, "
            f"and one step at the {request.scale} scale takes {step_tokens:,}"
        )
    steps = passes * (tokens // step_tokens)
    return {
        "label": label,
        "model": model | {"vocab_size": texts.vocab_size},
        "context": context,
        "train": {"steps": steps, "batch_size": step_tokens // context, "learning_rate": rate},
        "text": {name: texts.digests[name] for name in ("train", "valid")},
    }


def measure(run: Run, request: Request) -> Figures:
    texts, context, settings = request.texts, run["context"], TrainSettings(**run["train"])
    assert texts is not None
    train_ids, valid_ids = (texts.spans[name].ids() for name in ("train", "valid"))
    torch.manual_seed(settings.seed)
    model = MemoryForCausalLM(MemoryConfig.from_preset(**run["model"]))
    set_starts(model, run)
    settings = replace(settings, log_every=-(-run["train"]["steps"] // REPORTS))
    trainer = Trainer(model, settings, cuda_graph=request.cuda_graph)
    reports = trainer.train(PackedRows(train_ids, texts.end_id, context, settings.seed))
    if run.get("alone"):  # the median leaves out the steps that compile and capture
        seconds = statistics.median(each.seconds / each.steps_covered for each in reports)
        return {"step_ms": 1e3 * seconds}

    valid_rows, train_loss, valid_loss = PackedRows(valid_ids, texts.end_id, context), {}, {}
    for progress in reports:
        tokens = progress.step * settings.batch_size * context
        train_loss[tokens / 1e6] = progress.figures["loss"]
        valid = trainer.evaluate(valid_rows.in_order(settings.batch_size))
        valid_loss[tokens / 1e6] = valid["loss"]
    figures: Figures = model_sizes(model) | {
        "tokens": tokens,
        "final_train_loss": progress.figures["loss"],
        "final_valid_loss": valid["loss"],
        "balance_loss": valid["balance_loss"] or None,
        "train_loss": train_loss,
        "valid_loss": valid_loss,
    }
    with trainer.autocast():
        documents = split_documents(valid_ids, texts.end_id)
        hits = hit_perplexity(model, documents, train_ids, context, settings.batch_size)
        figures |= {"perplexity": hits["perplexity"], "scored_tokens": hits["tokens"]}
        figures["rare_count"] = hits["max_count"]
        if contexts := run.get("long_contexts"):
            documents = sorted(split_documents(texts.spans["long"].ids(), texts.end_id), key=len)
            documents = [each[: 2 * contexts[-1] + 1] for each in documents[-LONG_DOCUMENTS:]]
            figures["long_perplexity"] = {
                length: perplexity(model, documents, length)["perplexity"]
                for length in contexts
                if length < len(documents[-1])
            }
    return figures


def draw_losses(axes: Axes, results: list[Result]) -> None:
    report.draw_curves(axes, results, "valid_loss", marked=False)
    report.draw_curves(axes, results, "train_loss", ":", marked=False)
    report.add_legend(axes)
    axes.set(title="Loss (dotted: training)", xlabel="Million tokens")
    axes.locator_params("x", nbins=5)
    # The steep start would squeeze the differences out of sight.
    curves = [list(f[name].values()) for _, f in results for name in ("train_loss", "valid_loss")]
    if curves:
        low, high = min(map(min, curves)), max(curve[len(curve) // 4] for curve in curves)
        axes.set_ylim(low - 0.05, high + 0.05)
