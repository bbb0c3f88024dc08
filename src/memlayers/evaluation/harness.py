"""Runs lm-evaluation-harness tasks, and the suites of the Mixture-of-Memories paper."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval.tasks
from jinja2 import UndefinedError
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from memlayers.evaluation.local_data import LocalData
from memlayers.evaluation.perplexity import scoring
from memlayers.names import check_choice

OUR_TASKS = Path(__file__).with_name("tasks")
CONTEXT = 2048


class Suite(NamedTuple):
    tasks: dict[str, str | None]  # with the metric that enters the suite's mean, if any
    context: int = CONTEXT
    generation: dict[str, Any] | None = None  # in place of the tasks' own settings


_RECALL = ("fda", "swde", "squad_completion", "recall_nq", "recall_triviaqa", "recall_drop")
SUITES = {
    "recall": Suite(
        dict.fromkeys(_RECALL, "contains"), generation={"max_gen_toks": 48, "until": ["\n"]}
    ),
    "commonsense": Suite(
        {
            "arc_easy": "acc",
            "arc_challenge": "acc_norm",
            "hellaswag": "acc_norm",
            "lambada_openai": "acc",
            "piqa": "acc",
            "winogrande": "acc",
            "wikitext": None,
        }
    ),
    "longbench": Suite({"longbench": None}, context=32768),  # the harness takes this mean
}


class Harness:
    """Loads all tasks first, so that a wrong name or file costs no time on the model."""

    def __init__(
        self, names: Sequence[str], data: Sequence[str] = (), include: Sequence[Path] = ()
    ) -> None:
        self.suites = {name: SUITES.get(name) or Suite({name: None}) for name in names}
        wanted = {task for suite in self.suites.values() for task in suite.tasks}
        self.data, self.manager = LocalData(data), _index(wanted, [OUR_TASKS, *include])
        known = [*SUITES, *self.manager.all_tasks]
        for name in self.suites:
            check_choice("task or suite", name, known)
        # Each suite has its own copies, since the harness writes a suite's settings into them.
        self.tasks = {
            name: [loaded for task in suite.tasks for loaded in self._load(task)]
            for name, suite in self.suites.items()
        }
        if unused := [task for task in self.data.named if task not in self.data.used]:
            raise ValueError(f"There is data for {unused[0]!r}, which is not among the tasks.")

    def _load(self, name: str) -> list[Any]:
        try:
            with self.data.in_place_of_the_hub(), redirect_stdout(sys.stderr):
                loaded = self.manager.load(name)
        except (KeyError, UndefinedError) as error:
            raise ValueError(
                f"{name}: its data lacks a field that the task reads: {error}"
            ) from None
        except ImportError as error:  # such as LongBench's metrics
            raise ModuleNotFoundError(f"{name}: {error}") from None
        group = loaded["groups"].get(name)
        return [group] if group else list(loaded["tasks"].values())

    def run(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerFast,
        contexts: Sequence[int] = (),
        batch_size: int = 16,
        limit: int | None = None,
    ) -> list[dict[str, Any]]:
        """One record for each task, context and metric. Longer inputs lose their start."""
        scores = []
        for name, suite in self.suites.items():
            for context in contexts or [suite.context]:
                wrapped = HFLM(
                    model, "causal", tokenizer=tokenizer, batch_size=batch_size, max_length=context
                )
                with scoring(model, context):
                    results = self._results(wrapped, name, limit)
                scores += _records(name, suite, context, results)
        return scores

    def _results(self, model: HFLM, name: str, limit: int | None) -> dict[str, Any]:
        try:
            with redirect_stdout(sys.stderr):
                return lm_eval.simple_evaluate(
                    model,
                    tasks=self.tasks[name],
                    task_manager=self.manager,
                    gen_kwargs=self.suites[name].generation,
                    limit=limit,
                    bootstrap_iters=1000,
                    log_samples=False,
                )["results"]
        except AssertionError as error:  # how it refuses an answer longer than the context
            raise ValueError(
                f"lm-eval stopped at a context of {model.max_length} tokens. {error}"
            ) from error


def _index(wanted: set[str], own: list[Path]) -> TaskManager:
    """To read all of the harness's task files takes seconds, so likely folders are tried first."""
    folders = sorted(Path(lm_eval.tasks.__file__).parent.iterdir())
    likely = [path for path in folders if any(name.startswith(path.name) for name in wanted)]
    manager = TaskManager(include_path=[*likely, *own], include_defaults=False)
    if wanted <= {*manager.all_subtasks, "longbench"}:  # other groups have members elsewhere
        return manager
    return TaskManager(include_path=own)


def _records(
    name: str, suite: Suite, context: int, results: dict[str, Any]
) -> list[dict[str, Any]]:
    def record(task: str, metric: str, value: float, error: Any = None) -> dict[str, Any]:
        error = error if isinstance(error, float) else None  # the harness writes "N/A"
        figures = {"metric": metric.removesuffix(",none"), "value": float(value), "stderr": error}
        return {"task": task, "context": context} | figures

    # Figures are named METRIC,FILTER.
    records = [
        record(task, key, value, figures.get(key.replace(",", "_stderr,")))
        for task, figures in results.items()
        for key, value in figures.items()
        if "," in key and "_stderr," not in key
    ]
    parts = [results[task][f"{metric},none"] for task, metric in suite.tasks.items() if metric]
    return records + ([record(name, "mean", statistics.fmean(parts))] if parts else [])
