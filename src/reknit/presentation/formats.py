"""Values as a page shows them."""

import json
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import quote

from markupsafe import Markup

from reknit.common import figures
from reknit.common.time import format_duration, rfc3339

NOTHING: Final = "\N{EN DASH}"
_FORMS: Final = {"clock": "%H:%M:%S UTC", "moment": "%d %b, %H:%M:%S UTC"}


def when(time: float, form: str = "moment") -> Markup:
    """A time element in UTC, which the page's script turns into the reader's own time."""
    text = datetime.fromtimestamp(time, UTC).strftime(_FORMS[form])
    return Markup('<time datetime="{}" data-form="{}">{}</time>').format(rfc3339(time), form, text)


def percent_or_dash(share: float | None) -> str:
    """A share, or a dash if it is unknown."""
    return NOTHING if share is None else figures.percent(share)


def number_or_dash(value: float | None) -> str:
    """A count, or a dash if it is unknown."""
    return NOTHING if value is None else figures.number(value)


def words(name: str) -> str:
    """A name as words: `tool_errors` as `Tool errors`."""
    return sentence(name.replace("_", " "))


def sentence(text: str) -> str:
    """Text with a capital first letter."""
    return text[:1].upper() + text[1:]


def shown(value: object, indent: int | None = None) -> str:
    """A value as text: a string as it is, and anything else as JSON."""
    if isinstance(value, float):
        return f"{value:.15g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def visible(text: str) -> str:
    """Text with its invisible characters escaped, since a person who approves a call must see all of it."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def segment(text: str) -> str:
    """Text as one segment of a path."""
    return quote(text, safe="", errors="replace")


def by_id(records: Iterable[Any]) -> dict[str, Any]:
    """Records by their ids."""
    return {record.id: record for record in records}


FILTERS: Final[dict[str, Callable[..., Any]]] = {
    "when": when,
    "duration": format_duration,
    "elapsed": figures.elapsed,
    "dollars": figures.dollars,
    "spent": figures.spent,
    "percent": percent_or_dash,
    "number": number_or_dash,
    "counted": figures.counted,
    "level": figures.level,
    "words": words,
    "sentence": sentence,
    "shown": shown,
    "visible": visible,
    "segment": segment,
    "by_id": by_id,
}
