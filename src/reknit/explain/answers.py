"""What the chat gives back, and the check of an answer against what the tools returned."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

from reknit.explain.toolbox import ids_in
from reknit.replies import Answer, ToolUse

_TIME: Final = re.compile(r"\d{4}-\d\d-\d\d|(?<![\d:])\d\d?:\d\d(?::\d\d)?")
_ID: Final = re.compile(r"\b(?=[0-9a-f]*[a-f])(?=[0-9a-f]*\d)[0-9a-f]{6,}\b|\b\d{8,}\b", re.IGNORECASE)
_FIGURE: Final = re.compile(r"(?<![\w.])\$?(\d{1,3}(?:,\d{3})+|\d+)(\.\d+)?(%| ?ms\b)?")
_LIST_NUMBER: Final = re.compile(r"(?m)^\s*\d+[.)]\s")


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatEvent:
    """One event of an answer as it is streamed.

    Text is a draft: a later tool or notice voids it, and the answer, which is always last, replaces it.
    """

    type: Literal["text", "tool", "notice", "answer"]
    text: str | None = None
    tool: ToolUse | None = None
    answer: Answer | None = None


def cited(text: str, sources: Iterable[str]) -> tuple[str, ...]:
    """The ids in a text that the sources hold, in full."""
    known = ids_in("\n".join(sources))
    return tuple(dict.fromkeys(whole for one in _ID.findall(text.lower()) for whole in known if whole.startswith(one)))


def unverified(text: str, sources: Iterable[str]) -> tuple[str, ...]:
    """The figures, times and ids in a text that no source holds.

    A figure may be rounded, and an id shortened. One that the model worked out itself is flagged too.
    """
    source = "\n".join(sources).lower()
    flagged = [one for pattern in (_ID, _TIME) for one in pattern.findall(text) if one.lower() not in source]
    known = [_value(found) for found in _FIGURE.finditer(_plain(source))]
    for found in _FIGURE.finditer(_LIST_NUMBER.sub(" ", _plain(text))):
        value, unit = _value(found)
        slack = 0.5 * 10 ** -len((found[2] or ".")[1:]) + 1e-12
        scales = {("", "ms"): 1e-3, ("ms", ""): 1e3, (unit, unit): 1.0}
        if not any((unit, its) in scales and abs(one * scales[unit, its] - value) <= slack for one, its in known):
            flagged.append(found[0])
    return tuple(dict.fromkeys(flagged))


def _plain(text: str) -> str:
    return re.sub(r"\d{4}-\d\d-\d\d[Tt ]?|(?<![\d:])\d\d?:\d\d(:\d\d)?", " ", _ID.sub(" ", text))


def _value(found: re.Match[str]) -> tuple[float, str]:
    return float(found[1].replace(",", "") + (found[2] or "")), (found[3] or "").strip()
