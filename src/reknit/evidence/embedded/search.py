"""Finding runs, with a bound on how many one request looks through."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from sqlalchemy import ColumnElement, Connection, or_, select

from reknit.common.time import Time
from reknit.evidence.attributes import label
from reknit.evidence.embedded.rows import read_tally
from reknit.protocol.records import RunSummary
from reknit.store.tables.telemetry import runs

REACH: Final = 20_000  # runs that one request looks through
_ID: Final = re.compile(r"[0-9a-fA-F]{8,32}")  # lists show the first eight


@dataclass(frozen=True, slots=True, kw_only=True)
class Wanted:
    text: str = ""  # part of a name, service or session, whatever the case; or an id, or its start
    service: str | None = None
    status: str | None = None
    before: float | None = None
    limit: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Found:
    runs: list[RunSummary]  # the newest first
    before: float | None = None  # pass this to go on; null at the end
    searched_to: Time | None = None  # set when older runs were not looked at


def search_store(connection: Connection, wanted: Wanted) -> Found:
    column = runs.c
    text = label(wanted.text)
    among: list[ColumnElement[bool]] = [column.started_at.is_not(None)]
    if wanted.before is not None:
        among.append(column.started_at < wanted.before)
    if wanted.service:
        among.append(column.service == label(wanted.service))
    chosen = [column.status == wanted.status] if wanted.status else []

    def newest(*more: ColumnElement[bool], limit: int | None = wanted.limit + 1) -> list[RunSummary]:
        query = select(column.record).where(*among, *chosen, *more).order_by(column.started_at.desc())
        return [read_tally(record).summary() for record in connection.scalars(query.limit(limit))]

    # An id or a whole session has an index, and so is found however old it is.
    last_id = text.lower().ljust(32, "f") if _ID.fullmatch(text) else text.lower()
    whole = or_(*(key.between(text.lower(), last_id) for key in (column.id, column.trace_id)), column.session == text)
    edge = None
    if text and connection.scalar(select(column.id).where(whole).limit(1)):
        chosen.append(column.id.in_(select(column.id).where(whole)))
    elif text or wanted.status:
        reach = select(column.started_at).where(*among).order_by(column.started_at.desc()).offset(REACH).limit(1)
        if (edge := connection.scalar(reach)) is not None:
            chosen.append(column.started_at >= edge)
        if text:
            fields = (column.name, column.service, column.session)
            chosen.append(or_(*(field.icontains(text, autoescape=True) for field in fields)))
    found = newest()
    if len(found) <= wanted.limit:
        return Found(runs=found, before=edge, searched_to=edge)
    last = found[wanted.limit - 1].started_at
    if found[-1].started_at < last:
        return Found(runs=found[:-1], before=last)
    # Runs that began at the same instant stay on one page, or the next would skip some.
    tied = newest(column.started_at == last, limit=REACH)
    return Found(runs=[*(run for run in found if run.started_at > last), *tied], before=last)


def search_among(latest: Sequence[RunSummary], wanted: Wanted, *, complete: bool) -> Found:
    """For a source that can only list its latest runs."""
    text = wanted.text.lower()
    found = [
        run
        for run in latest
        if wanted.status in (None, run.status)
        and (wanted.before is None or run.started_at < wanted.before)
        and (
            (bool(_ID.fullmatch(text)) and (run.id.startswith(text) or run.trace_id.startswith(text)))
            or any(text in field.lower() for field in (run.name, run.service, run.session or ""))
        )
    ]
    if len(found) <= wanted.limit:
        return Found(runs=found, searched_to=None if complete else latest[-1].started_at)
    last = found[wanted.limit - 1].started_at
    return Found(runs=[run for run in found if run.started_at >= last], before=last)
