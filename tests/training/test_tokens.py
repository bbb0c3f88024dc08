import errno
import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from memlayers.training import documents as reader
from memlayers.training import tokens
from memlayers.training.settings import DataSettings
from memlayers.training.tokens import Corpus, prepare_corpus
from training.samples import documents, write_text

SETTINGS = DataSettings(vocab_size=300)


@pytest.fixture
def text(tmp_path):
    return [str(write_text(tmp_path / "a.txt"))]


def split(corpus):
    ends = np.flatnonzero(corpus.ids == corpus.tokenizer.eos_token_id)
    return [part[:-1].tolist() for part in np.split(corpus.ids, ends + 1)[:-1]]


def test_tokens_spell_the_documents_even_one_that_spells_the_end_token(tmp_path):
    texts = [*documents(), "a <|endoftext|> within , and 🙂 ."]
    text = write_text(tmp_path / "a.txt", texts)
    corpus = prepare_corpus([str(text)], tmp_path / "t", SETTINGS)
    assert corpus.documents == len(texts)
    assert corpus.tokenizer.decode(split(corpus)) == texts


def test_pieces_and_groups_change_no_token(tmp_path, text, monkeypatch):
    whole = prepare_corpus(text, tmp_path / "whole", SETTINGS)
    monkeypatch.setattr(reader, "PIECE_LENGTH", 80)
    monkeypatch.setattr(tokens, "GROUP_LENGTH", 100)
    cut = prepare_corpus(text, tmp_path / "cut", SETTINGS, whole.tokenizer)
    assert cut.ids.tolist() == whole.ids.tolist()
    short = prepare_corpus(text, tmp_path / "s", replace(SETTINGS, max_tokens=99), whole.tokenizer)
    assert short.ids.tolist() == whole.ids[:99].tolist()


def test_a_given_tokenizer_opens_documents_as_it_opens_prompts(tmp_path, text):
    tokenizer = prepare_corpus(text, tmp_path / "t", SETTINGS).tokenizer
    tokenizer.add_tokens([f"<{number}>" for number in range(1 << 16)])  # ids past 16 bits
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, start)
    corpus = prepare_corpus(text, tmp_path / "u", SETTINGS, tokenizer)
    assert split(corpus) == tokenizer(documents())["input_ids"]
    assert corpus.ids[0] == tokenizer.bos_token_id > 1 << 16


def test_text_is_tokenised_again_only_when_it_has_changed(tmp_path, text):
    first = prepare_corpus(text, tmp_path / "t", SETTINGS)
    written = (tmp_path / "t" / "tokens.bin").stat().st_mtime_ns
    prepare_corpus(text, tmp_path / "t", SETTINGS)
    assert (tmp_path / "t" / "tokens.bin").stat().st_mtime_ns == written
    write_text(tmp_path / "a.txt", documents(seed=1))
    assert prepare_corpus(text, tmp_path / "t", SETTINGS).sha256 != first.sha256


def test_a_failure_keeps_what_was_there(tmp_path, text):
    first = prepare_corpus(text, tmp_path / "t", SETTINGS)
    (tmp_path / "bad.txt").write_bytes(b"\xff")
    for tokenizer in (None, first.tokenizer):
        with pytest.raises(ValueError, match=r"bad\.txt, line 1"):
            prepare_corpus([*text, str(tmp_path / "bad.txt")], tmp_path / "t", SETTINGS, tokenizer)
    assert Corpus.open(tmp_path / "t").sha256 == first.sha256
    assert {path.name for path in tmp_path.iterdir()} == {"a.txt", "bad.txt", "t"}
    with pytest.raises(FileExistsError, match="not a token folder"):
        prepare_corpus(text, tmp_path, SETTINGS)


def test_a_full_disk_keeps_the_earlier_folder(tmp_path, text, monkeypatch):
    first = prepare_corpus(text, tmp_path / "t", SETTINGS)
    write_text(tmp_path / "a.txt", documents(seed=1))

    def refuse(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", refuse)
    with pytest.raises(OSError, match="No space"):
        prepare_corpus(text, tmp_path / "t", SETTINGS)
    assert Corpus.open(tmp_path / "t").sha256 == first.sha256
    assert {path.name for path in tmp_path.iterdir()} == {"a.txt", "t"}


def test_a_token_folder_that_does_not_fit_is_refused(tmp_path, text):
    folder = tmp_path / "t"
    prepare_corpus(text, folder, SETTINGS)
    other = prepare_corpus(text, tmp_path / "u", DataSettings(vocab_size=260)).tokenizer
    with pytest.raises(ValueError, match="another tokenizer"):
        prepare_corpus([str(folder)], tmp_path / "v", SETTINGS, other)
    with pytest.raises(ValueError, match="cannot be mixed"):
        prepare_corpus([str(folder), *text], tmp_path / "v", SETTINGS)
    (folder / "tokens.bin").write_bytes(b"\0\0")
    with pytest.raises(ValueError, match="cut off"):
        Corpus.open(folder)
    (folder / "tokens.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ValueError, match="has format 2"):
        Corpus.open(folder)
