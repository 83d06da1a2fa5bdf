"""Measures over time, and their saved copies, by which an incident's charts outlive its telemetry."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import floor

import msgspec
from sqlalchemy import select

from reknit.common.time import Time
from reknit.evidence.protocol import Point
from reknit.store.bulk import insert_rows, merging
from reknit.store.database import Database
from reknit.store.tables.charts import charts


@dataclass(frozen=True, slots=True, kw_only=True)
class Series:
    """A measure over time, in equal steps."""

    start: Time
    end: Time
    step: float
    points: list[Point]


@dataclass(frozen=True, slots=True, kw_only=True)
class IncidentSeries(Series):
    """An incident's measure over time. `points` are of all traffic; for a silence, their events are runs."""

    noun: str  # what the bad events are
    lease: str | None
    treated: list[Point]
    holdout: list[Point]


def save(database: Database, incident_id: str, view: str, series: IncidentSeries, now: float) -> None:
    """Store one view of an incident's series, in place of any earlier copy."""
    points = {"points": series.points, "treated": series.treated, "holdout": series.holdout}
    row = (incident_id, series.lease or "", view, now, msgspec.json.encode(points).decode())
    with database.write() as connection:
        insert_rows(connection, charts, [row], merging(charts))


def saved_at(database: Database, incident_id: str) -> dict[tuple[str | None, str], float]:
    """When each of an incident's series was saved, by lease and view."""
    query = select(charts.c.lease, charts.c.view, charts.c.saved_at).where(charts.c.incident_id == incident_id)
    with database.read() as connection:
        return {(lease or None, view): at for lease, view, at in connection.execute(query)}


def completed(database: Database, incident_id: str, view: str, live: IncidentSeries) -> IncidentSeries:
    """The series, with saved points wherever the store no longer holds all of a step."""
    query = select(charts).where(charts.c.incident_id == incident_id).order_by(charts.c.saved_at.desc())
    with database.read() as connection:
        rows = connection.execute(query).all()
    own = next((row for row in rows if (row.lease, row.view) == (live.lease or "", view)), None)
    # A cure that began after the last save has no chart yet, but what came before it is in the others'.
    found = own or next((row for row in rows if row.view == "whole"), None)
    if found is None:
        return live
    saved = msgspec.json.decode(found.record, type=dict[str, list[Point]])
    return replace(
        live,
        points=_fuller(live, live.points, saved["points"]),
        treated=_fuller(live, live.treated, saved["treated"] if own else ()),
        holdout=_fuller(live, live.holdout, saved["holdout"] if own else ()),
    )


def _fuller(series: IncidentSeries, live: Sequence[Point], saved: Sequence[Point]) -> list[Point]:
    """An open incident's steps lengthen as it goes on, so saved points are added up again into today's."""
    steps: dict[int, Point] = {}
    for points in (saved, live):
        events = Counter[int]()
        bad = Counter[int]()
        for point in points:
            number = floor((point.time - series.start) / series.step + 0.001)  # times are saved to the microsecond
            if number >= 0 and point.time < series.end:
                events[number] += point.events
                bad[number] += point.bad
        for number, count in events.items():
            if number not in steps or count >= steps[number].events:
                steps[number] = Point(time=series.start + number * series.step, events=count, bad=bad[number])
    return [steps[number] for number in sorted(steps)]
