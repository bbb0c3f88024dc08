"""Reads documents from text, JSON Lines and Parquet files, folders of them, and Hub data sets."""

import bz2
import gzip
import importlib
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

from memlayers.files import not_utf8
from memlayers.names import HUB_PREFIX

END_OF_TEXT = "<|endoftext|>"
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
PIECE_LENGTH = 1 << 16  # characters
RECORD_LIMIT = 1 << 28  # characters in a line of JSON, which has to be read whole

_OPENERS: dict[str, Callable[..., IO[str]]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # zstandard's own reader takes a file that was cut off for a whole one.
    ".zst": lambda path, _mode, encoding: io.TextIOWrapper(
        _extra("pyarrow").input_stream(path, "zstd"), encoding
    ),
}
_UP_TO_LAST_WORD = re.compile(r".*\S(?=\s)", re.DOTALL)

Source = Path | str  # a file, or hub:NAME[:CONFIG][@SPLIT]
Record = tuple[str, Any]  # where it stands, for messages, and what it holds


class Piece(NamedTuple):
    """A document or, so that memory stays bounded, one stretch of a long one."""

    text: str
    ends_document: bool


def find_sources(names: Sequence[str]) -> list[Source]:
    """The files and Hub data sets that `names` stand for. A folder gives all its visible files."""
    sources: list[Source] = []
    for name in names:
        path = Path(name).expanduser()
        if name.startswith(HUB_PREFIX):
            sources.append(name)
        elif path.is_dir():
            if not (files := sorted(_visible_files(path))):
                raise ValueError(f"{name}: the folder holds no files")
            sources += files
        elif path.is_file():
            sources.append(path)
        elif path.exists():
            raise ValueError(f"{name}: is a pipe or a device; save the text in a file")
        else:
            raise FileNotFoundError(f"{name}: no such file or folder")
    return sources


def _visible_files(folder: Path) -> Iterator[Path]:
    """Links are followed. One that leads nowhere is an error, since text would be missing."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _visible_files(path)
        elif path.is_file():
            yield path
        elif path.is_symlink():
            raise FileNotFoundError(f"{path}: the link to {os.readlink(path)} leads to no file")


def read_documents(sources: Iterable[Source], text_field: str = "text") -> Iterator[Piece]:
    """Every document of every source, in order, without the blank space around it."""
    for source in sources:
        is_empty = True
        for piece in _read_source(source, text_field):
            is_empty = False
            yield piece
        if is_empty:
            raise ValueError(f"{source}: holds no text")


def read_records(source: Source) -> Iterator[Record] | None:
    """None for plain text."""
    if isinstance(source, str):
        return _hub_records(source)
    is_compressed = source.suffix.lower() in _OPENERS
    kind = (source.with_suffix("") if is_compressed else source).suffix.lower()
    if kind == ".parquet":
        return _parquet_records(source)
    return _json_records(source) if kind in JSON_SUFFIXES else None


def _read_source(source: Source, text_field: str) -> Iterator[Piece]:
    if (records := read_records(source)) is not None:
        return _record_documents(records, text_field)
    lines = (line for _, line in _lines(Path(source), PIECE_LENGTH))
    return _pieces(None if line.strip() == END_OF_TEXT else line for line in lines)


def _pieces(fragments: Iterable[str | None]) -> Iterator[Piece]:
    """Joins fragments of text, in which None ends a document, into pieces of bounded length."""
    text, has_begun = "", False
    for fragment in fragments:
        if fragment is None:
            if has_begun:
                yield Piece(text.rstrip(), ends_document=True)
            text, has_begun = "", False
            continue
        text += fragment if has_begun else fragment.lstrip()
        has_begun = has_begun or bool(text)
        if len(text) > PIECE_LENGTH:
            # Tokenizers split at the end of a word anyway, so a cut there changes no token.
            head = _UP_TO_LAST_WORD.match(text)
            cut = head.end() if head else len(text)
            yield Piece(text[:cut], ends_document=False)
            text = text[cut:]
    if has_begun:
        yield Piece(text.rstrip(), ends_document=True)


def _record_documents(records: Iterable[Record], text_field: str) -> Iterator[Piece]:
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"{place}: expected an object with a {text_field!r} field")
        if text_field not in record:
            raise ValueError(
                f"{place}: no {text_field!r} field; set --text-field (for a run, data.text_field) "
                f"to one of {list(record)}"
            )
        text = record[text_field]
        if not isinstance(text, str):
            raise ValueError(f"{place}: the {text_field!r} field is {text!r:.40}, not text")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{place}: the text holds half of a surrogate pair") from None
        yield from _pieces(text[at : at + PIECE_LENGTH] for at in range(0, len(text), PIECE_LENGTH))


def _lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. One longer than `limit` comes in several parts."""
    number = 1
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            for line in iter(partial(file.readline, limit), ""):
                if "\0" in line:
                    raise ValueError(f"{path}, line {number}: not UTF-8 text (it has zero bytes)")
                yield number, line
                number += line.endswith("\n")
        except UnicodeDecodeError as error:
            raise not_utf8(path, error, number) from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path}: damaged or cut off ({error})") from None


def _json_records(path: Path) -> Iterator[Record]:
    for number, line in _lines(path, RECORD_LIMIT + 1):
        place = f"{path}, line {number}"
        if len(line) > RECORD_LIMIT:
            raise ValueError(
                f"{place}: longer than the {RECORD_LIMIT:,} characters that a record may have; "
                "a plain text file has no limit"
            )
        line = line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
        if line and not line.isspace():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise ValueError(f"{place}: not one JSON object a line ({cause})") from None
            yield place, record


def _parquet_records(path: Path) -> Iterator[Record]:
    parquet = _extra("pyarrow.parquet")
    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from _numbered(path, (row for batch in batches for row in batch.to_pylist()))
    except (ValueError, OSError) as error:
        raise ValueError(f"{path}: {error}") from None


def _hub_records(source: str) -> Iterator[Record]:
    address, _, split = source.removeprefix(HUB_PREFIX).partition("@")
    name, _, config = address.partition(":")
    load_dataset = _extra("datasets").load_dataset
    rows = load_dataset(name, config or None, split=split or "train", streaming=True)
    return _numbered(source, rows)


def _numbered(source: Source, rows: Iterable[Any]) -> Iterator[Record]:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _extra(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f'this kind of data needs {module}: run pip install ".[data]" in the memlayers checkout'
        ) from None
