"""Finding runs, with a bound on how many one request looks through."""

from typing import Final

from sqlalchemy import ColumnElement, Connection, func, or_, select

from reknit.evidence.attributes import label
from reknit.evidence.embedded.rows import read_totals
from reknit.evidence.search import ID_PATTERN, RunPage, RunQuery, folded
from reknit.protocol.records import RunSummary
from reknit.store.tables.telemetry import runs

REACH: Final = 20_000  # runs that one request looks through


def search_store(connection: Connection, wanted: RunQuery) -> RunPage:
    """Search the stored runs: by index for an id or a session, and otherwise among the latest `REACH`."""
    column = runs.c
    text = label(wanted.text)
    among: list[ColumnElement[bool]] = [column.started_at.is_not(None)]
    if wanted.before is not None:
        among.append(column.started_at < wanted.before)
    if wanted.service:
        among.append(column.service == label(wanted.service))
    chosen = [column.status == wanted.status] if wanted.status else []

    def newest(*more: ColumnElement[bool], limit: int | None = wanted.limit + 1) -> list[tuple[float, RunSummary]]:
        """Each run, after the time that it is listed at."""
        query = select(column.started_at, column.record).where(*among, *chosen, *more)
        rows = connection.execute(query.order_by(column.started_at.desc()).limit(limit))
        return [(at, read_totals(record).summary()) for at, record in rows]

    # An id or a whole session has an index, and so is found however old it is.
    last_id = text.lower().ljust(32, "f") if ID_PATTERN.fullmatch(text) else text.lower()
    whole = or_(*(key.between(text.lower(), last_id) for key in (column.id, column.trace_id)), column.session == text)
    edge = None
    if text and connection.scalar(select(column.id).where(whole).limit(1)):
        chosen.append(column.id.in_(select(column.id).where(whole)))
    elif text or wanted.status:
        reach = select(column.started_at).where(*among).order_by(column.started_at.desc()).offset(REACH).limit(1)
        if (edge := connection.scalar(reach)) is not None:
            chosen.append(column.started_at >= edge)
        if text:
            chosen.append(column.id.in_(_matching(connection, [*among, *chosen], text, wanted.limit + 1)))
    found = newest()
    listed = [run for _, run in found]
    if len(found) <= wanted.limit:
        return RunPage(runs=listed, before=edge, searched_to=edge)
    last = found[wanted.limit - 1][0]
    if found[-1][0] < last:
        return RunPage(runs=listed[:-1], before=last)
    # Runs that began at the same instant stay on one page, or the next would skip some.
    tied = newest(column.started_at == last, limit=REACH)
    return RunPage(runs=[*(run for at, run in found if at > last), *(run for _, run in tied)], before=last)


def _matching(connection: Connection, among: list[ColumnElement[bool]], text: str, count: int) -> list[str]:
    """The ids of the newest `count` runs that hold the text, with any that began at the same instant as the last.

    Not in SQL, where SQLite knows the case of ASCII letters alone, and PostgreSQL only what its locale does.
    """
    column = runs.c
    wanted = folded(text)
    words = column.name + "\n" + column.service + "\n" + func.coalesce(column.session, "")
    query = select(column.id, column.started_at, words).where(*among).order_by(column.started_at.desc())
    found: list[str] = []
    last = None
    with connection.execute(query.execution_options(yield_per=2000)) as rows:
        for run_id, started_at, held in rows:
            if len(found) >= count and (started_at != last or len(found) >= REACH):
                break
            if wanted in folded(held):
                found.append(run_id)
                last = started_at
    return found
