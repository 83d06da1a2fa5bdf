"""The tokens that a model call used."""

from typing import Any, NamedTuple


class Usage(NamedTuple):
    """A call's tokens, counted the same way for every provider."""

    input: int  # cached ones included
    output: int  # reasoning ones included
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # the part of cache_write that is kept for an hour, at a higher price
    searches: int = 0
    estimated: bool = False


def count(value: Any) -> int | None:
    """One of a provider's counts. None if it is absent or absurd: a negative one would switch a budget off."""
    return int(value) if type(value) in (int, float) and 0 <= value < 1e12 else None
