"""The prompt and score of the recall tasks that the harness lacks. See tasks/."""

import re
from typing import Any

_MARKUP = re.compile(r"\[(PAR|DOC|TLE)\]")  # TriviaQA's


def prompt(record: dict[str, Any]) -> str:
    """The passage, and then the question, which in these data sets is a sentence to complete."""
    passage = _MARKUP.sub("", record["passage" if "passage" in record else "context"]).strip()
    question = record["question"].strip()
    if question and passage.lower().endswith(question.lower()):
        passage = passage[: -len(question)]
    return f"{passage.strip().strip('.')}. {question}"


def answers(record: dict[str, Any]) -> list[str]:
    given = record["answers"]
    return given["text"] if isinstance(given, dict) else given  # the first is SQuAD's layout


def score(record: dict[str, Any], results: list[str]) -> dict[str, float]:
    text = results[0].lower()
    return {"contains": float(any(answer and answer.lower() in text for answer in answers(record)))}
