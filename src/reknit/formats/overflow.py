"""The words in which providers refuse a prompt for its length. Servers relay one another's, in any format."""

import re
from typing import Final

_WORDS: Final = re.compile(
    r"context[ _](length|window|size|limit)|prompt is too long|input is too long|request[ _]too[ _]large"
    r"|reduce the length|too many (input )?tokens|maximum prompt length|input token count",
    re.IGNORECASE,
)
_SUM: Final = re.compile(r"([1-9]\d*) \+ (\d+) > (\d+)")  # the prompt, the answer's cap and the limit
_SIZE: Final = re.compile(r"(?<![\w.-])\d[\d,]+\d(?![\w-])")
_MARGIN: Final = 0.8
_BLIND_SHARE: Final = 0.5


def is_overflow(status: int | None, message: str) -> bool:
    """Whether an error says that the prompt was too long. One inside a successful response has no status."""
    return status in (None, 400, 413, 422) and _WORDS.search(message) is not None


def share_that_fits(message: str) -> float:
    """How much of a refused prompt to keep. Providers name the limit and the size, in either order."""
    if parts := _SUM.search(message):
        prompt, cap, limit = map(int, parts.groups())
        return _MARGIN * (limit - cap) / prompt if limit > cap else 1.0
    sizes = [int(number.replace(",", "")) for number in _SIZE.findall(message)[:2]]
    if len(sizes) < 2 or not min(sizes):
        return _BLIND_SHARE
    return _MARGIN * min(sizes) / max(sizes)
