"""A worker process. It keeps what it has compiled, and answers one request at a time."""

import _thread
import gc
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from memlayers.bench import measure, peers
from memlayers.bench.cases import TRAINING, Case, OpCase
from memlayers.bench.measure import MIB, Work
from memlayers.bench.op_work import op_work

OUT_OF_TIME, OUT_OF_MEMORY = "still warming up at the time limit", "out of memory"
Figures = dict[str, Any]


class Job(NamedTuple):
    suite: str
    case: Case
    implementation: str
    pass_: str


class Request(NamedTuple):
    step: str  # a method of `Steps`
    job: Job
    lifted: bool = False  # FLA's refusal
    deadline: float = math.inf  # by time.time()


class Steps(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def warm_up(self, job: Job) -> Figures:
        work = self._work(job, rehearsal=True)
        with torch.autograd.set_multithreading_enabled(False):  # so a backward can be interrupted
            first_call = measure.seconds(work.call, self.device)
        error, tolerance, against = work.check()
        return {
            "first_call_s": first_call,
            "error": error if math.isfinite(error) else None,
            "tolerance": tolerance,
            "checked_against": against,
            "correct": error <= tolerance,
        }

    def time_wall(self, job: Job) -> Figures:
        work = self._work(job)
        # Waking autograd's thread is paid once a backward pass, however many ops that has.
        with torch.autograd.set_multithreading_enabled(not isinstance(job.case, OpCase)):
            wall, extra = measure.time_and_bytes(work, self.device)
        return {
            "wall_ms": 1e3 * wall / work.units,
            "extra_mib": extra / MIB,
            "state_mib": work.state_bytes and work.state_bytes / MIB,
            "least_bytes": work.least_bytes,
            "least_flops": work.least_flops,
        }

    def start_profiler(self, job: Job) -> Figures:
        measure.gpu_seconds(lambda: torch.ones(1, device=self.device), self.device)
        return {}

    def time_gpu(self, job: Job) -> Figures:
        if job.suite == "history":  # reading it again would double the suite's time
            return {}
        work = self._work(job)
        return {"gpu_ms": 1e3 * measure.gpu_seconds(work.call, self.device) / work.units}

    def _work(self, job: Job, rehearsal: bool = False) -> Work:
        arguments = job.implementation, job.pass_ == TRAINING, self.device, self.dtype
        if isinstance(job.case, OpCase):
            return op_work(job.case, *arguments)
        from memlayers.bench.model_work import model_work  # loads transformers

        return model_work(job.case, *arguments, rehearsal)


def serve(connection: Connection, steps: Steps, log: Path) -> None:
    os.environ.update(peers.ENVIRONMENT)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if steps.device.type == "cuda":
        torch.set_num_threads(1)  # the cores are for the other workers' compilers
    with log.open("ab") as file:  # compilers print, and standard output is for the figures
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    while True:
        request = connection.recv()
        figures = answer(getattr(steps, request.step), request)
        if steps.device.type == "cuda":  # leave the memory to the other workers
            if not isinstance(request.job.case, OpCase):
                gc.collect()
            torch.cuda.empty_cache()
        connection.send(figures)


def answer(step: Callable[[Job], Figures], request: Request) -> Figures:
    """The step's figures, or why there are none."""
    time_left = request.deadline - time.time()
    if time_left <= 0:
        return {"failure": OUT_OF_TIME}
    # An interrupt ends this job alone, so the worker's earlier jobs can still be timed.
    alarm = threading.Timer(min(time_left, threading.TIMEOUT_MAX), _thread.interrupt_main)
    # A command started in the background ignores SIGINT, and so would ignore the alarm.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        alarm.start()
        with peers.refusal_lifted() if request.lifted else nullcontext():
            return step(request.job)
    except KeyboardInterrupt:
        return {"failure": OUT_OF_TIME}
    except torch.OutOfMemoryError:
        return {"failure": OUT_OF_MEMORY}
    except Exception as error:
        if peers.REFUSAL in str(error) and not request.lifted:
            alarm.cancel()
            return answer(step, request._replace(lifted=True)) | {"refusal_lifted": True}
        print(request.job, traceback.format_exc(), sep="\n", flush=True)
        return {"failure": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    finally:
        alarm.cancel()
        signal.signal(signal.SIGINT, inherited)
