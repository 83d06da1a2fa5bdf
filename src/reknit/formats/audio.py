"""How long a recording in a request is, which is what providers bill it by."""

import base64
from math import ceil
from typing import Any, Final

_LOW_RATE: Final = 4000  # bytes a second, or 32 kbit/s: little compressed speech has fewer
_WAV_START: Final = "UklGR"  # "RIFF", in base64
_WAV_HEADER: Final = 44  # characters, which hold the bytes a second
_WAV_RATE: Final = slice(28, 32)


def seconds_of(data: Any) -> int:
    """The length of a recording in base64, rounded up; 0 if there is none. A compressed one is overestimated."""
    if not isinstance(data, str):
        return 0
    return ceil(len(data) * 3 / 4 / (_wav_rate(data) or _LOW_RATE))


def _wav_rate(data: str) -> int | None:
    if not data.startswith(_WAV_START):
        return None
    try:
        header = base64.urlsafe_b64decode(data[:_WAV_HEADER])
    except ValueError:
        return None
    return int.from_bytes(header[_WAV_RATE], "little") if header[12:16] == b"fmt " else None
