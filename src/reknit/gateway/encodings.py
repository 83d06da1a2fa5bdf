"""Read a copy of a body that is compressed."""

import zlib
from typing import Final

from multidict import CIMultiDict

_READABLE: Final = ("gzip", "deflate")
_ANY_HEADER: Final = 32 + zlib.MAX_WBITS


def ask_for_readable(headers: CIMultiDict[str]) -> None:
    """Take out of `Accept-Encoding` whatever the gateway could not read."""
    accepted = headers.get("Accept-Encoding", "identity").split(",")
    readable = [one for one in accepted if one.partition(";")[0].strip().lower() in (*_READABLE, "identity")]
    if len(readable) < len(accepted):
        headers["Accept-Encoding"] = ",".join(readable).strip() or "identity"


def decompressor(encoding: str | None) -> "zlib._Decompress | None":
    """What undoes a `Content-Encoding`; None if there is none, or it is unknown."""
    return zlib.decompressobj(_ANY_HEADER) if encoding and encoding.strip().lower() in _READABLE else None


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
