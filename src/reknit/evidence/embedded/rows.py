"""Records as the JSON in the store's rows."""

from typing import Final

import msgspec

from reknit.evidence.totals import RunTotals
from reknit.protocol.records import Log, Span

_ENCODER: Final = msgspec.json.Encoder()
_SPAN: Final = msgspec.json.Decoder(Span)
read_log: Final = msgspec.json.Decoder(Log).decode
read_totals: Final = msgspec.json.Decoder(RunTotals).decode


def encode(record: RunTotals) -> str:
    """A run's totals as the JSON of their row."""
    return _ENCODER.encode(record).decode()


def encode_to_bytes(record: Span | Log) -> bytes:
    """A record as the JSON of its row, in UTF-8. In a `str`, one emoji makes every character take four bytes."""
    return _ENCODER.encode(record)


def read_span(record: str, received: float | None = None) -> Span:
    """The span in a row, with the time at which it was received."""
    return with_arrival(_SPAN.decode(record), received)


def with_arrival(span: Span, received: float | None) -> Span:
    """The span, with its time of arrival set in place.

    For a span just decoded: nobody holds it yet, and a copy would cost more than the decoding.
    """
    object.__setattr__(span, "received", received)
    return span
