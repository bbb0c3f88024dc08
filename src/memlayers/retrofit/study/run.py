"""The retrofits share one device. Each has a process, which compiles while the teacher trains."""

import logging
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from memlayers.evaluation.needles import MEAN
from memlayers.model import MemoryConfig
from memlayers.retrofit.report import Exam, Scores, compare, write_pages
from memlayers.retrofit.run import REPORT, Arm, Job, score, train_arm
from memlayers.retrofit.settings import load_settings
from memlayers.retrofit.study.plan import Study, open_corpus
from memlayers.retrofit.study.teacher import new_teacher, save_teacher, train_teacher
from memlayers.retrofit.surgery import Swap
from memlayers.training.batches import PackedRows
from memlayers.training.documents import find_sources
from memlayers.training.folder import RunFolder
from memlayers.training.parallel import make_accelerator
from memlayers.training.storage import read_record, write_record
from memlayers.training.tokens import Corpus

logger = logging.getLogger(__name__)

_EXACT = {"retrofit.start": "exact", "model.learned_carry": False}
STUDENTS: dict[str, dict[str, Any]] = {
    "paper": {"retrofit.start": "paper"},
    "exact": _EXACT,
    "exact-learned": _EXACT | {"model.learned_carry": True},
    "exact-next-token": _EXACT | {"retrofit.next_token": 1.0},
}
# Each control has the loss of its first student, and is the baseline of them all.
CONTROLS = {
    "paper-control": ["paper"],
    "exact-control": ["exact", "exact-learned"],
    "next-token-control": ["exact-next-token", "paper"],  # the second is the paper's own pairing
}
MODELS = ["teacher", *CONTROLS, *STUDENTS]


def run_study(study: Study, workers: int = len(MODELS)) -> dict[str, Any]:
    """With no workers, all runs in this process. Finished models in `study.out` are kept."""
    started, out = time.monotonic(), study.out
    find_sources([study.long_text])
    Corpus.open(study.valid, open_corpus(study.train).tokenizer)
    record = out / "teacher.json"
    if (out / REPORT).exists() or (not record.exists() and any(out.glob("[!.]*"))):
        raise FileExistsError(f"{out}: is neither empty nor an unfinished study")
    untrained = new_teacher(study)
    Swap.plan(untrained.config, study.layers, None, "exact", {})  # refuses layers out of range
    report: dict[str, Any] = {"runs": {}, "failures": {}}
    scores = {}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        save_teacher(untrained, study, scratch / "teacher")
        pools: list[Executor] = [
            ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,))
            for _ in range(workers)
        ] or [ThreadPoolExecutor(1)]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        pool_of = {name: pools[index % len(pools)] for index, name in enumerate(MODELS)}
        for name in MODELS[:workers]:  # a fault here comes again in the real run, which reports it
            pool_of[name].submit(_warm_up, study, name, scratch)

        if not record.exists():
            teacher, figures = train_teacher(study)
            save_teacher(teacher, study, out / "teacher")
            write_record(record, figures)
        report["teacher"] = read_record(record)
        kept, share = report["teacher"]["kept"], report["teacher"]["needle_share"]
        logger.info("%.0f s: retrofitting the teacher of %s", time.monotonic() - started, kept)
        jobs = {name: pool_of[name].submit(_train_and_score, study, name, share) for name in MODELS}
        for name, job in jobs.items():
            if error := job.exception():  # the others' results are still worth having
                logger.error("%s failed: %s", name, error.__cause__ or error)
                report["failures"][name] = repr(error)
                continue
            report["runs"][name], scores[name] = job.result()
            logger.info("%.0f s: %s, %s", time.monotonic() - started, name, _gist(scores[name]))

    pairs = [(student, name) for name, students in CONTROLS.items() for student in students]
    pairs += [(student, "teacher") for student in STUDENTS]
    report |= compare(scores, [pair for pair in pairs if set(pair) <= set(scores)])
    report["study"] = {k: str(x) if isinstance(x, Path) else x for k, x in asdict(study).items()}
    write_record(out / ("partial-report.json" if report["failures"] else REPORT), report)
    write_pages(report, out, {f"gains-{x}.png": (x, f"{x}-control") for x in ("paper", "exact")})
    return report


def _gist(scores: Scores) -> str:
    figures = compare({"": scores}, [])["scores"][""]
    perplexities = [round(record["perplexity"] or 0, 2) for record in figures["perplexity"]]
    needles = [round(record["score"], 1) for record in figures["needles"] if record["task"] == MEAN]
    return f"perplexities {perplexities}, needles {needles}"


def _train_and_score(study: Study, name: str, needle_share: float) -> tuple[dict[str, Any], Scores]:
    """Every retrofit reads the same fresh rows, with the teacher's share of needle text."""
    figures = {}
    if name != "teacher":
        ids = study.text(study.steps * study.batch_size, 0, needle_share)
        job = _job(study, ids, STUDENTS[CONTROLS.get(name, [name])[0]])
        config = MemoryConfig.from_pretrained(job.teacher)
        arm = Arm.student(job.settings, config)
        if name in CONTROLS:
            (arm,) = arm.controls(config, "matched").values()
        figures = train_arm(name, arm, job, RunFolder(study.out / name, last_file=REPORT))
    return figures, score(study.out / name, _exam(study), "auto")


def _warm_up(study: Study, name: str, scratch: Path) -> None:
    """A few steps and samples on an untrained teacher, which compile what the run needs."""
    small = replace(study, out=scratch, steps=4, lengths=(study.lengths[0], study.lengths[-1]))
    small = replace(small, samples=min(study.samples, 4), tokens=study.tokens // 8)
    _train_and_score(small, name, needle_share=0.25)
    _exam(study)


@cache
def _exam(study: Study) -> Exam:
    job = _job(study, open_corpus(study.train).ids, {})
    device = make_accelerator().device
    return Exam(job.settings, job.corpus.tokenizer, job.rows, job.valid, device, parameters=0)


def _job(study: Study, ids: np.ndarray, method: dict[str, Any]) -> Job:
    corpus, valid = open_corpus(study.train), open_corpus(study.valid).ids[: study.tokens]
    settings = {
        "retrofit.layers": list(study.layers),
        "data.context": study.context,
        "train.batch_size": study.batch_size,
        "train.steps": study.steps,
        "train.log_every": 50,
        "report.text": study.long_text,
        "report.lengths": list(study.lengths),
        "report.samples": study.samples,
        "report.tokens": study.tokens,
    }
    rows = (PackedRows(x, corpus.tokenizer.eos_token_id, study.context) for x in (ids, valid))
    return Job(load_settings(None, settings | method), study.out / "teacher", corpus, *rows)
