"""Reads settings with errors that name the place, and writes files that are whole or absent."""

import codecs
import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memlayers.names import HUB_PREFIX

CONFIG_LIMIT = 16 << 20  # bytes; room to list a hundred thousand files
_MODEL_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")


def read_config_text(path: Path) -> str:
    if path.stat().st_size > CONFIG_LIMIT:
        raise ValueError(f"{path}: too large; settings may take {CONFIG_LIMIT >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def not_utf8(path: Path, error: UnicodeDecodeError, first_line: int = 1) -> ValueError:
    line = first_line + error.object.count(b"\n", 0, error.start)
    return ValueError(f"{path}, line {line}: not UTF-8; save the file as UTF-8")


def read_json(path: Path) -> dict[str, Any]:
    text = read_config_text(path)
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: not JSON, or cut off ({error})") from None
    if not isinstance(record, dict):
        raise ValueError(f"{path}: not a JSON object")
    return record


def check_model_folder(source: str | Path) -> None:
    """Passes any hub:OWNER/NAME."""
    if not str(source).startswith(HUB_PREFIX) and not Path(source, "config.json").is_file():
        raise FileNotFoundError(f"{source}: holds no finished model (config.json is missing)")


def check_for_transformers(folder: Path) -> None:
    """Names a settings file that transformers would pass over, or refuse without naming it."""
    for path in filter(Path.is_file, (folder / name for name in _MODEL_SETTINGS)):
        read_json(path)
        if path.read_bytes().startswith(codecs.BOM_UTF8):
            raise ValueError(f"{path}: transformers cannot read a byte-order mark; save it without")


def staging_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def publish(path: Path) -> None:
    """Gives a staged file or folder its real name, once its bytes are on the disk."""
    _sync(staging_path(path))
    staging_path(path).replace(path)


@contextmanager
def writing_file(path: Path) -> Iterator[Path]:
    """Yields where to write. If that fails, an earlier file at `path` stays whole."""
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with _naming_failures(path):
            yield staged
            _sync(staged)
            staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


@contextmanager
def writing_folder(folder: Path, marker: str) -> Iterator[Path]:
    """Yields a folder whose files then join `folder`. If writing them fails, nothing changes.

    `marker` is the file that readers look for first. It is absent while old and new are mixed.
    """
    is_new = not folder.exists()
    staged = staging_path(folder if is_new else folder / "new")
    shutil.rmtree(staged, ignore_errors=True)  # what a killed process left
    staged.mkdir(parents=True)
    try:
        with _naming_failures(folder):
            yield staged
            if is_new:
                publish(folder)
                return
            _sync(staged)
            (folder / marker).unlink(missing_ok=True)
            for file in sorted(staged.iterdir(), key=lambda file: file.name == marker):
                file.replace(folder / file.name)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    """A full disk's error names no file. From safetensors or tokenizers, it is no OSError."""
    try:
        yield
    except Exception as error:
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not is_full and "(os error" not in str(error):
            raise
        raise OSError(f"{path}: could not be written: {error}") from error


def _sync(path: Path) -> None:
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
