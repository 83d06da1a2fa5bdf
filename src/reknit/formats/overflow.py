"""The words in which providers refuse a prompt for its length. Servers relay one another's, in any format."""

import re
from typing import Final

from reknit.formats.faults import is_rate_limit

# The patterns are compiled at their first use, which most processes never come to.
_WORDS: Final = (
    r"(?i)context[ _](length|window|size|limit)|prompt is too long|input is too long|request[ _]too[ _]large"
    r"|reduce the length|too many (input )?tokens|maximum prompt length|input token count"
)
_SUM: Final = r"([1-9]\d*) \+ (\d+) > (\d+)"  # the prompt, the answer's cap and the limit
_SIZE: Final = r"(?<![\w.-])[1-9]\d{2,11}(?![\w-])"
_LIMIT: Final = r"maximum context length (?:is|of) (?:only )?(\d+)"
_CAP: Final = r"(\d+) (?:output tokens|(?:in|for) the (?:completion|output))|is too large: (\d+)"
_PROMPT: Final = r"(\d+) (?:input tokens|tokens from the input)"
_TOTAL: Final = r"(?:requested(?: about)?|total of(?: at least)?) (\d+) tokens"
_THOUSANDS: Final = r"(?<=\d),(?=\d{3})"
_MARGIN: Final = 0.8
_BLIND_SHARE: Final = 0.5


def is_overflow(status: int | None, message: str) -> bool:
    """Whether an error says that the prompt was too long. One inside a successful response has no status."""
    return status in (None, 400, 413, 422) and re.search(_WORDS, message) is not None and not is_rate_limit(message)


def share_that_fits(message: str, estimate: int = 0) -> float:
    """How much to keep of a refused prompt of about `estimate` tokens."""
    sizes = _room_and_prompt(re.sub(_THOUSANDS, "", message), estimate)
    if sizes is None:
        return _BLIND_SHARE
    room, prompt = sizes
    return _MARGIN * min(room / prompt, 1.0) if room > 0 else 1.0  # no trim makes room for such a cap


def _room_and_prompt(message: str, estimate: int) -> tuple[int, int] | None:
    """The tokens that the window has for a prompt beside the answer's cap, and those that the prompt took."""
    if parts := re.search(_SUM, message):
        prompt, cap, limit = map(int, parts.groups())
        return limit - cap, prompt
    cap = _number(_CAP, message)
    if limit := _number(_LIMIT, message):
        prompt = _number(_PROMPT, message) or _number(_TOTAL, message) - cap
        if cap and prompt <= 0:  # such as vLLM's, where it has counted only characters
            prompt = estimate
        if "at least" in message:  # it stopped counting at the limit
            prompt = max(prompt, estimate)
        if prompt > 0:
            return limit - cap, prompt
    sizes = [int(number) for number in re.findall(_SIZE, message)[:2]]  # the limit and the size, in either order
    if len(sizes) < 2 or max(sizes) < estimate / 4:  # or they count something else
        return None
    return min(sizes), max(sizes)


def _number(pattern: str, message: str) -> int:
    found = re.search(pattern, message)
    return int(found[found.lastindex or 0]) if found else 0
