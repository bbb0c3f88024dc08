"""Folders that appear whole or not at all, and JSON records that carry a format version."""

import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def staging_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Gives a staged file or folder its real name, once its bytes are on the disk."""
    staged = staging_path(path)
    for file in staged.iterdir() if staged.is_dir() else [staged]:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
    staged.replace(path)


def write_record(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    staging_path(path).write_text(text + "\n", encoding="utf-8")
    publish(path)


def read_record(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record.pop("format_version")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path}: damaged, or not written by memlayers") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path}: has format {version}, and this release reads format {FORMAT_VERSION}; "
            "upgrade memlayers"
        )
    return record
