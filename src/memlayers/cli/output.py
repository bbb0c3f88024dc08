"""What every command shares: figures go to standard output, and all else to standard error."""

import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from memlayers.resources import explaining_lack_of_memory

JsonOption = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]

# Under torchrun, the first process speaks for all. Users' text is never read as markup.
_IS_FIRST_PROCESS = os.environ.get("RANK", "0") == "0"
stdout = Console(markup=False, highlight=False, emoji=False, quiet=not _IS_FIRST_PROCESS)
stderr = Console(markup=False, highlight=False, emoji=False, quiet=stdout.quiet, stderr=True)

_EXPECTED_ERRORS = (ValueError, OSError, ModuleNotFoundError, FloatingPointError, MemoryError)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        stderr.print(record.getMessage(), soft_wrap=True)


def with_plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the library's messages, and turns bad input into one line with no traceback."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        logger, handler = logging.getLogger("memlayers"), _Messages()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            with explaining_lack_of_memory("try a smaller model, batch or context"):
                command(**arguments)
        except _EXPECTED_ERRORS as error:
            if os.environ.get("MEMLAYERS_TRACEBACK"):
                raise
            was_stopped = isinstance(error, InterruptedError)
            print(f"{'memlayers' if was_stopped else 'error'}: {error}", file=sys.stderr)
            raise typer.Exit(130 if was_stopped else 1) from None
        finally:
            logger.removeHandler(handler)

    return run


def checked_words(words: str) -> str:
    """Python lets an argument's bytes through where they are not text, and tokenizers do not."""
    try:
        words.encode()
    except UnicodeEncodeError:
        raise ValueError("the words on the command line are not utf-8") from None
    return words


def print_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        stdout.print(json.dumps(figures, indent=2), soft_wrap=True)
    else:
        print_table([], [(name.replace("_", " "), value) for name, value in figures.items()])


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*header, show_header=bool(header), box=None)
    for row in rows:
        table.add_row(*map(_cell, row))
    if header:  # squeezed to the terminal's width, figures would lose their digits
        table.width = stdout.measure(table, options=stdout.options.update_width(1 << 16)).maximum
    stdout.print(table, crop=False)


def _cell(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "unknown" if value is None else f"{value:,}" if type(value) is int else str(value)
