"""Saying where in a configuration a mistake is, and what was probably meant."""

from collections.abc import Iterable
from difflib import get_close_matches

Path = tuple[str | int, ...]


class Mistake(ValueError):
    """A validator's error about a key below the section that it validates."""

    def __init__(self, path: Path, message: str) -> None:
        super().__init__(message)
        self.path = path


def near_miss(word: object, choices: Iterable[str]) -> str | None:
    """The choice that a word was probably meant to be, if any is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    text = str(word).lower()
    found = get_close_matches(text, by_lower, n=1, cutoff=0.65) or [one for one in by_lower if text in one.split("_")]
    return by_lower[found[0]] if found else None


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of an error message: the near miss, or else every choice."""
    choices = list(choices)
    meant = near_miss(word, choices)
    return f"did you mean {meant!r}?" if meant else f"expected one of: {', '.join(choices)}"
