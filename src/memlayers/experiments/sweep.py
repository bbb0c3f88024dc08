"""Runs an experiment's plan. Finished runs are kept in one JSON file, and never run again."""

import importlib
import json
import logging
import os
import platform
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from matplotlib.figure import Figure

from memlayers.experiments import module_of
from memlayers.experiments.report import Table
from memlayers.experiments.runs import Figures, Plan, Request, Result, Run
from memlayers.experiments.workers import Failure, Workers
from memlayers.training.storage import read_record, write_record

logger = logging.getLogger(__name__)


class Experiment(Protocol):
    """A module with these functions. The last two get the results so far, and at least one."""

    def plan(self, request: Request) -> Plan: ...
    def measure(self, run: Run, request: Request) -> Figures: ...
    def tables(self, results: list[Result]) -> list[Table]: ...
    def plot(self, results: list[Result]) -> Figure: ...


def load(name: str) -> Experiment:
    return cast(Experiment, importlib.import_module(module_of(name)))


class Sweep:
    """One experiment at one scale, in `out`/NAME-SCALE.json and .png."""

    def __init__(self, name: str, request: Request, out: Path) -> None:
        self.name, self.request = name, request
        self.path = out / f"{name}-{request.scale}.json"
        self.finished: dict[str, dict[str, Any]] = {}  # with runs that other requests left
        self.failures: dict[str, str] = {}  # by `_name`
        out.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            record = read_record(self.path)
            if record.get("experiment") != name:
                raise ValueError(f"{self.path}: is not a sweep of {name}; choose another --out")
            self.finished = {_key(entry["settings"]): entry for entry in record["runs"]}

    def run(self, workers: Workers) -> dict[str, Any]:
        """Runs what is missing, for as long as there is time, and returns the file's record."""
        experiment = load(self.name)
        plan, planned = experiment.plan(self.request), []
        with suppress(StopIteration):
            stage = next(plan)
            while True:
                planned += stage
                self._run_stage(stage, workers)
                if self._pending(stage):
                    break
                stage = plan.send(self._results(stage))

        tables = []
        if results := self._results(planned):
            tables = [table._asdict() for table in experiment.tables(results) if table.rows]
            figure = experiment.plot(results)
            figure.suptitle(f"{self.name}, {self.request.scale} scale: {len(results)} runs")
            figure.savefig(self.path.with_suffix(".png"), dpi=130)
        left = sum(_key(run) not in self.finished for run in planned)
        for run in planned:
            if cause := self.finished.get(_key(run), {}).get("diverged"):
                logger.warning("%s diverged, and is in no table: %s", _describe(run), cause)
        return self._save(runs_left=left, tables=tables)

    def _run_stage(self, stage: list[Run], workers: Workers) -> None:
        # Lazily, so that a failure spares the time of the same run's other seeds.
        runs = (run for run in self._pending(stage) if _name(run) not in self.failures)
        measure = partial(_measure, self.name, self.request)
        for run, outcome in workers.map(measure, runs, any(run.get("alone") for run in stage)):
            if isinstance(outcome, Failure):
                self.failures[_name(run)] = outcome.message
                logger.error("%s: %s failed:\n%s", self.name, _describe(run), outcome.message)
            else:
                self.finished[_key(run)] = outcome
                done = f"{sum(_key(each) in self.finished for each in stage)}/{len(stage)}"
                logger.info(
                    "%s %s: %s, %.0f s", self.name, done, _describe(run), outcome["seconds"]
                )
            self._save()

    def _pending(self, runs: list[Run]) -> list[Run]:
        wanted = {_key(run): run for run in runs if _name(run) not in self.failures}
        return [run for key, run in wanted.items() if key not in self.finished]

    def _results(self, runs: list[Run]) -> list[Result]:
        entries = (self.finished.get(key, {}) for key in dict.fromkeys(map(_key, runs)))
        return [Result(each["settings"], each["figures"]) for each in entries if "figures" in each]

    def _save(self, **summary: Any) -> dict[str, Any]:
        record = {"experiment": self.name, "scale": self.request.scale, **summary}
        record |= {"failures": self.failures, "runs": list(self.finished.values())}
        write_record(self.path, record)
        return record


def _key(run: Run) -> str:
    return json.dumps(run, sort_keys=True)


def _name(run: Run) -> str:
    return f"{run['label']} ({run['part']})" if "part" in run else run["label"]


def _describe(run: Run) -> str:
    return f"{_name(run)}, seed {run['train']['seed']}" if "train" in run else _name(run)


def _measure(name: str, request: Request, run: Run) -> dict[str, Any]:
    started, entry = time.perf_counter(), cast(dict[str, Any], {"settings": run})
    try:
        entry["figures"] = load(name).measure(run, request)
    except FloatingPointError as error:  # a result: the same settings would diverge again
        entry["diverged"] = str(error)
    entry |= {"seconds": round(time.perf_counter() - started, 1), **_machine()}
    return json.loads(json.dumps(entry))  # as a resumed sweep will read it


def _machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("memlayers", "torch", "triton", "transformers"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else cpu
    return {"hardware": hardware, "versions": versions}
