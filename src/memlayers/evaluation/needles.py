"""Scores any causal model on the needle tasks, as RULER does: is the value in the greedy reply?"""

import logging
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from memlayers.evaluation.perplexity import scoring
from memlayers.tasks.needles import DECILES, TASKS, Needles

logger = logging.getLogger(__name__)

MEAN = "mean"  # stands for all tasks, each with the same weight
Z_95 = statistics.NormalDist().inv_cdf(0.975)


class Outcome(NamedTuple):
    """One sample's result, with a depth and a finding for each value that was asked for."""

    task: str
    length: int
    values: list[str]
    depths: list[float]
    found: list[bool]
    reply: str


def score_needles(
    model: PreTrainedModel,
    needles: Needles,
    lengths: Sequence[int],
    samples: int = 100,
    tasks: Sequence[str] = tuple(TASKS),
    batch_size: int = 64,
    seed: int = 0,
) -> list[Outcome]:
    """`samples` outcomes for each task and length. The same arguments give the same prompts."""
    outcomes = []
    with scoring(model, max(lengths)):
        for length in sorted(set(lengths)):  # so one that is too short is refused early
            logger.info("Scoring needles at %d tokens", length)
            for task in tasks:
                drawn = needles.samples(task, length, samples, seed)
                for first in range(0, samples, batch_size):
                    batch = drawn[first : first + batch_size]
                    prompts = np.stack([sample.prompt for sample in batch])
                    replies = _replies(model, needles.tokenizer, prompts, TASKS[task].reply_tokens)
                    for (_, values, depths), reply in zip(batch, replies, strict=True):
                        found = [value in reply.lower() for value in values]
                        outcomes.append(Outcome(task, length, values, depths, found, reply))
    return outcomes


def _replies(model: Any, tokenizer: Any, prompts: np.ndarray, tokens: int) -> list[str]:
    ids = torch.from_numpy(prompts).to(model.device).long()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=tokens,
        use_cache=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        # A model's own settings may sample, or punish the very copying that is tested.
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
    )
    return tokenizer.batch_decode(output[:, ids.shape[1] :].tolist(), skip_special_tokens=True)


def summarise(
    outcomes: Sequence[Outcome], baseline: Sequence[Outcome] | None = None
) -> list[dict[str, Any]]:
    """A record for each length and task, and for the tasks' mean, in percent of values found.

    Each has `score`, `margin` (half of its 95% interval) and `samples`, and for each decile of
    depth `by_depth` and `needles_by_depth`. With another model's outcomes on the same samples as
    `baseline`, scores are gains over it, and the margins are those of paired differences.
    """
    if baseline is not None and [one[:4] for one in outcomes] != [one[:4] for one in baseline]:
        raise ValueError("the baseline was scored on other samples")
    groups: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for index, outcome in enumerate(outcomes):
        points = 100.0 * np.array(outcome.found)
        if baseline is not None:
            points -= 100.0 * np.array(baseline[index].found)
        groups[outcome.length][outcome.task].append(np.stack([points, outcome.depths]))
    records = []
    for length, tasks in groups.items():
        parts = [_figures(np.stack(samples, 1)) for samples in tasks.values()]
        for task, figures in zip([*tasks, MEAN], [*parts, _mean_figures(parts)], strict=True):
            records.append({"task": task, "length": length} | figures)
    return records


def _figures(samples: np.ndarray) -> dict[str, Any]:
    """From the points and the depths, each [samples, values]."""
    points, depths = samples
    scores = points.mean(1)  # a sample's values are not independent, so it counts once
    cells = [points[(depths * DECILES).astype(int) == decile] for decile in range(DECILES)]
    margin = Z_95 * scores.std(ddof=1) / len(scores) ** 0.5 if len(scores) > 1 else None
    return {
        "score": float(scores.mean()),
        "margin": None if margin is None else float(margin),
        "samples": len(scores),
        "by_depth": [_mean(cell) for cell in cells],
        "needles_by_depth": [len(cell) for cell in cells],
    }


def _mean_figures(parts: list[dict[str, Any]]) -> dict[str, Any]:
    margins = [part["margin"] for part in parts]
    return {
        "score": _mean(part["score"] for part in parts),
        "margin": None if None in margins else float(np.linalg.norm(margins)) / len(parts),
        "samples": sum(part["samples"] for part in parts),
        "by_depth": [_mean(part["by_depth"][n] for part in parts) for n in range(DECILES)],
        "needles_by_depth": np.sum([part["needles_by_depth"] for part in parts], 0).tolist(),
    }


def _mean(scores: Iterable[float | None]) -> float | None:
    """None if there are no scores, or if one is missing."""
    scores = list(scores)
    return None if not scores or None in scores else float(np.mean(np.array(scores)))
