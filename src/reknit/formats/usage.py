"""The tokens that a model call used."""

from typing import Any, Literal, NamedTuple

CacheLife = Literal["minutes", "hour"]


class Usage(NamedTuple):
    """A call's tokens, counted the same way for every provider."""

    input: int  # cached ones included
    output: int  # reasoning ones included
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # the part of cache_write that is kept for an hour, at a higher price
    searches: int = 0
    estimated: bool = False
    tier: str | None = None  # the class of service that the provider says it billed, such as "priority"
    parts: tuple["UsagePart", ...] = ()  # where the counts above add up several requests that the provider made
    input_audio: int = 0  # the part of the input that is audio, and was not read from the cache
    output_audio: int = 0
    output_image: int = 0
    file_searches: int = 0


class UsagePart(NamedTuple):
    """One of the requests that a provider made for a call, such as a compaction before the answer."""

    model: str | None  # None for the one that answered
    usage: Usage


def total_of(parts: list[UsagePart]) -> Usage:
    """The usage of a call with these parts, the first of which is its answer."""
    answer = parts[0].usage
    return answer._replace(
        input=sum(part.usage.input for part in parts),
        output=sum(part.usage.output for part in parts),
        cache_read=sum(part.usage.cache_read for part in parts),
        cache_write=sum(part.usage.cache_write for part in parts),
        cache_write_1h=sum(part.usage.cache_write_1h for part in parts),
        parts=tuple(parts),
    )


def count(value: Any) -> int | None:
    """One of a provider's counts. None if it is absent or absurd: a negative one would switch a budget off."""
    return int(value) if type(value) in (int, float) and 0 <= value < 1e12 else None
