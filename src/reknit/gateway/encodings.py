"""Read a copy of a body that is compressed."""

import zlib
from typing import Final

from multidict import CIMultiDict

_READABLE: Final = ("gzip", "deflate")
_ANY_HEADER: Final = 32 + zlib.MAX_WBITS
# Each member copies all that follows it, so these bound the work.
_MOST_MEMBERS: Final = 4096
_LONGEST_REST: Final = 2**18  # bytes


def ask_for_readable(headers: CIMultiDict[str]) -> None:
    """Take out of `Accept-Encoding` whatever the gateway could not read."""
    accepted = headers.get("Accept-Encoding", "identity").split(",")
    readable = [one for one in accepted if one.partition(";")[0].strip().lower() in (*_READABLE, "identity")]
    if len(readable) < len(accepted):
        headers["Accept-Encoding"] = ",".join(readable).strip() or "identity"


class Decompressor:
    """Undoes gzip or deflate. A gzip body may have several members, as when each event is compressed alone."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_ANY_HEADER)

    @property
    def eof(self) -> bool:
        """Whether what it was given is whole, and all of it has been decompressed."""
        return self._member.eof and not self._member.unused_data

    def decompress(self, content: bytes, most: int) -> bytes:
        """At most `most` of the bytes that the next content holds. Raises zlib.error."""
        parts = []
        for _ in range(_MOST_MEMBERS):
            if self._member.eof:
                self._member = zlib.decompressobj(_ANY_HEADER)
            parts.append(self._member.decompress(content, most))
            most -= len(parts[-1])
            content = self._member.unused_data
            if not (content and most):
                return b"".join(parts)
            if len(content) > _LONGEST_REST:
                break
        raise zlib.error("too many members")


def decompressor(encoding: str | None) -> Decompressor | None:
    """What undoes a `Content-Encoding`; None if there is none, or it is unknown."""
    return Decompressor() if encoding and encoding.strip().lower() in _READABLE else None


def decoded(content: bytes, encoding: str | None, most: int) -> bytes:
    """A whole body, decompressed. One that is broken, or would be over `most` bytes, stays as it is."""
    undo = decompressor(encoding)
    if undo is None:
        return content
    try:
        plain = undo.decompress(content, most)
    except zlib.error:
        return content
    return plain if undo.eof else content
