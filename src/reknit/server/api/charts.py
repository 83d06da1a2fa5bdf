"""An incident's charts outlive the telemetry that they were drawn from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import floor
from typing import TYPE_CHECKING

import msgspec
from sqlalchemy import select

from reknit.evidence.protocol import Point
from reknit.store.database import Database, insert_rows, merging
from reknit.store.tables.charts import charts

if TYPE_CHECKING:
    from reknit.server.api.series import IncidentSeries


def save(database: Database, incident_id: str, view: str, series: "IncidentSeries", now: float) -> None:
    points = {"points": series.points, "treated": series.treated, "holdout": series.holdout}
    row = (incident_id, series.lease or "", view, now, msgspec.json.encode(points).decode())
    with database.write() as connection:
        insert_rows(connection, charts, [row], merging(charts))


def saved_at(database: Database, incident_id: str) -> dict[tuple[str | None, str], float]:
    """By lease and view."""
    query = select(charts.c.lease, charts.c.view, charts.c.saved_at).where(charts.c.incident_id == incident_id)
    with database.read() as connection:
        return {(lease or None, view): at for lease, view, at in connection.execute(query)}


def completed(database: Database, incident_id: str, view: str, live: "IncidentSeries") -> "IncidentSeries":
    """The series, with saved points wherever the store no longer holds all of a step."""
    query = select(charts).where(charts.c.incident_id == incident_id).order_by(charts.c.saved_at.desc())
    with database.read() as connection:
        rows = connection.execute(query).all()
    own = next((row for row in rows if (row.lease, row.view) == (live.lease or "", view)), None)
    # A cure that began after the last save has no chart yet, but what came before it is in the others'.
    if (found := own or next((row for row in rows if row.view == "whole"), None)) is None:
        return live
    saved = msgspec.json.decode(found.record, type=dict[str, list[Point]])
    return replace(
        live,
        points=_fuller(live, live.points, saved["points"]),
        treated=_fuller(live, live.treated, saved["treated"] if own else ()),
        holdout=_fuller(live, live.holdout, saved["holdout"] if own else ()),
    )


def _fuller(series: "IncidentSeries", live: Sequence[Point], saved: Sequence[Point]) -> list[Point]:
    """An open incident's steps lengthen as it goes on, so saved points are added up again into today's."""
    steps: dict[int, tuple[int, int]] = {}
    for points in (saved, live):
        events = Counter[int]()
        bad = Counter[int]()
        for point in points:
            number = floor((point.time - series.start) / series.step + 0.001)  # times are saved to the microsecond
            if number >= 0 and point.time < series.end:
                events[number] += point.events
                bad[number] += point.bad
        steps |= {
            number: (count, bad[number]) for number, count in events.items() if count >= steps.get(number, (0,))[0]
        }
    return [Point(time=series.start + n * series.step, events=steps[n][0], bad=steps[n][1]) for n in sorted(steps)]
