"""Refuses a misspelt name. It needs no torch, so the command can check names as it starts."""

from collections.abc import Collection
from difflib import get_close_matches

HUB_PREFIX = "hub:"
MOST_LISTED = 40


def unknown_name(what: str, name: str, choices: Collection[str]) -> ValueError:
    """An error that suggests the nearest choice, also for a dotted key under the wrong table."""
    typed = str(name).lower()
    nearest = [choice for choice in choices if choice.split(".")[-1] == typed.split(".")[-1]]
    nearest = nearest or get_close_matches(typed, choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = f" Choose from: {', '.join(choices)}." if 0 < len(choices) <= MOST_LISTED else ""
    return ValueError(f"Unknown {what} {name!r}.{hint}{listed}")


def check_choice(what: str, name: str, choices: Collection[str]) -> None:
    if name not in choices:
        raise unknown_name(what, name, choices)
