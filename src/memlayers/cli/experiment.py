"""`memlayers experiment`."""

import math
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from memlayers.cli.output import JsonOption, print_figures, print_table, stderr, stdout
from memlayers.cli.tokenize import TEXT_HELP
from memlayers.experiments import EXPERIMENTS, NEED_TEXT, SCALES, module_of
from memlayers.experiments.workers import Workers
from memlayers.names import check_choice
from memlayers.resources import quick_imports
from memlayers.training.documents import find_sources

Names = list[str] | None


def experiment(
    names: Annotated[Names, Argument(help="One or more of those that --list shows.")] = None,
    show_list: Annotated[bool, Option("--list", help="List the experiments.")] = False,
    scale: Annotated[str, Option(help="quick, for a CPU, or paper, for a GPU.")] = "quick",
    preset: Annotated[Names, Option(help="In place of the experiment's own; repeatable.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="How many, in place of its own.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="Cuts each run, to rehearse.")] = None,
    text: Annotated[Names, Option(help=f"To train on. {TEXT_HELP} Or a token folder.")] = None,
    valid: Annotated[
        Names, Option(help="Validation text.", show_default="the end of the text")
    ] = None,
    long_text: Annotated[
        Names, Option(help="Long documents, for mom.", show_default="the validation text")
    ] = None,
    text_field: Annotated[str, Option(help="Where records hold text.")] = "text",
    workers: Annotated[int, Option(min=1, help="Runs at once, each in a process.")] = 1,
    time_limit: Annotated[
        float | None, Option(min=0, help="Seconds after which to stop. 0 only reports.")
    ] = None,
    cuda_graph: Annotated[bool, Option(help="On a GPU, replay each step as a graph.")] = True,
    out: Annotated[Path, Option(help="Where results go, and resume.")] = Path("runs/experiments"),
    as_json: JsonOption = False,
) -> None:
    """Run the papers' experiments, and leave their figures and a plot."""
    if show_list:
        print_figures(EXPERIMENTS, as_json)
        return
    if not names:
        raise ValueError(f"name an experiment: {', '.join(EXPERIMENTS)}")
    for name in names:
        check_choice("experiment", name, EXPERIMENTS)
    check_choice("scale", scale, SCALES)
    on_text = [name for name in names if name in NEED_TEXT]
    if on_text and not text:
        raise ValueError(f"{on_text[0]} trains on your text: give --text")
    if not on_text and (text or valid or long_text):
        raise ValueError(f"{names[0]} makes its own data; text is for {', '.join(NEED_TEXT)}")

    find_sources([*(text or []), *(valid or []), *(long_text or [])])

    records, limit = {}, math.inf if time_limit is None else time_limit
    with closing(Workers(workers, limit, module_of(names[0]))) as pool:
        with quick_imports():
            from memlayers.experiments.runs import Request
            from memlayers.experiments.sweep import Sweep
            from memlayers.experiments.texts import Texts

        request = Request(scale, preset or (), seeds, max_steps, cuda_graph=cuda_graph)
        if text:
            request.texts = Texts.prepare(
                text, valid or [], long_text or [], scale, out, text_field
            )
        for sweep in [Sweep(name, request, out) for name in dict.fromkeys(names)]:
            records[sweep.name] = record = sweep.run(pool)
            for table in [] if as_json else record["tables"]:
                stdout.print(f"\n{table['title']}\n", soft_wrap=True)
                print_table(table["header"], table["rows"])
            message = f"\nWrote {sweep.path}" + (" and its .png" if record["tables"] else "")
            if record["runs_left"]:
                message += (
                    f". {record['runs_left']} runs or more are left: the same command resumes"
                )
            stderr.print(message, soft_wrap=True)
    if as_json:
        print_figures(records, as_json)
    if failed := [name for record in records.values() for name in record["failures"]]:
        stderr.print(f"error: these runs failed: {'; '.join(failed)}", soft_wrap=True)
        raise Exit(1)
