"""`memlayers convert`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from memlayers.cli.output import JsonOption, print_figures
from memlayers.resources import quick_imports


def convert(
    source: Annotated[str, Argument(help="A checkpoint's folder or Hub name.")],
    out: Annotated[Path, Argument(help="The new folder.")],
    as_json: JsonOption = False,
) -> None:
    """Convert FLA's Gated DeltaNet or MoM checkpoint to ours, or our Gated DeltaNet to FLA's."""
    with quick_imports():
        from memlayers.model.convert import convert

    print_figures(convert(source, out), as_json)
