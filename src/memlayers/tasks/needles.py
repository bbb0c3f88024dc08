"""Needles in a haystack: the six retrieval tasks of RULER (arXiv 2404.06654), in our own words.

A *needle* is a sentence that ties a key to a value. Needles hide in other text, and a question at
the end asks for values. Prompts are spliced from tokens, so each has exactly the length wanted.
"""

import random
import uuid
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerFast

from memlayers.names import check_choice
from memlayers.tasks.encoding import opening_ids, plain_encoder, token_texts


class NeedleTask(NamedTuple):
    kind: str = "number"  # of its values
    keys: int = 1
    asked: int = 1  # of those keys
    values: int = 1  # for each key
    in_text: bool = True  # or in FILLER, repeated

    @property
    def reply_tokens(self) -> int:
        """Room for the values at a token a character, and for a few words around each."""
        return self.asked * self.values * ({"number": 7, "code": 36}[self.kind] + 10)


TASKS = {
    "single_1": NeedleTask(in_text=False),
    "single_2": NeedleTask(),
    "single_3": NeedleTask(kind="code"),
    "multi_key": NeedleTask(keys=4),
    "multi_value": NeedleTask(values=4),
    "multi_query": NeedleTask(keys=4, asked=4),
}
DECILES = 10
SHORT_DOCUMENT = 256  # tokens; a training row holds at most one document for each so many

FILLER = " The road is long. The water is cold. The day goes by. We walk on. Night comes again."
# Common words, so that even a small vocabulary spells each with a token or two.
ADJECTIVES = """
    ancient bad big black blue bright broad brown central clear cold common dark deep direct dry
    early eastern fast fine foreign free full good great green heavy high hot large late light
    little local long lost low modern narrow natural new northern old open poor private quick rare
    red rich round royal short simple slow small soft southern strong thin warm western white wild
""".split()  # noqa: SIM905
NOUNS = """
    animal army ball band bank bird boat book bridge building car castle church city cloud coast
    court desert dog door engine farm field fire fish forest fruit game garden glass hill horse
    house island king lake letter machine market moon mountain music ocean paper park planet queen
    river rock school ship snow song star station stone storm street table tower train tree valley
    wall
""".split()  # noqa: SIM905


class NeedleSample(NamedTuple):
    prompt: np.ndarray  # token ids, up to where the answer starts
    values: list[str]  # what the reply should hold
    depths: list[float]  # of each value's needle: the share of the haystack before it


class _Draft(NamedTuple):
    """A sample without its haystack. The needles that are asked for come first."""

    task: NeedleTask
    needles: list[list[int]]
    question: list[int]
    answer: list[int]
    values: list[str]


class Needles:
    """Makes test prompts and training text, which share no key and no value.

    `haystack` is a stream of `tokenizer`'s ids, such as `Corpus.ids`. Each sample takes its own
    stretch of it, and one that reaches the end goes on from the start.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, haystack: np.ndarray) -> None:
        if not len(haystack):
            raise ValueError("the haystack holds no text")
        self.tokenizer, self._encoder = tokenizer, plain_encoder(tokenizer)
        self._haystack, self._filler = np.asarray(haystack), np.array(self._encode(FILLER))
        self._opening = opening_ids(tokenizer) + self._encode(
            "Secrets are hidden in this text. Remember them, for a question follows.\n\n"
        )
        # Tables by token. A haystack is one document, so the borders in it become line breaks.
        self._plain = np.arange(len(tokenizer), dtype=np.int32)
        self._plain[tokenizer.all_special_ids] = self._encode("\n")[-1]
        texts = token_texts(tokenizer, self._plain.tolist())
        self._starts_word = np.array([text[:1].isspace() for text in texts])
        self._ends_sentence = np.array([text.endswith(tuple(".!?。\n")) for text in texts])

    def samples(self, task: str, length: int, count: int, seed: int = 0) -> list[NeedleSample]:
        """Test prompts that come to `length` tokens with the reply. Depths cycle through deciles.

        A sample depends only on the task, the length, the seed and its own place in the list.
        """
        check_choice("needle task", task, TASKS)
        rng, samples = random.Random(f"{task} {length} {seed}"), []
        for index in range(count):
            draft = self._draft(TASKS[task], rng, for_test=True)
            needed = self._length(draft) - len(draft.answer) + draft.task.reply_tokens
            if length < needed + DECILES:
                raise ValueError(
                    f"{task} needs a context of more than {needed + DECILES} tokens, got {length}"
                )
            deciles = [(index + step) % DECILES for step in (0, *rng.sample(range(1, DECILES), 3))]
            prompt, depths = self._hide(draft, length - needed, deciles, rng)
            samples.append(NeedleSample(prompt, draft.values, depths[: len(draft.values)]))
        return samples

    def training_rows(
        self, rows: int, context: int, seed: int = 0, tasks: Sequence[str] = tuple(TASKS)
    ) -> np.ndarray:
        """[rows, context] ids: answered samples, each closed by the end-of-text token.

        No document crosses a row's end, so the rows can join a corpus at any multiple of `context`.
        Lengths vary up to a whole row, since short documents teach recall first.
        """
        for task in tasks:
            check_choice("needle task", task, TASKS)
        rng = random.Random(f"training {seed}")
        ids = np.empty((rows, context), np.min_scalar_type(len(self.tokenizer) - 1))
        for row in ids:
            drafts, spare = [], context
            for _ in range(round(max(1, context / SHORT_DOCUMENT) ** rng.random())):
                draft = self._draft(TASKS[rng.choice(tasks)], rng, for_test=False)
                if (needed := self._length(draft) + DECILES) <= spare:
                    drafts.append(draft)
                    spare -= needed
            if not drafts:
                raise ValueError(f"needles need a context of more than {needed}, got {context}")
            cuts = [0, *sorted(rng.randint(0, spare) for _ in drafts[1:]), spare]
            parts: list[Sequence[int] | np.ndarray] = []
            for draft, share in zip(drafts, np.diff(cuts).tolist(), strict=True):
                deciles = rng.sample(range(DECILES), len(draft.needles))
                parts += [self._hide(draft, DECILES + share, deciles, rng)[0], draft.answer]
            row[:] = np.concatenate(parts)
        return ids

    def _encode(self, text: str) -> list[int]:
        return self._encoder.encode(text, add_special_tokens=False).ids

    def _length(self, draft: _Draft) -> int:
        return sum(map(len, [self._opening, *draft.needles, draft.question, draft.answer]))

    def _draft(self, task: NeedleTask, rng: random.Random, for_test: bool) -> _Draft:
        keys = _draw(task.keys, partial(_key, rng), for_test)
        values = _draw(task.keys * task.values, partial(_value, task.kind, rng), for_test)
        needles = [
            self._encode(f" The secret {task.kind} for {keys[index // task.values]} is {value}.")
            for index, value in enumerate(values)
        ]
        wanted = values[: task.asked * task.values]
        noun, verb = (task.kind, "is") if len(wanted) == 1 else (f"{task.kind}s", "are")
        subject = f"secret {noun} for {_listed(keys[: task.asked])}"
        question = f"\n\nQuestion: What {verb} the {subject}?\nAnswer: The {subject} {verb}"
        answer = [*self._encode(f" {_listed(wanted)}."), self.tokenizer.eos_token_id]
        return _Draft(task, needles, self._encode(question), answer, wanted)

    def _hide(
        self, draft: _Draft, size: int, deciles: list[int], rng: random.Random
    ) -> tuple[np.ndarray, list[float]]:
        """The prompt around a haystack of `size` tokens, and each needle's depth."""
        source = self._haystack if draft.task.in_text else self._filler
        lead = 64  # tokens in which to find a good place to start
        stretch = (rng.randrange(len(source)) + np.arange(1 + lead + size)) % len(source)
        text = self._plain[source[stretch]]
        # How well a cut before each token suits: best between sentences, then between words.
        suits = self._starts_word[text[1:]] + 2 * self._ends_sentence[text[:-1]]

        def cut(low: int, high: int) -> int:
            return low + int(rng.choice(np.flatnonzero(suits[low:high] == suits[low:high].max())))

        start = cut(0, lead)
        text, suits = text[1 + start :][:size], suits[start:]
        edges = [-(-size * decile // DECILES) for decile in range(DECILES + 1)]
        places = [cut(*edges[decile : decile + 2]) for decile in deciles[: len(draft.needles)]]
        if draft.task.values > 1:  # they are answered in the order of the text
            places.sort()
        parts: list[Sequence[int] | np.ndarray] = [self._opening]
        done = 0
        for place, needle in sorted(zip(places, draft.needles, strict=True)):
            parts += [text[done:place], needle]
            done = place
        prompt = np.concatenate([*parts, text[done:], draft.question], dtype=np.int32)
        return prompt, [place / size for place in places]


def _draw(count: int, make: Callable[[], str], for_test: bool) -> list[str]:
    """Distinct keys or values. A checksum sets a quarter of all aside for tests."""
    drawn: list[str] = []
    while len(drawn) < count:
        text = make()
        if (zlib.crc32(text.encode()) % 4 == 0) == for_test and text not in drawn:
            drawn.append(text)
    return drawn


def _key(rng: random.Random) -> str:
    return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"


def _value(kind: str, rng: random.Random) -> str:
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
