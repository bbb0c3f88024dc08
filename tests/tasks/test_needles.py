import re

import numpy as np
import pytest

from memlayers.tasks.needles import TASKS, Needles
from memlayers.training.documents import Piece
from memlayers.training.tokenizer import learn_tokenizer

NEEDLE = re.compile(r" The secret \w+ for (\w+ \w+) is ([\w-]+)\.")
TEXT = "Hay lies here. Straw lies there, by the barn."


@pytest.fixture(scope="module")
def needles():
    tokenizer = learn_tokenizer([Piece(TEXT + " The secret number for is" * 9, True)], 300)
    return Needles(tokenizer, np.array([*tokenizer.encode(TEXT), tokenizer.eos_token_id]))


def parse(text):
    """The needles in the text, and the values that its question asks for."""
    haystack, question = text.split("\n\nQuestion: ")
    hidden = NEEDLE.findall(haystack)
    keys = re.split(", | and ", re.search(r" for (.*)\?", question)[1])
    return hidden, [value for asked in keys for key, value in hidden if key == asked]


@pytest.mark.parametrize("task", TASKS)
def test_a_prompt_holds_its_answers_at_their_depths(needles, task):
    samples, kind = needles.samples(task, 1500, 20), TASKS[task]
    for prompt, values, depths in samples:
        assert len(prompt) + kind.reply_tokens == 1500
        text = needles.tokenizer.decode(prompt)
        hidden, asked = parse(text)
        assert len(hidden) == kind.keys * kind.values and asked == values
        assert "<|endoftext|>" not in text and ("Straw" in text) == kind.in_text
        haystack = text.split("\n\n")[1]
        for value, depth in zip(values, depths, strict=True):
            before = NEEDLE.sub("", haystack[: haystack.index(value)]).split(" The secret")[0]
            assert len(before) / len(NEEDLE.sub("", haystack)) == pytest.approx(depth, abs=0.02)
            assert before.endswith((".", "\n")) or not before
    if kind.values == 1:
        assert [int(10 * sample.depths[0]) for sample in samples] == [*range(10)] * 2


def test_samples_depend_on_the_seed_and_not_on_their_count(needles):
    few, many, other = (needles.samples("multi_key", 600, *x) for x in ((2, 0), (5, 0), (2, 1)))
    assert np.array_equal(few[1].prompt, many[1].prompt) and few[1].values != other[1].values


def test_training_rows_hold_whole_answered_documents_with_needles_of_their_own(needles):
    rows, decode = needles.training_rows(150, 1024), needles.tokenizer.decode
    assert rows.shape == (150, 1024) and (rows[:, -1] == needles.tokenizer.eos_token_id).all()
    trained, counts = set(), set()
    for row in rows:
        *documents, _ = decode(row).split("<|endoftext|>")
        counts.add(len(documents))
        for text in documents:
            hidden, asked = parse(text)
            assert re.split(", | and ", re.split(" is | are ", text)[-1][:-1]) == asked
            trained.update(*hidden)
    assert counts == {1, 2, 3, 4}
    tested = set()
    for sample in needles.samples("multi_query", 600, 200):
        tested.update(*parse(decode(sample.prompt))[0])
    assert len(tested) > 1000 and len(trained) > 1000 and not tested & trained


def test_bad_requests_name_the_cause(needles):
    with pytest.raises(ValueError, match="multi_query needs a context of more than"):
        needles.samples("multi_query", 100, 1)
    with pytest.raises(ValueError, match="need a context of more than"):
        needles.training_rows(1, 50)
    with pytest.raises(ValueError, match="Did you mean 'multi_key'"):
        needles.samples("multikey", 600, 1)
