"""Trains a Gated DeltaNet that finds some needles and not all, so that gains and losses show.

Left alone, a small model starts to copy at a time that depends on luck. So this one starts with
weights that already lean that way, and first reads echoes. Its share of needle text then follows
its score on validation needles.
"""

import logging
import statistics
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from memlayers.evaluation.needles import MEAN, score_needles, summarise
from memlayers.model import MemoryConfig, MemoryForCausalLM
from memlayers.retrofit.study.plan import Study, needles_in, open_corpus
from memlayers.training.batches import PackedRows
from memlayers.training.loop import Trainer
from memlayers.training.settings import TrainSettings

logger = logging.getLogger(__name__)

AIM, TOLERANCE = 50.0, 22.0  # with the checks' own error, this keeps a teacher within 20 to 80
LEAST_SHARE, FIRST_SHARE, MOST_SHARE = 1 / 256, 1 / 32, 1 / 2  # of needle text
ECHO_SHARE, ECHO_UNTIL = 1 / 8, 0.25  # after a first stretch of echoes alone
VALIDATION_SEED = 1  # the report's needles have another


def train_teacher(study: Study) -> tuple[MemoryForCausalLM, dict[str, Any]]:
    """The model at the last check that was near enough the aim, or else at the nearest."""
    model, end = new_teacher(study), open_corpus(study.train).tokenizer.eos_token_id
    settings = TrainSettings(
        steps=study.teacher_steps, batch_size=2 * study.batch_size, log_every=study.check_every
    )
    trainer, count = Trainer(model, settings), study.check_every * settings.batch_size
    share, samples = FIRST_SHARE, max(1, study.samples // 4)
    rows = PackedRows(study.text(count, 1, share, echo_share=1), end, study.context)
    checks: list[dict[str, Any]] = []
    kept_miss = float("inf")
    for report in trainer.train(lambda numbers: rows(numbers)):  # noqa: B023  # the latest rows
        if report.step == 1 < trainer.steps:
            continue
        copy: Any = deepcopy(model)
        copy.to(trainer.dtype)
        needles = needles_in(study.valid)
        outcomes = score_needles(copy, needles, [study.context], samples, seed=VALIDATION_SEED)
        scores = {record["task"]: round(record["score"], 1) for record in summarise(outcomes)}
        loss = report.figures["loss"]
        checks.append({"step": report.step, "loss": loss, "needle_share": share, "needles": scores})
        logger.info("step %d: loss %.3f, needle share %.3f, %s", *checks[-1].values())
        if (miss := max(TOLERANCE, abs(scores[MEAN] - AIM))) <= kept_miss:
            kept, kept_miss, kept_checks = copy, miss, list(checks)

        progress = report.step / trainer.steps
        share = next_share(share, scores[MEAN], progress)
        text = study.text(count, 1 + report.step, share, ECHO_SHARE * (progress < ECHO_UNTIL))
        rows = PackedRows(text, end, study.context)
    return kept, {
        "parameters": model.num_parameters(),
        "tokens": kept_checks[-1]["step"] * settings.batch_size * study.context,
        "needle_share": statistics.mean(check["needle_share"] for check in kept_checks),
        "kept": kept_checks[-1],
        "checks": checks,
    }


def next_share(share: float, score: float, progress: float) -> float:
    """Steers the score into a band that rises through the middle of the run, up to the aim."""
    floor = (AIM - TOLERANCE / 2) * min(1, max(0, 2 * progress - 0.4))
    factor = 2 if score < floor else 1 / 2 if score > floor + TOLERANCE else 1
    return min(MOST_SHARE, max(LEAST_SHARE, share * factor))


@torch.no_grad()
def new_teacher(study: Study) -> MemoryForCausalLM:
    """Each layer starts by writing a token under the one before it, and by forgetting slowly."""
    tokenizer = open_corpus(study.train).tokenizer
    torch.manual_seed(0)
    config = MemoryConfig.from_preset(
        "gated_deltanet",
        study.size,
        intermediate_size=study.mlp,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
    )
    model: Any = MemoryForCausalLM(config)
    for layer in (block.mixer for block in model.model.layers):
        parts = layer.projections()
        parts["k"].copy_(parts["q"])
        layer.out_proj.weight.copy_(parts["v"].T)
        taps = layer.conv.weight.mul_(0.25).split(layer.qkv_widths)
        for own, position in zip(taps, (-1, -2, -1), strict=True):  # of q, k and v
            own[:, position] += 1
        layer.dynamics.A_log.fill_(-2)
    return model


def save_teacher(teacher: Any, study: Study, folder: Path) -> None:
    """In files that are small enough to move about."""
    teacher.to("cpu", torch.bfloat16).save_pretrained(folder, max_shard_size="16MB")
    open_corpus(study.train).tokenizer.save_pretrained(folder)
