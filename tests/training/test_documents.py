import bz2
import gzip
import json
import lzma

import pytest

from memlayers.training import documents
from memlayers.training.documents import find_sources, read_documents

TEXTS = ["Café\n\nsecond paragraph", "記憶 \u2028 [bold]x[/bold]"]
PLAIN = "".join(f"{text}\n<|endoftext|>\n" for text in TEXTS)
JSON_LINES = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def zstd(data):
    return pytest.importorskip("pyarrow").compress(data, "zstd", asbytes=True)


def read(*names, **options):
    texts = [""]
    for piece in read_documents(find_sources([str(name) for name in names]), **options):
        texts[-1] += piece.text
        texts += [""] * piece.ends_document
    assert texts.pop() == ""
    return texts


@pytest.mark.parametrize(("suffix", "clean"), [(".txt", PLAIN), (".jsonl", JSON_LINES)])
@pytest.mark.parametrize(
    ("compression", "save"),
    [
        ("", str.encode),
        ("", lambda text: text.encode("utf-8-sig")),
        ("", lambda text: text.replace("\n", "\r\n").encode()),
        ("", lambda text: text.replace("\n", "\r").encode()),
        ("", lambda text: f"\n \n{text}\n\n".encode()),
        ("", lambda text: text.rstrip().encode()),
        (".gz", lambda text: gzip.compress(text.encode())),
        (".bz2", lambda text: bz2.compress(text.encode())),
        (".xz", lambda text: lzma.compress(text.encode("utf-8-sig"))),
        (".zst", lambda text: zstd(text.encode("utf-8-sig"))),
    ],
)
def test_files_as_people_save_them(tmp_path, suffix, clean, compression, save):
    path = tmp_path / f"my text{suffix}{compression}".upper()
    path.write_bytes(save(clean))
    assert read(path) == TEXTS


def test_a_folder_gives_its_visible_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "c.jsonl").write_text('{"body": "third"}')
    (tmp_path / "a.txt").write_text("first\n<|endoftext|>\n<|endoftext|>\nsecond")
    (tmp_path / ".DS_Store").write_bytes(b"\xff\0")
    assert read(tmp_path, text_field="body") == ["first", "second", "third"]


def test_a_folders_links_are_followed_and_a_broken_one_is_named(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "a.txt").write_text("linked")
    (tmp_path / "texts" / "link").symlink_to(tmp_path / "elsewhere")
    assert read(tmp_path / "texts") == ["linked"]
    (tmp_path / "elsewhere").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match=r"link: the link to .*elsewhere leads to no file"):
        read(tmp_path / "texts")


def test_joined_files_may_each_have_a_byte_order_mark(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(JSON_LINES.encode("utf-8-sig") * 2)
    assert read(tmp_path / "a.jsonl") == TEXTS * 2


@pytest.mark.parametrize("text", ["some words\n\n" * 30 + "end", "word " * 70 + "end", "x" * 333])
def test_a_long_document_comes_whole_in_bounded_pieces(tmp_path, monkeypatch, text):
    monkeypatch.setattr(documents, "PIECE_LENGTH", 32)
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": text}))
    assert read(tmp_path) == [text, text]
    assert max(len(piece.text) for piece in read_documents(sorted(tmp_path.iterdir()))) <= 64


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"id": [1, 2], "text": TEXTS}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == TEXTS
    with pytest.raises(ValueError, match=r"a.parquet, row 1: no 'body' field.*'id', 'text'"):
        read(tmp_path / "a.parquet", text_field="body")
    with (tmp_path / "a.parquet").open("r+b") as file:
        file.write(b"PAR1" + b"x" * 200)
    with pytest.raises(ValueError, match=r"a\.parquet: "):
        read(tmp_path / "a.parquet")


def test_zstandard_frames_are_read_whole_or_refused(tmp_path):
    path, frame = tmp_path / "a.txt.zst", zstd(PLAIN.encode())
    path.write_bytes(frame * 2)
    assert read(path) == TEXTS * 2
    for content in (frame + frame[:-5], b"plain text"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.txt\.zst: damaged or cut off"):
            read(path)


def test_a_data_set_streams_the_split_that_is_named(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text(JSON_LINES, encoding="utf-8")
    (tmp_path / "set" / "test.jsonl").write_text('{"text": "held out"}')
    assert read("hub:set") == TEXTS
    assert read("hub:set:default@test") == ["held out"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "a.txt: holds no text"),
        ("a.txt", b" \n<|endoftext|>\n", "a.txt: holds no text"),
        ("a.txt", b"fine\n" * 5000 + "café\n".encode("cp1252"), "a.txt, line 5001: not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1: not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "a.txt, line 1: not UTF-8"),
        ("a.txt.xz", lzma.compress(b"some text")[:-20], "a.txt.xz: damaged or cut off"),
        ("a.txt.gz", b"plain text", "a.txt.gz: damaged or cut off"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not one JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: no 'text' field.*\['body'\]"),
        ("a.jsonl", b'{"text": null}', "line 1: the 'text' field is None"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.json", b'[{"text": "a"}]', "line 1: expected an object"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_missing_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.txt: no such file"):
        read(tmp_path / "nothing.txt")
    with pytest.raises(ValueError, match="holds no files"):
        read(tmp_path)
