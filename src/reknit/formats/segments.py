"""Measure a long conversation in segments that are remembered, since each call repeats all but the end of the last."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Final, TypeVar

import msgspec

if TYPE_CHECKING:
    from reknit.formats.base import WireFormat

T = TypeVar("T")

_LENGTHS: Final = (64, 16, 4)  # in messages, or a few more; a segment is as long as what is left allows
_SHORTEST: Final = 8  # messages in a conversation that is worth dividing
_BULKY: Final = 750  # tokens in its first and last; long texts and pictures are quicker to count than to recognise
_MOST_SEGMENTS: Final = 20_000

_encode = msgspec.json.Encoder().encode
_measured: dict[tuple[object, int], Any] = {}  # by the measure, and a hash of the segment


def measure(format: "WireFormat", messages: list[Any], of: Callable[[list[Any]], T]) -> list[T]:
    """What `of` gives for each segment of the messages, in order. Pass the same `of` each time."""
    if len(messages) < _SHORTEST or format.tokens_in([messages[0], messages[-1]]) > _BULKY:
        return [of(messages)]
    *earlier, latest = _segments(format, messages)
    return [*(_remembered(segment, of) for segment in earlier), of(latest)]


def _segments(format: "WireFormat", messages: list[Any]) -> Iterator[list[Any]]:
    """No segment parts a tool's call from its result."""
    start = 0
    for length in _LENGTHS:
        end = start + length
        while end < len(messages):
            if _may_part(format, messages[end - 1], messages[end]):
                yield messages[start:end]
                start = end
                end += length
            else:
                end += 1
    yield messages[start:]


def _may_part(format: "WireFormat", before: Any, after: Any) -> bool:
    if type(before) is not dict or type(after) is not dict:
        return False
    return format.speaker(before) != "assistant" and format.speaker(after) != "result"


def _remembered(segment: list[Any], of: Callable[[list[Any]], T]) -> T:
    try:
        key = (of, hash(_encode(segment)))
    except (TypeError, ValueError, RecursionError):  # it is not plain JSON
        return of(segment)
    try:
        found: T = _measured[key]
    except KeyError:
        if len(_measured) >= _MOST_SEGMENTS:
            _measured.clear()
        found = _measured[key] = of(segment)
    return found
