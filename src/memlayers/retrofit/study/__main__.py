"""`python -m memlayers.retrofit.study`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from transformers.utils.logging import disable_progress_bar
from typer import Argument, Option

from memlayers.cli.output import stdout, with_plain_errors
from memlayers.cli.retrofit import parse_numbers
from memlayers.retrofit.report import markdown
from memlayers.retrofit.study.plan import QUICK, Study
from memlayers.retrofit.study.run import MODELS, run_study


def main(
    train: Annotated[Path, Argument(help="A token folder.")],
    valid: Annotated[Path, Argument(help="A token folder with the same tokenizer.")],
    long_text: Annotated[str, Argument(help="Documents of 16,384 tokens or more.")],
    out: Annotated[Path, Option(help="Unfinished work resumes.")],
    quick: Annotated[bool, Option("--quick", help="A rehearsal, for a CPU.")] = False,
    workers: Annotated[int, Option(min=0, max=len(MODELS), help="Processes.")] = len(MODELS),
    layers: Annotated[str | None, Option(help="To replace.", show_default="1,3")] = None,
    teacher_steps: Annotated[int | None, Option(min=1, show_default="1800")] = None,
    steps: Annotated[int | None, Option(min=1, show_default="400")] = None,
    samples: Annotated[int | None, Option(min=1, show_default="100")] = None,
) -> None:
    """Train a 15M Gated DeltaNet, retrofit it in four ways, and compare them with the controls."""
    disable_progress_bar()
    given: dict[str, Any] = {"teacher_steps": teacher_steps, "steps": steps, "samples": samples}
    if chosen := parse_numbers("--layers", layers):
        given["layers"] = tuple(chosen)
    sizes = (QUICK if quick else {}) | {name: x for name, x in given.items() if x is not None}
    report = run_study(Study(train, valid, long_text, out, **sizes), workers)
    stdout.print(markdown(report), soft_wrap=True)
    if report["failures"]:
        raise ValueError(f"these runs failed: {', '.join(report['failures'])}")


if __name__ == "__main__":
    typer.run(with_plain_errors(main))
