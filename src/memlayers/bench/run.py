"""The schedule: all workers warm up at once, and then each is timed while the rest are idle."""

import logging
import math
import multiprocessing
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from memlayers.bench import measure, peers
from memlayers.bench.cases import OURS, Case
from memlayers.bench.plot import plot
from memlayers.bench.report import Report
from memlayers.bench.worker import OUT_OF_MEMORY, OUT_OF_TIME, Job, Request, Steps, serve

logger = logging.getLogger(__name__)

GRACE_SECONDS = 20  # past the time limit, for a compiler to notice the interrupt


class Worker:
    """The parent's end of a worker process, with its share of the jobs."""

    def __init__(self, jobs: dict[int, Job], steps: Steps, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.jobs, (self.connection, other_end) = jobs, context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, steps, log))
        self.process.start()
        other_end.close()
        self.ended = "its worker crashed; see workers.log"

    def ask(self, request: Request) -> dict:
        patience = request.deadline + GRACE_SECONDS - time.time()
        try:
            self.connection.send(request)
            if self.connection.poll(None if math.isinf(patience) else max(patience, 1)):
                return self.connection.recv()
            self.ended = f"its worker was {OUT_OF_TIME}"
            self.stop()
        except (EOFError, OSError):
            pass
        return {"failure": self.ended}

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def list_jobs(suites: dict[str, list[Case]], gpu: bool, with_peers: bool) -> list[Job]:
    return [
        Job(suite, case, implementation, pass_)
        for suite, cases in suites.items()
        for case in cases
        for implementation in [OURS, *(peers.peers_of(case, gpu) if with_peers else [])]
        for pass_ in case.passes
    ]


def share_out(jobs: list[Job], workers: int, gpu: bool) -> list[dict[int, Job]]:
    """Jobs that compile the same kernels go to one worker. A CPU compiles nothing."""
    places: dict[Hashable, int] = {}
    shares: dict[int, dict[int, Job]] = defaultdict(dict)
    for index, job in enumerate(jobs):
        key = job.implementation, job.case.compile_key(job.implementation) if gpu else None
        shares[places.setdefault(key, len(places) % workers)][index] = job
    return list(shares.values())


def run_bench(
    jobs: list[Job],
    out: Path,
    device: torch.device,
    dtype: torch.dtype,
    time_limit: float = math.inf,
    max_workers: int | None = None,
) -> Report:
    """Keeps bench.json and bench.md in `out` up to date, and draws bench.png at the end."""
    started, gpu, lock = time.time(), device.type == "cuda", threading.Lock()
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "workers.log").write_bytes(b"")
    report = Report(jobs, measure.describe_machine(device, dtype), out)
    torch.cuda.empty_cache()
    workers: list[Worker] = []

    def take_step(
        worker: Worker, step: str, after: str | None = None, deadline: float = math.inf
    ) -> None:
        """Runs `step` on the worker's jobs whose failure so far is `after`."""
        for index, job in worker.jobs.items():
            row = report.rows[index]
            if row["failure"] == after:
                figures = worker.ask(Request(step, job, row["refusal_lifted"], deadline))
                with lock:
                    report.update(index, {"failure": None} | figures)
                if step == "warm_up":
                    logger.info("%4.0f s  %s", time.time() - started, report.progress(index))

    def start_profiler(worker: Worker) -> None:
        worker.ask(Request("start_profiler", next(iter(worker.jobs.values()))))

    def all_at_once(function: Callable[[Worker], None]) -> None:
        list(threads.map(function, workers))

    shares = share_out(jobs, max_workers or min(2 * (os.cpu_count() or 1), 32), gpu)
    threads, deadline = ThreadPoolExecutor(len(shares)), started + time_limit
    try:
        logger.info("Warming up and checking %d calls in %d processes", len(jobs), len(shares))
        workers.extend(Worker(share, Steps(device, dtype), log) for share in shares)
        if gpu:
            all_at_once(lambda worker: take_step(worker, "warm_up", None, deadline))
        for worker in workers:  # alone: on a CPU they would share cores, and on a GPU memory
            take_step(worker, "warm_up", OUT_OF_MEMORY if gpu else None, deadline)
        logger.info("%4.0f s  Timing", time.time() - started)
        for worker in workers:
            take_step(worker, "time_wall")
        if gpu:  # last, since a process launches kernels more slowly once it has been profiled
            logger.info("%4.0f s  Profiling", time.time() - started)
            all_at_once(start_profiler)
            for worker in workers:
                take_step(worker, "time_gpu")
    finally:
        for worker in workers:
            worker.process.kill()
        threads.shutdown()
        for worker in workers:
            worker.stop()
    plot(report.rows, report.title).savefig(out / "bench.png", dpi=150)
    return report
