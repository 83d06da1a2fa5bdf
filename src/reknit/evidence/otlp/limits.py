"""Limits on what one OTLP request may hold.

Parsing makes an item of two bytes take a hundred or more, so a large body's items are counted first. The count follows
the encoding's structure, and so does not depend on how a length or a string is spelt.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, Final

from reknit.evidence.otlp.errors import TooLarge

MAX_RECORDS: Final = 20_000  # the Collector's batches hold 8,192 by default
MAX_EVENTS: Final = 100_000  # with links, over all of a request's spans
MAX_ITEMS: Final = 2_000_000  # an attribute is four
MAX_JSON_METRIC_ITEMS: Final = 400_000  # protobuf's own parser reads these, and is slow
MAX_ESCAPE_BYTES: Final = 8_000_000  # that text grows by when it is stored as JSON

_UNCOUNTED_BYTES: Final = 2**20  # a protobuf body up to this size is cheap to parse, whatever it holds
_CHUNK_BYTES: Final = 2**18
_FIXED_SIZES: Final = {1: 8, 5: 4}  # by wire type
_ESCAPED_IN_TWO: Final = b'"\\\b\f\n\r\t'  # bytes of JSON
_ESCAPED_IN_SIX: Final = bytes(range(32)).translate(None, _ESCAPED_IN_TWO)
_TEXT: Final = ()  # in place of a descriptor, for a field that is a string


def check_count(count: int, limit: int, what: str) -> None:
    """Raise `TooLarge` if the count is over its limit."""
    if count > limit:
        raise TooLarge(f"the request holds over {limit:,} {what}; send smaller batches")


def check_json(body: bytes, limit: int = MAX_ITEMS) -> None:
    """Raise `TooLarge` if a JSON body has too many objects, arrays and members."""
    if _punctuation(body) <= limit:
        return
    # Prompts are full of JSON of their own, so count again outside strings.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    count = 0
    in_string = 0
    for start in range(0, len(unescaped), _CHUNK_BYTES):
        parts = unescaped[start : start + _CHUNK_BYTES].split(b'"')
        count += _punctuation(b"".join(parts[in_string::2]))
        in_string = (in_string + len(parts) - 1) % 2
        _check_items(count, limit)


def check_protobuf(body: bytes, descriptor: Any) -> None:
    """Raise `TooLarge` if a message of this descriptor has too many fields, or text that grows too much as JSON."""
    if len(body) <= _UNCOUNTED_BYTES:
        return
    text = bytearray()
    for start, end in text_places(body, descriptor):
        text += body[start:end]
    growth = _how_many(_ESCAPED_IN_TWO, text) + 5 * _how_many(_ESCAPED_IN_SIX, text)
    check_count(growth, MAX_ESCAPE_BYTES, "bytes of escapes for the quotes and control characters in its text")


def text_places(body: bytes, descriptor: Any) -> Iterator[tuple[int, int]]:
    """Where each string of a message is. Raises `TooLarge` at too many fields. A broken one is left to the parser."""
    enclosing: list[tuple[int, Any]] = []
    nested = _nested_fields(descriptor)
    end = len(body)
    position = 0
    count = 0
    try:
        while position < len(body) and count <= MAX_ITEMS:
            if position >= end:
                end, nested = enclosing.pop()
                continue
            count += 1
            tag = body[position]
            position += 1
            if tag > 127:
                tag, position = _varint(body, position - 1)
            if tag & 5:  # a fixed size, or the mark of a group
                position += _FIXED_SIZES.get(tag & 7, 0)
                continue
            number = body[position]
            position += 1
            if number > 127:
                number, position = _varint(body, position - 1)
            if inner := nested.get(tag):
                enclosing.append((end, nested))
                end = position + number
                nested = _nested_fields(inner[0])
                count += inner[1]
            elif tag & 2:
                if inner is _TEXT:
                    yield position, position + number
                position += number
    except IndexError:
        return
    _check_items(count, MAX_ITEMS)


def _check_items(count: int, limit: int) -> None:
    check_count(count, limit, "fields, attributes and other items")


def _how_many(characters: bytes, text: bytearray) -> int:
    return len(text) - len(text.translate(None, characters))


def _punctuation(text: bytes) -> int:
    return text.count(b"{") + text.count(b"[") + text.count(b",")


@cache
def _nested_fields(descriptor: Any) -> dict[int, tuple[Any, ...]]:
    """By tag, each string, and each message: its descriptor, and how many more items its memory counts as."""
    found: dict[int, tuple[Any, ...]] = {}
    for field in descriptor.fields:
        tag = field.number << 3 | 2
        if field.message_type:
            found[tag] = (field.message_type, _extra_items(field.message_type))
        elif field.type == field.TYPE_STRING:
            found[tag] = _TEXT
    return found


def _extra_items(descriptor: Any) -> int:
    """An empty message has room for all its fields, except that those of a `oneof` share theirs."""
    return sum(field.containing_oneof is None for field in descriptor.fields) // 4


def _varint(body: bytes, position: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte = body[position]
        position += 1
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number, position
