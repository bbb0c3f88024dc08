"""Token folders: a corpus tokenised once, memory-mapped, with its tokenizer beside it."""

import hashlib
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerFast

from memlayers.files import writing_folder
from memlayers.tasks.encoding import opening_ids, plain_encoder
from memlayers.training.documents import Piece, Source, find_sources, read_documents
from memlayers.training.settings import DataSettings
from memlayers.training.storage import read_record, write_record
from memlayers.training.tokenizer import learn_tokenizer, load_tokenizer, same_vocabulary

logger = logging.getLogger(__name__)

RECORD = "tokens.json"
IDS = "tokens.bin"
GROUP_LENGTH = 1 << 21  # characters handed to the tokenizer's threads at once
LONG_TOKEN = 8  # characters; where few tokens are wanted, little more than they need is read


@dataclass(frozen=True)
class Corpus:
    """Documents end to end, each closed by the tokenizer's end-of-text token."""

    ids: np.ndarray
    tokenizer: PreTrainedTokenizerFast
    documents: int
    sha256: str

    @classmethod
    def open(cls, folder: Path, tokenizer: PreTrainedTokenizerFast | None = None) -> "Corpus":
        """Refuses a folder that `tokenizer`, if one is given, did not make."""
        record = read_record(folder / RECORD, "dtype", "tokens", "documents", "sha256")
        dtype = np.dtype(record["dtype"])
        if (folder / IDS).stat().st_size != record["tokens"] * dtype.itemsize:
            raise ValueError(f"{folder / IDS}: cut off; it should hold {record['tokens']:,} tokens")
        ids = np.memmap(folder / IDS, dtype, mode="r")
        own = load_tokenizer(folder)
        if tokenizer is not None and not same_vocabulary(tokenizer, own):
            raise ValueError(f"{folder}: was made with another tokenizer than this model's")
        return cls(ids, own, record["documents"], record["sha256"])


def token_folder(names: Sequence[str]) -> Path | None:
    """The token folder that `names` gives, or None if they give text."""
    paths = [Path(name).expanduser() for name in names]
    folders = [path for path in paths if (path / RECORD).is_file() or (path / IDS).is_file()]
    if folders and len(names) > 1:
        raise ValueError(f"{folders[0]}: a token folder cannot be mixed with other data")
    return folders[0] if folders else None


def read_ids(
    names: Sequence[str],
    tokenizer: PreTrainedTokenizerFast,
    text_field: str = "text",
    max_tokens: int | None = None,
) -> np.ndarray:
    """The ids of a token folder, or of text, as `Corpus.ids` has them. Nothing is written."""
    if given := token_folder(names):
        return Corpus.open(given, tokenizer).ids[:max_tokens]
    pieces = read_documents(find_sources(names), text_field)
    return np.concatenate(list(encode(pieces, tokenizer, max_tokens)))


def prepare_corpus(
    names: Sequence[str],
    folder: Path,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast | None = None,
) -> Corpus:
    """Opens the token folder that `names` gives, or tokenises their text into `folder`.

    The work is skipped if `folder` already holds it. With no tokenizer, here or in `settings`,
    one is learned from the text.
    """
    if tokenizer is None and settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer)
    if given := token_folder(names):
        return Corpus.open(given, tokenizer)

    sources = find_sources(names)
    if folder.is_file():
        raise FileExistsError(f"{folder}: is a file; tokens need a folder")
    for name in names:
        if folder.resolve().is_relative_to(Path(name).expanduser().resolve()):
            raise ValueError(
                f"{name}: the output lies in this folder, and would be read as text when the "
                "command is repeated; choose an --out outside it"
            )
    origin = {
        "sources": [_describe(source) for source in sources],
        "text_field": settings.text_field,
        "max_tokens": settings.max_tokens,
        "learned_vocab_size": settings.vocab_size if tokenizer is None else None,
    }
    if (folder / RECORD).is_file():
        if read_record(folder / RECORD, "origin")["origin"] == origin:
            with suppress(OSError, ValueError):  # a damaged folder is made again
                return Corpus.open(folder, tokenizer)
    elif any(folder.glob("[!.]*")):
        raise FileExistsError(f"{folder}: is not empty, and is not a token folder")

    if tokenizer is None:
        logger.info("Learning a BPE of %d tokens", settings.vocab_size)
        sample = read_documents(sources, settings.text_field)
        tokenizer = learn_tokenizer(sample, settings.vocab_size)
    logger.info("Tokenising into %s", folder)
    pieces = read_documents(sources, settings.text_field)
    _write_folder(folder, pieces, tokenizer, settings.max_tokens, origin)
    return Corpus.open(folder)


def _describe(source: Source) -> list[str | int]:
    if isinstance(source, str):
        return [source]
    status = source.stat()
    return [str(source.resolve()), status.st_size, status.st_mtime_ns]


def _write_folder(
    folder: Path,
    pieces: Iterable[Piece],
    tokenizer: PreTrainedTokenizerFast,
    max_tokens: int | None,
    origin: dict[str, Any],
) -> None:
    tokens, documents, digest = 0, 0, hashlib.sha256()
    with writing_folder(folder, RECORD) as staged:
        with (staged / IDS).open("wb") as file:
            for ids in encode(pieces, tokenizer, max_tokens):
                file.write(ids.data)
                digest.update(ids.data)
                tokens += len(ids)
                documents += int((ids == tokenizer.eos_token_id).sum())
        tokenizer.save_pretrained(staged)
        counts = {"tokens": tokens, "documents": documents, "sha256": digest.hexdigest()}
        write_record(staged / RECORD, {"dtype": _id_type(tokenizer), **counts, "origin": origin})


def _id_type(tokenizer: PreTrainedTokenizerFast) -> str:
    return "<u2" if len(tokenizer) <= 1 << 16 else "<u4"


def encode(
    pieces: Iterable[Piece], tokenizer: PreTrainedTokenizerFast, max_tokens: int | None = None
) -> Iterator[np.ndarray]:
    """The ids of each group of pieces. Reading and writing overlap the tokenizer's own work."""
    encoder, opening, end = plain_encoder(tokenizer), opening_ids(tokenizer), tokenizer.eos_token_id
    left = sys.maxsize if max_tokens is None else max_tokens

    with ThreadPoolExecutor(1) as pool:
        jobs = (
            (group, pool.submit(encoder.encode_batch_fast, [p.text for p in group], False, False))
            for group in _groups(pieces, min(GROUP_LENGTH, left * LONG_TOKEN))
        )
        job, starts_document = next(jobs, None), True
        while job and left > 0:
            (group, encodings), job = job, next(jobs, None)
            ids: list[int] = []
            for piece, encoding in zip(group, encodings.result(), strict=True):
                ids += opening * starts_document + encoding.ids + [end] * piece.ends_document
                starts_document = piece.ends_document
            yield np.array(ids[:left], _id_type(tokenizer))
            left -= len(ids)


def _groups(pieces: Iterable[Piece], group_length: int) -> Iterator[list[Piece]]:
    group, length = [], 0
    for piece in pieces:
        group.append(piece)
        length += len(piece.text)
        if length >= group_length:
            yield group
            group, length = [], 0
    if group:
        yield group
