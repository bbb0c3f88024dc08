"""Trains a small teacher, then sets the paper's method beside the exact start and the controls.

    python -m memlayers.retrofit.study TRAIN_TOKENS VALID_TOKENS LONG_TEXT --out DIR

The retrofits share one device. Each has a process, which compiles while the teacher trains.
"""

import logging
import math
import shutil
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

from memlayers.cli.output import stdout, with_plain_errors
from memlayers.evaluation.needles import score_needles, summarise
from memlayers.model import MemoryConfig, MemoryForCausalLM
from memlayers.retrofit.report import Exam, Scores, compare, markdown, write_pages
from memlayers.retrofit.run import REPORT, Arm, Job, score, train_arm
from memlayers.retrofit.settings import load_settings
from memlayers.tasks.needles import Needles
from memlayers.training.batches import PackedRows
from memlayers.training.documents import find_sources
from memlayers.training.folder import RunFolder
from memlayers.training.loop import Trainer
from memlayers.training.parallel import make_accelerator
from memlayers.training.settings import TrainSettings
from memlayers.training.storage import read_record, write_record
from memlayers.training.tokens import Corpus

logger = logging.getLogger("memlayers.retrofit")

STUDENTS: dict[str, dict[str, Any]] = {
    "paper": {"retrofit.start": "paper"},
    "exact": {"retrofit.start": "exact"},
    "exact-learned": {"retrofit.start": "exact", "model.learned_carry": True},
    "exact-next-token": {"retrofit.start": "exact", "retrofit.next_token": 1.0},
}
# Each control has the loss of these students.
CONTROLS = {
    "paper-control": ["paper"],
    "exact-control": ["exact", "exact-learned"],
    "next-token-control": ["exact-next-token", "paper"],  # the second is the paper's own pairing
}
MODELS = ["teacher", *CONTROLS, *STUDENTS]
# The teacher's rate starts to fall at the first score, and its training ends at the second.
COOLING_SCORE, HIGHEST_SCORE = 35.0, 65.0
COOLING_SHARE, WARMUP_STEPS, VALIDATION_SEED = 0.2, 100, 1
PARTS = 8  # of the needle text, which workers make at the same time


@dataclass(frozen=True)
class Study:
    train: Path
    valid: Path
    long_text: str
    out: Path
    size: str = "small"  # with the MLP below and tied embeddings, 15M parameters
    mlp: int = 896
    layers: tuple[int, ...] = (1, 3)
    context: int = 2048
    short: int = 256  # half of the needle text is documents this long, which teach recall sooner
    rows: int = 11_200  # of plain text, and as many again of needle text
    batch_size: int = 8  # the teacher's is twice this
    teacher_seconds: float = 75.0  # of training, at most
    check_every: int = 100
    steps: int = 400
    lengths: tuple[int, ...] = (2048, 4096, 8192, 16384)
    samples: int = 100
    tokens: int = 1 << 19

    def job(self, teacher: Path, ids: np.ndarray, overrides: dict[str, Any]) -> Job:
        corpus, valid = _corpus(self.train), _corpus(self.valid)
        settings = {
            "retrofit.layers": list(self.layers),
            "data.context": self.context,
            "train.batch_size": self.batch_size,
            "train.steps": self.steps,
            "train.log_every": 50,
            "report.text": self.long_text,
            "report.lengths": list(self.lengths),
            "report.samples": self.samples,
            "report.tokens": self.tokens,
        }
        end = corpus.tokenizer.eos_token_id
        rows = PackedRows(ids, end, self.context, seed=1)  # another order than the teacher's
        held_out = PackedRows(valid.ids[: self.tokens], end, self.context)
        return Job(load_settings(None, settings | overrides), teacher, corpus, rows, held_out)


QUICK: dict[str, Any] = {
    "size": "tiny",
    "mlp": 64,
    "layers": (1,),
    "context": 512,
    "rows": 64,
    "batch_size": 1,
    "teacher_seconds": 5.0,
    "check_every": 10,
    "steps": 8,
    "lengths": (512, 1024),
    "samples": 2,
    "tokens": 4096,
}


def run_study(study: Study, workers: int = len(MODELS)) -> dict[str, Any]:
    """With no workers, all runs in this process. A finished teacher in `study.out` is kept."""
    started, out = time.monotonic(), study.out
    find_sources([study.long_text])
    Corpus.open(study.valid, _corpus(study.train).tokenizer)
    if (out / REPORT).exists():
        raise FileExistsError(f"{out}: holds a finished study; choose another folder")
    scratch = out / ".study"
    shutil.rmtree(scratch, ignore_errors=True)
    _save(_new_teacher(study), study, scratch / "untrained")
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch)
        pools: list[Executor] = [
            ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,))
            for _ in range(workers)
        ] or [ThreadPoolExecutor(1)]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        pool_of = {name: pools[index % len(pools)] for index, name in enumerate(MODELS)}
        parts = [pools[n % len(pools)].submit(_needle_text, study, n) for n in range(PARTS)]
        for name in MODELS[:workers]:  # a fault here comes again in the real run, which reports it
            pool_of[name].submit(_warm_up, study, name, scratch)

        record = out / "teacher.json"
        if workers and not record.exists():
            train_teacher(replace(study, teacher_seconds=0, check_every=2), _plain_text(study))
        ids = np.concatenate([_plain_text(study), *(part.result() for part in parts)])
        np.save(scratch / "mix.npy", ids)
        if not record.exists():
            logger.info("%.0f s: training the teacher", time.monotonic() - started)
            teacher, figures = train_teacher(study, ids)
            _save(teacher, study, out / "teacher")
            write_record(record, figures)

        report = {"teacher": read_record(record), "runs": {}, "failures": {}}
        logger.info("%.0f s: retrofitting", time.monotonic() - started)
        jobs = {
            name: pool_of[name].submit(_train_and_score, study, name, scratch) for name in MODELS
        }
        scores = {}
        for name, job in jobs.items():
            if error := job.exception():  # the others' results are still worth having
                logger.error("%s failed: %s", name, error.__cause__ or error)
                report["failures"][name] = repr(error)
                continue
            report["runs"][name], scores[name] = job.result()
            logger.info("%.0f s: scored %s", time.monotonic() - started, name)

    pairs = [(student, name) for name, students in CONTROLS.items() for student in students]
    pairs += [(student, "teacher") for student in STUDENTS]
    report |= compare(scores, [pair for pair in pairs if set(pair) <= set(scores)])
    report["study"] = {k: str(x) if isinstance(x, Path) else x for k, x in asdict(study).items()}
    write_record(out / ("partial-report.json" if report["failures"] else REPORT), report)
    write_pages(report, out, {f"gains-{x}.png": (x, f"{x}-control") for x in ("paper", "exact")})
    return report


class SteeredTrainer(Trainer):
    """Holds its rate until told to cool, so that the run's length need not be known."""

    cooling_from: int | None = None

    def learning_rate(self, step: int) -> float:
        share = min(1, (step + 1) / WARMUP_STEPS)
        if self.cooling_from is not None:
            fall = (step - self.cooling_from) / (self.steps - self.cooling_from)
            share *= 1 - (1 - self.settings.final_learning_rate) * max(0, fall)
        return self.peak_rate * share

    def cool(self) -> None:
        self.cooling_from, self.steps = self.step, math.ceil((1 + COOLING_SHARE) * self.step)


def train_teacher(study: Study, ids: np.ndarray) -> tuple[MemoryForCausalLM, dict[str, Any]]:
    """Until it finds some of the validation needles and not all, or its time is up."""
    valid, model = _corpus(study.valid), _new_teacher(study)
    needles = Needles(valid.tokenizer, valid.ids)
    settings = TrainSettings(
        steps=10**9,
        batch_size=2 * study.batch_size,
        learning_rate=2e-3,
        log_every=study.check_every,
    )
    trainer = SteeredTrainer(model, settings)
    seconds, checks = 0.0, []
    for report in trainer.train(PackedRows(ids, valid.tokenizer.eos_token_id, study.context)):
        if report.step == 1:  # which compiles
            continue
        seconds += report.seconds
        copy: Any = deepcopy(model)
        outcomes = score_needles(
            copy.to(trainer.dtype),
            needles,
            [study.context],
            max(1, study.samples // 5),
            seed=VALIDATION_SEED,
        )
        by_task = {record["task"]: round(record["score"], 1) for record in summarise(outcomes)}
        checks.append({"step": report.step, "loss": report.figures["loss"], "needles": by_task})
        logger.info("step %d: loss %.3f, needles %s", *checks[-1].values())
        if by_task["mean"] >= HIGHEST_SCORE:
            break
        is_late = seconds * (1 + COOLING_SHARE) >= study.teacher_seconds
        if trainer.cooling_from is None and (is_late or by_task["mean"] >= COOLING_SCORE):
            trainer.cool()
    tokens = trainer.step * settings.batch_size * study.context
    figures = {"parameters": model.num_parameters(), "tokens": tokens, "seconds": seconds}
    return model, figures | {"checks": checks}


def _new_teacher(study: Study) -> MemoryForCausalLM:
    tokenizer = _corpus(study.train).tokenizer
    torch.manual_seed(0)
    config = MemoryConfig.from_preset(
        "gated_deltanet",
        study.size,
        intermediate_size=study.mlp,
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
    )
    return MemoryForCausalLM(config)


def _save(teacher: Any, study: Study, folder: Path) -> None:
    """In files that are small enough to move about."""
    teacher.to("cpu", torch.bfloat16).save_pretrained(folder, max_shard_size="16MB")
    _corpus(study.train).tokenizer.save_pretrained(folder)


@cache
def _corpus(folder: Path) -> Corpus:
    return Corpus.open(folder)


def _plain_text(study: Study) -> np.ndarray:
    """Whole rows, so that the needle text after it stays in step with the rows."""
    ids = _corpus(study.train).ids
    return ids[: min(study.rows, len(ids) // study.context) * study.context]


def _needle_text(study: Study, part: int) -> np.ndarray:
    corpus, tokens = _corpus(study.train), study.rows // (2 * PARTS) * study.context
    needles = Needles(corpus.tokenizer, corpus.ids)
    halves = enumerate((study.short, study.context))
    return np.concatenate(
        [needles.training_rows(tokens // n, n, 2 * part + half).ravel() for half, n in halves]
    )


@cache
def _exam(study: Study) -> Exam:
    """What counts as rare for AR hits is judged by the plain text."""
    job = study.job(study.out, _plain_text(study), {})
    device = make_accelerator().device
    return Exam(job.settings, job.corpus.tokenizer, job.rows, job.valid, device, parameters=0)


def _train(study: Study, name: str, teacher: Path, ids: np.ndarray) -> dict[str, Any]:
    job = study.job(teacher, ids, STUDENTS[CONTROLS.get(name, [name])[0]])
    config = MemoryConfig.from_pretrained(teacher)
    arm = Arm.student(job.settings, config)
    if name in CONTROLS:
        (arm,) = arm.controls(config, "matched").values()
    return train_arm(name, arm, job, RunFolder(study.out / name, last_file=REPORT))


def _train_and_score(study: Study, name: str, scratch: Path) -> tuple[dict[str, Any], Scores]:
    figures = {}
    if name != "teacher":
        ids = np.load(scratch / "mix.npy", mmap_mode="r")
        figures = _train(study, name, study.out / "teacher", ids)
    return figures, score(study.out / name, _exam(study), "auto")


def _warm_up(study: Study, name: str, scratch: Path) -> None:
    """A few steps and samples on an untrained teacher, which compile all that the run needs."""
    ends = study.lengths[0], study.lengths[-1]
    small = replace(study, out=scratch, steps=4, lengths=ends, rows=64)
    small = replace(small, samples=min(study.samples, 4), tokens=study.tokens // 8)
    model = scratch / "untrained"
    if name != "teacher":
        _train(small, name, model, _plain_text(small))
        model = scratch / name
    score(model, _exam(small), "auto")
    _exam(study)


def main(
    train: Annotated[Path, typer.Argument(help="A token folder.")],
    valid: Annotated[Path, typer.Argument(help="A token folder with the same tokenizer.")],
    long_text: Annotated[str, typer.Argument(help="Documents of 16,384 tokens or more.")],
    out: Annotated[Path, typer.Option(help="Unfinished work resumes.")],
    quick: Annotated[bool, typer.Option("--quick", help="A rehearsal, for a CPU.")] = False,
    workers: Annotated[int, typer.Option(min=0, max=len(MODELS))] = len(MODELS),
    teacher_seconds: Annotated[float | None, typer.Option(min=0, show_default="75")] = None,
    steps: Annotated[int | None, typer.Option(min=1, show_default="400")] = None,
    samples: Annotated[int | None, typer.Option(min=1, show_default="100")] = None,
) -> None:
    """Train a 15M Gated DeltaNet, retrofit it in four ways, and compare them with the controls."""
    given = {"teacher_seconds": teacher_seconds, "steps": steps, "samples": samples}
    sizes = (QUICK if quick else {}) | {name: x for name, x in given.items() if x is not None}
    report = run_study(Study(train, valid, long_text, out, **sizes), workers)
    stdout.print(markdown(report), soft_wrap=True)
    if report["failures"]:
        raise ValueError(f"these runs failed: {', '.join(report['failures'])}")


if __name__ == "__main__":
    typer.run(with_plain_errors(main))
