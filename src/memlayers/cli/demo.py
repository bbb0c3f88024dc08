"""`memlayers demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from memlayers.cli.output import JsonOption, print_figures, print_table, stderr, stdout
from memlayers.resources import quick_imports


def demo(
    out: Annotated[Path, Option(help="Where to leave the table and picture.")] = Path("runs/demo"),
    seed: Annotated[int, Option(min=0, help="For the weights and the task.")] = 0,
    as_json: JsonOption = False,
) -> None:
    """Show what the layers do, in a few minutes on a laptop, with no data and no network."""
    with quick_imports():
        from memlayers.experiments.demo import run_demo, tables

    figures = run_demo(out, seed)
    if as_json:
        print_figures(figures, as_json)
    else:
        for title, header, rows in tables(figures):
            stdout.print(f"\n{title}\n")
            print_table(header, rows)
    stderr.print(f"\nWrote {out / 'demo.md'} and {out / 'demo.png'}", soft_wrap=True)
