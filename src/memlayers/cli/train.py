"""`memlayers train`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures
from memlayers.cli.progress import TrainingProgress
from memlayers.cli.tokenize import TEXT_HELP, TokenizerOption
from memlayers.resources import quick_imports
from memlayers.training.documents import find_sources
from memlayers.training.settings import load_settings, parse_overrides


def train(
    text: Annotated[list[str] | None, Argument(help=f"{TEXT_HELP} Or one token folder.")] = None,
    out: Annotated[Path | None, Option(help="The run's folder. An unfinished run resumes.")] = None,
    preset: Annotated[
        str | None, Option(help="The kind of model.", show_default="bayesian")
    ] = None,
    size: Annotated[str | None, Option(help="From tiny to 1.3b.", show_default="small")] = None,
    valid: Annotated[
        list[str] | None, Option(help="Validation text.", show_default="the end of the text")
    ] = None,
    tokenizer: TokenizerOption = None,
    context: Annotated[int | None, Option(help="Tokens a row.", show_default="2048")] = None,
    batch_size: Annotated[int | None, Option(help="Rows a step.", show_default="8")] = None,
    learning_rate: Annotated[
        float | None, Option(help="The peak rate.", show_default="1 / width, at most 3e-3")
    ] = None,
    epochs: Annotated[float | None, Option(help="Passes over the text.", show_default="1")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps, in place of --epochs.")] = None,
    seed: Annotated[
        int | None, Option(help="For weights and data order.", show_default="0")
    ] = None,
    config: Annotated[str | None, Option(help="A TOML file, or a recipe's name.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", help="Any setting, such as train.warmup=0.02.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the run's size, and stop.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Train a language model on text."""
    options = {
        "model.preset": preset,
        "model.size": size,
        "data.train": text or None,
        "data.valid": valid or None,
        "data.tokenizer": tokenizer,
        "data.context": context,
        "train.batch_size": batch_size,
        "train.learning_rate": learning_rate,
        "train.epochs": epochs,
        "train.steps": steps,
        "train.seed": seed,
    }
    given = {name: value for name, value in options.items() if value is not None}
    settings = load_settings(config, given | parse_overrides(assignments or []))
    if dry_run:
        with quick_imports():
            from memlayers.training.plan import describe_run

        print_figures(describe_run(settings), as_json)
        return
    if out is None:
        raise ValueError("give --out, the folder to save the model in")
    find_sources([*settings.data.train, *settings.data.valid])

    with quick_imports():
        from memlayers.training.parallel import leave_processes
        from memlayers.training.run import train_language_model

    with closing(TrainingProgress()) as progress:
        figures = train_language_model(settings, out, overwrite, progress.update)
    leave_processes()
    print_figures(figures, as_json)
