"""Runs the Python examples of the README and the manual, and follows their links."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from memlayers import dropin
from memlayers.training.run import train_language_model
from training.samples import documents, tiny_run, write_text

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """The files that the manual's commands would have left, at a small size."""
    folder = tmp_path_factory.mktemp("manual")
    text = write_text(folder / "train.txt", documents(1200))
    for name in ("novel.txt", "article.txt"):
        write_text(folder / name)
    narrow = {"model__hidden_size": 16, "model__head_dim": 8, "train__steps": 1}
    train_language_model(tiny_run(text, model__preset="bayesian", **narrow), folder / "runs/first")
    teacher = folder / "runs/teacher"
    train_language_model(tiny_run(text, model__num_hidden_layers=4, **narrow), teacher)
    for name in ("runs/second", "runs/study/teacher"):
        shutil.copytree(teacher, folder / name)
    shutil.copytree(teacher / "tokens/train", folder / "tokens/valid")
    return folder


@pytest.mark.skipif(torch.cuda.is_available(), reason="each of their sizes would compile kernels")
@each([page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))])
def test_a_pages_examples_run_in_order(page, workplace, monkeypatch, request):
    patch_qwen = dropin.patch_qwen
    monkeypatch.setattr(dropin, "patch_qwen", lambda: request.addfinalizer(patch_qwen().close))
    monkeypatch.chdir(workplace)
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))  # for a failure's line number
        exec(compile(lines_before + example[1], page, "exec"), names)


@each(PAGES)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
