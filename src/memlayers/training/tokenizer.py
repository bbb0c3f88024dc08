"""Learns a byte-level BPE, or loads an existing tokenizer."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from memlayers.files import check_for_transformers
from memlayers.names import HUB_PREFIX
from memlayers.training.documents import END_OF_TEXT, Piece

SAMPLE_LENGTH = 100_000_000  # characters that a BPE is learned from, which bounds its memory


def learn_tokenizer(pieces: Iterable[Piece], vocab_size: int) -> PreTrainedTokenizerFast:
    """A BPE of at most `vocab_size` tokens that can spell any text."""

    def sample() -> Iterator[str]:
        length = 0
        for piece in pieces:
            yield piece.text
            length += len(piece.text)
            if length >= SAMPLE_LENGTH:
                return

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(sample(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=END_OF_TEXT)


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerFast:
    """The tokenizer of a run, a token folder, a model folder or a Hub model."""
    name = os.path.expanduser(str(name).removeprefix(HUB_PREFIX))
    if Path(name).is_file():
        raise ValueError(f"{name}: give the folder that holds the tokenizer, not one of its files")
    check_for_transformers(Path(name))
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        if not Path(name).is_dir():
            raise ValueError(f"{name}: no such folder, nor a Hub tokenizer ({error})") from None
        fault = f"unreadable: {error}" if Path(name, "tokenizer.json").exists() else "missing"
        raise ValueError(f"{name}: tokenizer.json is {fault}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.eos_token_id is None:
        raise ValueError(f"{name}: needs a tokenizer.json, and an end-of-text token")
    return tokenizer


def same_vocabulary(first: PreTrainedTokenizerFast, second: PreTrainedTokenizerFast) -> bool:
    return first.eos_token_id == second.eos_token_id and first.get_vocab() == second.get_vocab()
