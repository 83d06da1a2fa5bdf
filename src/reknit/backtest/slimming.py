"""Records without their content, as the bytes in which a recording keeps them."""

import re
from collections.abc import Collection
from typing import Any, Final

import msgspec

from reknit.backtest.loops import FINGERPRINT, fingerprint
from reknit.protocol import names
from reknit.protocol.records import Log, Span

_LONGEST: Final = 256  # characters; more than any name, or any value by which runs are contrasted
_PART_OF_A_LIST: Final = re.compile(r"\.\d+(\.|$)")  # as in llm.input_messages.3.message.role
_MOST_KEYS: Final = 10_000
_PLAIN: Final = (bool, int, float)

_encode: Final = msgspec.msgpack.Encoder().encode
unpack_span: Final = msgspec.msgpack.Decoder(Span).decode
unpack_log: Final = msgspec.msgpack.Decoder(Log).decode


class _IsListed(dict[str, bool]):
    """Whether a key is that of a list's item. Every attribute is asked, so the answers are kept."""

    def __missing__(self, key: str) -> bool:
        if len(self) >= _MOST_KEYS:
            self.clear()
        is_listed = _PART_OF_A_LIST.search(key) is not None
        self[key] = is_listed
        return is_listed


class Slimmer:
    """Drops prompts, answers and results from spans, but for the keys that a configuration's measures read."""

    def __init__(self, measured: Collection[str]) -> None:
        self._measured = frozenset(measured)
        self._is_listed = _IsListed()

    def pack(self, span: Span) -> bytes:
        """A translated span's bytes. Of a tool call's content, what the loop rule compares is kept as hashes."""
        measured = self._measured
        is_listed = self._is_listed
        attributes = {
            key: value
            for key, value in span.attributes.items()
            if key in measured
            or (
                (len(value) <= _LONGEST or key.startswith("reknit.") if type(value) is str else type(value) in _PLAIN)
                and not is_listed[key]
            )
        }
        attributes.pop(FINGERPRINT, None)  # a file has no say in it
        if attributes.get(names.KIND) == names.TOOL_CALL and names.RUN_ID not in attributes:
            attributes[FINGERPRINT] = fingerprint(span)
        # A dictionary is several times quicker to make than a span, and is written the same.
        return pack(
            {
                "service": span.service,
                "environment": span.environment,
                "version": span.version,
                "trace_id": span.trace_id,
                "span_id": span.span_id,
                "parent_id": span.parent_id,
                "name": span.name,
                "start": span.start,
                "duration": span.duration,
                "error": span.error,
                "message": span.message,
                "attributes": attributes,
                "received": span.start + span.duration,
            }
        )


def pack(record: Span | Log | dict[str, Any]) -> bytes:
    """A record's bytes."""
    try:
        return _encode(record)
    except (OverflowError, UnicodeEncodeError):
        return _encode(_storable(record))


def _storable(value: Any) -> Any:
    """A value without what JSON can hold and MessagePack cannot: half a surrogate pair, or an enormous integer."""
    match value:
        case str():
            return value.encode(errors="replace").decode()
        case int() if not -(2**63) <= value < 2**63:
            return None
        case dict():
            return {_storable(key): _storable(item) for key, item in value.items()}
        case list() | tuple():
            return [_storable(item) for item in value]
        case Log():
            return {name: _storable(getattr(value, name)) for name in Log.__slots__}
    return value
