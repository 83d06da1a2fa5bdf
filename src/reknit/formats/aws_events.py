"""Split the bytes of an `application/vnd.amazon.eventstream` into its messages."""

import struct
from functools import lru_cache
from typing import Final, NamedTuple

_PRELUDE: Final = struct.Struct(">II4x")  # the lengths of the message and of its headers, and a checksum
_CHECKSUM_BYTES: Final = 4
_LONGEST_MESSAGE: Final = 25 << 20  # the encoding's own limit, rounded up
_FIXED_SIZES: Final = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}  # of a header's value, by its type


class AwsEvent(NamedTuple):
    """One message of a stream."""

    kind: str  # such as `contentBlockDelta`, or `throttlingException`
    is_error: bool
    payload: bytes


class AwsEventStream:
    """Follows one stream, however its bytes are split. Checksums are left to the client, which reads the same bytes."""

    _lost = False  # where the next message starts

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> list[AwsEvent]:
        """The messages that this chunk completes. Raises ValueError, once, if the bytes are not in this encoding."""
        if self._lost:
            return []
        unread = self._unread
        unread += chunk
        events = []
        while len(unread) >= _PRELUDE.size:
            length, headers_length = _PRELUDE.unpack_from(unread)
            payload_start = _PRELUDE.size + headers_length
            if not payload_start + _CHECKSUM_BYTES <= length <= _LONGEST_MESSAGE:
                self._lost = True
                raise ValueError("the response is no AWS event stream")
            if len(unread) < length:
                break
            kind, is_error = _read_headers(bytes(unread[_PRELUDE.size : payload_start]))
            events.append(AwsEvent(kind, is_error, bytes(unread[payload_start : length - _CHECKSUM_BYTES])))
            del unread[:length]
        return events


def message_end(content: bytearray) -> int | None:
    """Where the first message ends; None if it has not all come. Bytes in another encoding end where they do."""
    if len(content) < _PRELUDE.size:
        return None
    length: int = _PRELUDE.unpack_from(content)[0]
    if not _PRELUDE.size < length <= _LONGEST_MESSAGE:
        return len(content)
    return length if length <= len(content) else None


@lru_cache(maxsize=64)
def _read_headers(block: bytes) -> tuple[str, bool]:
    headers = {}
    at = 0
    while at < len(block):
        type_at = at + 1 + block[at]
        name = block[at + 1 : type_at]
        start = type_at + 1
        size = _FIXED_SIZES.get(block[type_at])
        if size is None:
            size = int.from_bytes(block[start : start + 2])
            start += 2
        at = start + size
        headers[name] = block[start:at]
    kind = headers.get(b":event-type") or headers.get(b":exception-type") or headers.get(b":error-code", b"")
    return kind.decode(errors="replace"), headers.get(b":message-type", b"event") != b"event"
