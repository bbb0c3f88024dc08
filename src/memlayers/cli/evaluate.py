"""`memlayers eval`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures, print_table
from memlayers.cli.tokenize import TEXT_HELP

Names = list[str] | None


def evaluate(
    folder: Annotated[Path, Argument(help="A trained or converted model's folder.")],
    text: Annotated[Names, Argument(help=f"For perplexity. {TEXT_HELP}")] = None,
    task: Annotated[
        Names, Option(help="An lm-eval task, or a suite: recall, commonsense or longbench.")
    ] = None,
    context: Annotated[
        list[int] | None, Option(min=1, help="Tokens; may be repeated.", show_default="2048")
    ] = None,
    data: Annotated[Names, Option(help="Local data for tasks: a folder, or TASK=FILE.")] = None,
    include: Annotated[
        list[Path] | None, Option(exists=True, help="A folder of your own task files.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Sequences in one call.")] = 8,
    limit: Annotated[int | None, Option(min=1, help="Examples of each task.")] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Tokens of the text.")] = None,
    text_field: Annotated[str, Option(help="Where records hold text.")] = "text",
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    as_json: JsonOption = False,
) -> None:
    """Score a model: its perplexity on text, and lm-evaluation-harness tasks."""
    if not (text or task):
        raise ValueError("give some text to score, or --task")
    if task and not find_spec("lm_eval"):
        raise ModuleNotFoundError(
            'tasks need lm-eval: run pip install ".[eval]" in the memlayers checkout'
        )

    from memlayers.evaluation.loading import load_model
    from memlayers.evaluation.perplexity import perplexity, tokenize_documents
    from memlayers.training.documents import find_sources, read_documents

    sources = find_sources(text or [])
    model, tokenizer = load_model(folder, dtype)
    figures: dict[str, list[dict[str, Any]]] = {}
    documents = tokenize_documents(read_documents(sources, text_field), tokenizer, max_tokens)
    if task:
        from memlayers.evaluation.harness import Harness

        logging.getLogger("lm_eval").setLevel(logging.ERROR)  # it warns of its own defaults
        harness = Harness(task, data or [], include or [])
        figures["tasks"] = harness.run(model, tokenizer, context or [], batch_size, limit)
    if text:
        figures["text"] = [perplexity(model, documents, n, batch_size) for n in context or [2048]]

    if as_json:
        print_figures(figures, as_json)
        return
    for records in figures.values():
        header = [name.replace("_", " ") for name in records[0]]
        print_table(header, (list(record.values()) for record in records))
