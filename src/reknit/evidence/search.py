"""A search for runs and its result, and the search of a source that has no index of its own."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from reknit.common.time import Time
from reknit.protocol.records import RunSummary

ID_PATTERN: Final = re.compile(r"[0-9a-fA-F]{8,32}")  # lists show the first eight


@dataclass(frozen=True, slots=True, kw_only=True)
class RunQuery:
    """What a search for runs asks for."""

    text: str = ""  # part of a name, service or session, whatever the case; or an id, or its start
    service: str | None = None
    status: str | None = None
    before: float | None = None
    limit: int


@dataclass(frozen=True, slots=True, kw_only=True)
class RunPage:
    """One page of a search's results."""

    runs: list[RunSummary]  # the newest first
    before: float | None = None  # pass this to go on; null at the end
    searched_to: Time | None = None  # set when older runs were not looked at


def folded(text: str) -> str:
    """Text as a search compares it: without case in any alphabet, and however its accents were typed."""
    if text.isascii():
        return text.lower()
    # Turkish pairs its dotted and dotless letters otherwise than other languages do, so all four match each other.
    return unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i").replace("\u0131", "i")


def search_among(latest: Sequence[RunSummary], wanted: RunQuery, *, complete: bool) -> RunPage:
    """Search a list of the latest runs. `complete` says that the source has no older ones."""
    text = folded(wanted.text)
    latest = [run for run in latest if wanted.before is None or run.started_at < wanted.before]
    # More runs may have begun at the instant of the oldest, so those are left for the next page.
    starts = sorted({run.started_at for run in latest})
    edge = None if complete or not starts else starts[:2][-1]
    found = [
        run
        for run in latest
        if wanted.status in (None, run.status)
        and (edge is None or run.started_at >= edge)
        and (
            (bool(ID_PATTERN.fullmatch(text)) and (run.id.startswith(text) or run.trace_id.startswith(text)))
            or any(text in folded(field) for field in (run.name, run.service, run.session or ""))
        )
    ]
    if len(found) <= wanted.limit:
        return RunPage(runs=found, before=edge, searched_to=edge)
    last = found[wanted.limit - 1].started_at
    return RunPage(runs=[run for run in found if run.started_at >= last], before=last)
