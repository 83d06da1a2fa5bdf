"""Values as a page shows them."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import quote

from markupsafe import Markup

from reknit.common.figures import counted, level
from reknit.common.figures import dollars as unsigned_dollars
from reknit.common.time import format_duration, rfc3339
from reknit.store.incidents import AppliedCure, CureSpec

NOTHING: Final = "\N{EN DASH}"
_FORMS: Final = {"clock": "%H:%M:%S UTC", "moment": "%d %b, %H:%M:%S UTC"}


def when(time: float, form: str = "moment") -> Markup:
    """In UTC, which the page's script turns into the reader's own time."""
    text = datetime.fromtimestamp(time, UTC).strftime(_FORMS[form])
    return Markup('<time datetime="{}" data-form="{}">{}</time>').format(rfc3339(time), form, text)


def lasting(seconds: float) -> str:
    return format_duration(max(0.0, seconds))


def elapsed(seconds: float) -> str:
    if seconds >= 120:
        return format_duration(seconds)
    if seconds >= 1:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"


def dollars(usd: float | None) -> str:
    """Money that a cure saved may be negative."""
    return "-" * (usd is not None and usd < 0) + unsigned_dollars(usd and abs(usd))


def percent(share: float | None) -> str:
    """Rounding never turns some into none, or most into all."""
    if share is None:
        return NOTHING
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def words(name: str) -> str:
    """tool_errors as "Tool errors"."""
    return sentence(name.replace("_", " "))


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def shown(value: object, indent: int | None = None) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def visible(text: str) -> str:
    """A person who approves a call must see all of it, so no character may hide or reorder others."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def spelt(cure: CureSpec | AppliedCure) -> str:
    return cure.description


def segment(text: str) -> str:
    return quote(text, safe="", errors="replace")


def by_id(records: Iterable[Any]) -> dict[str, Any]:
    return {record.id: record for record in records}


_FIGURES: Final = (when, lasting, elapsed, dollars, percent, number, counted)
_TEXTS: Final = (words, sentence, shown, visible, level, spelt, segment, by_id)
FILTERS: Final[dict[str, Callable[..., Any]]] = {one.__name__: one for one in (*_FIGURES, *_TEXTS)}
