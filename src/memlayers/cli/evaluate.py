"""`memlayers eval`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures, print_table, stdout
from memlayers.cli.tokenize import TEXT_HELP
from memlayers.files import check_model_folder
from memlayers.names import check_choice
from memlayers.resources import quick_imports
from memlayers.training.documents import find_sources

Names = list[str] | None
Records = list[dict[str, Any]]

CONTEXT = 2048
NEEDLE_SAMPLES = 100
HAYSTACK_TOKENS = 1 << 21  # the most that are read


def evaluate(
    folder: Annotated[str, Argument(help="Any causal model's folder, or hub:OWNER/NAME.")],
    text: Annotated[Names, Argument(help=f"For perplexity. {TEXT_HELP}")] = None,
    hits: Annotated[
        Names, Option(help="The training text or its token folder: adds perplexity on AR hits.")
    ] = None,
    max_count: Annotated[
        int | None,
        Option(min=0, help="A hit's most occurrences there.", show_default="16 in 130M tokens"),
    ] = None,
    needles: Annotated[Names, Option(help="Runs the needle tasks in this haystack text.")] = None,
    needle_task: Annotated[Names, Option(help="May be repeated.", show_default="all six")] = None,
    plot: Annotated[Path | None, Option(help="An image of the needle scores to write.")] = None,
    seed: Annotated[int, Option(help="Of the needles.")] = 0,
    task: Annotated[
        Names, Option(help="An lm-eval task, or a suite: recall, commonsense or longbench.")
    ] = None,
    context: Annotated[
        list[int] | None, Option(min=1, help="Tokens; may be repeated.", show_default=str(CONTEXT))
    ] = None,
    data: Annotated[Names, Option(help="Local data for tasks: a folder, or TASK=FILE.")] = None,
    include: Annotated[
        list[Path] | None, Option(exists=True, help="A folder of your own task files.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Sequences in one call.")] = 8,
    limit: Annotated[
        int | None,
        Option(min=1, help="Examples of each task.", show_default=f"all; {NEEDLE_SAMPLES} needles"),
    ] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Tokens of the text.")] = None,
    text_field: Annotated[str, Option(help="Where records hold text.")] = "text",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    as_json: JsonOption = False,
) -> None:
    """Score a model: perplexity on text and on AR hits, needle tasks, and lm-eval's tasks."""
    if not (text or task or needles):
        raise ValueError("give some text to score, --needles or --task")
    if (hits and not text) or (max_count is not None and not hits):
        raise ValueError("AR hits need both the text to score, and --hits with the training text")
    if (needle_task or plot) and not needles:
        raise ValueError("--needle-task and --plot need --needles, with a text for the haystack")
    if plot:
        check_choice("image type", plot.suffix.lower(), (".png", ".svg", ".pdf"))
        plot.parent.mkdir(parents=True, exist_ok=True)
    if task and not find_spec("lm_eval"):
        raise ModuleNotFoundError(
            'tasks need lm-eval: run pip install ".[eval]" in the memlayers checkout'
        )
    check_model_folder(folder)
    find_sources([*(text or []), *(hits or []), *(needles or [])])

    with quick_imports():
        from memlayers.evaluation.hits import hit_figures
        from memlayers.evaluation.loading import load_model
        from memlayers.evaluation.needles import score_needles, summarise
        from memlayers.evaluation.perplexity import (
            cut_windows,
            perplexity_figures,
            split_documents,
            token_losses,
        )
        from memlayers.tasks.needles import TASKS, Needles
        from memlayers.training.tokens import read_ids

    # All input is read before any scoring, so that a mistake in it costs no time.
    for name in needle_task or []:
        check_choice("needle task", name, TASKS)
    model, tokenizer = load_model(folder, dtype)
    if text:
        ids = read_ids(text, tokenizer, text_field, max_tokens)
        documents = split_documents(ids, tokenizer.eos_token_id)
    if hits:
        training_ids = read_ids(hits, tokenizer, text_field)
    if needles:
        haystack = Needles(tokenizer, read_ids(needles, tokenizer, text_field, HAYSTACK_TOKENS))
    if task:
        with quick_imports():
            from memlayers.evaluation.harness import Harness

        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of its own defaults
        harness = Harness(task, data or [], include or [])

    figures: dict[str, Records] = {}
    contexts = context or [CONTEXT]
    if needles:
        names = list(dict.fromkeys(needle_task or TASKS))
        samples = limit or NEEDLE_SAMPLES
        outcomes = score_needles(model, haystack, contexts, samples, names, batch_size, seed)
        figures["needles"] = summarise(outcomes)
        figures["needle_samples"] = [outcome._asdict() for outcome in outcomes]
    if task:
        figures["tasks"] = harness.run(model, tokenizer, context or [], batch_size, limit)
    for length in contexts if text else []:
        windows = cut_windows(documents, length)
        scored = windows, token_losses(model, windows, batch_size), length
        figures.setdefault("text", []).append(perplexity_figures(*scored))
        if hits:
            figures.setdefault("hits", []).append(hit_figures(*scored, training_ids, max_count))

    if as_json:
        print_figures(figures, as_json)
    else:
        _print_tables(figures)
    if plot:
        from memlayers.evaluation.needle_plot import plot_needles

        plot_needles(figures["needles"], folder).savefig(plot, dpi=130)


def _print_tables(figures: dict[str, Records]) -> None:
    hits = [
        {
            "context": record["context"],
            "max_count": record["max_count"],
            "group": name if name.isalpha() else f"hits {name} back",
            "perplexity": value,
            "tokens": record["tokens"][name],
        }
        for record in figures.get("hits", [])
        for name, value in record["perplexity"].items()
    ]
    needles = [
        {name: value for name, value in record.items() if not name.endswith("by_depth")}
        for record in figures.get("needles", [])
    ]
    tables = [figures.get("tasks"), figures.get("text"), hits, needles]
    for index, records in enumerate(filter(None, tables)):
        stdout.line(min(index, 1))
        header = [name.replace("_", " ") for name in records[0]]
        print_table(header, (list(record.values()) for record in records))
