"""`memlayers retrofit`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from memlayers.cli.output import JsonOption, print_figures, print_table, stdout
from memlayers.cli.progress import TrainingProgress
from memlayers.cli.tokenize import TEXT_HELP
from memlayers.resources import quick_imports
from memlayers.training.documents import find_sources
from memlayers.training.settings import parse_overrides

Names = list[str] | None
Count = int | None

_SHOWN = (
    "start_logit_error",
    "start_perplexity",
    "valid_perplexity",
    "tokens",
    "tokens_per_second",
)


def retrofit(
    teacher: Annotated[
        str | None, Argument(help="A folder or Hub name: our model, FLA's, or a Llama-style one.")
    ] = None,
    text: Annotated[Names, Argument(help=f"{TEXT_HELP} Or one token folder.")] = None,
    out: Annotated[
        Path | None, Option(help="The student's folder. Unfinished work resumes.")
    ] = None,
    layers: Annotated[
        str | None, Option(help="To replace, such as 5,11,17,23.", show_default="every sixth")
    ] = None,
    preset: Annotated[
        str | None, Option(help="Of the new layers.", show_default="bayesian")
    ] = None,
    start: Annotated[
        str | None, Option(help="exact or paper.", show_default="exact, where it is possible")
    ] = None,
    learned_carry: Annotated[
        bool | None,
        Option(
            help="Each head learns its carry, in place of 1.", show_default="exact on, paper off"
        ),
    ] = None,
    next_token: Annotated[
        float | None,
        Option(help="Next-token loss's share of the loss.", show_default="exact 0.5, paper 0"),
    ] = None,
    controls: Annotated[
        str | None, Option(help="both, matched, next-token or none.", show_default="both")
    ] = None,
    valid: Annotated[
        Names, Option(help="Validation text.", show_default="the end of the text")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="A folder or Hub name.", show_default="the teacher's")
    ] = None,
    context: Annotated[Count, Option(help="Tokens a row.", show_default="2048")] = None,
    batch_size: Annotated[Count, Option(help="Rows a step.", show_default="8")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak.", show_default="5e-4")] = None,
    epochs: Annotated[float | None, Option(help="Passes over the text.", show_default="1")] = None,
    steps: Annotated[Count, Option(help="Of all phases together, in place of --epochs.")] = None,
    seed: Annotated[Count, Option(help="For weights and data order.", show_default="0")] = None,
    long_text: Annotated[
        Names, Option(help="Long documents for the report.", show_default="the validation text")
    ] = None,
    lengths: Annotated[
        str | None, Option(help="Of the report.", show_default="2048,4096,8192,16384")
    ] = None,
    samples: Annotated[
        Count, Option(help="Of each needle task and length.", show_default="100; 10 on a CPU")
    ] = None,
    no_report: Annotated[bool, Option("--no-report", help="Train, but do not score.")] = False,
    config: Annotated[str | None, Option(help="A TOML file, or the recipe paper-340m.")] = None,
    assignments: Annotated[
        Names, Option("--set", help="Any setting, such as retrofit.ramp=0.5.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Replace layers of a trained model with memory layers, teach them, and report the result."""
    if out is None:
        raise ValueError("give --out, the folder to save the student in")
    options: dict[str, Any] = {
        "layers": parse_numbers("--layers", layers),
        "preset": preset,
        "start": start,
        "learned_carry": learned_carry,
        "next_token": next_token,
        "controls": controls,
        "valid": valid or None,
        "tokenizer": tokenizer,
        "context": context,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "epochs": epochs,
        "steps": steps,
        "seed": seed,
        "long_text": long_text or None,
        "lengths": parse_numbers("--lengths", lengths),
        "samples": samples,
        "report": False if no_report else None,
        "config": config,
        "settings": parse_overrides(assignments or []),
        "overwrite": overwrite,
    }

    find_sources([*(text or []), *(valid or []), *(long_text or [])])
    with quick_imports():
        from memlayers.retrofit import retrofit
        from memlayers.retrofit.report import tables
        from memlayers.training.parallel import leave_processes

    with closing(TrainingProgress()) as progress:
        report = retrofit(teacher, text or None, out, on_progress=progress.update, **options)
    leave_processes()
    if as_json:
        print_figures(report, as_json)
        return
    runs = report["runs"]
    rows = ([key.replace("_", " "), *(run[key] for run in runs.values())] for key in _SHOWN)
    print_table(["", *runs], rows)
    for table in tables(report) if "scores" in report else []:
        stdout.line()
        print_table(*table)


def parse_numbers(option: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(
            f"{option} takes whole numbers with commas between, got {text!r}"
        ) from None
