"""JSON records that carry a format version."""

import json
from pathlib import Path
from typing import Any

from memlayers.files import writing_file

FORMAT_VERSION = 1


def write_record(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    with writing_file(path) as staged:
        staged.write_text(text + "\n", encoding="utf-8")


def read_record(path: Path, *needed: str) -> dict[str, Any]:
    """`needed` are the fields that it must have."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path}: damaged, or not written by memlayers") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path}: has format {version}, and this release reads format {FORMAT_VERSION}; "
            "upgrade memlayers"
        )
    if missing := [name for name in needed if name not in record]:
        raise ValueError(f"{path}: damaged; it has no {missing[0]!r}")
    return record
