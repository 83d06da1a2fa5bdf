"""What incidents need of the telemetry: the runs that they cite, their charts, and the traffic of a trial."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, get_args

import msgspec
from fastapi import HTTPException
from sqlalchemy import select

from reknit.server import saved_series
from reknit.server.api import series
from reknit.server.services import Services
from reknit.store.incidents import Incident
from reknit.store.tables.state import incidents
from reknit.supervisor.detection.look_back import LOOK_BACK
from reknit.supervisor.incidents.lifecycle import TRIALS
from reknit.supervisor.trials.counts import Counts

RECENT: Final = 300.0  # seconds of telemetry that stay, however full the store
_LATE: Final = 120.0  # a span may arrive this long after the time that a chart gives it
_ID: Final = re.compile(r"\b(?:[0-9a-f]{16}){1,2}\b")


class RetentionHolds:
    """The telemetry that retention must keep, or save a chart of first."""

    def __init__(self, services: Services) -> None:
        self.cited: set[str] = set()  # ids of runs and traces
        self._services = services
        self._closed: set[str] = set()  # these no longer change, so each is read once
        self._charts_from: dict[str, float] = {}  # of the incidents whose charts are not saved for good

    def review(self, now: float) -> None:
        """Note what each incident cites, and which of its charts are still to be saved."""
        with self._services.database.read() as connection:
            unread = set(connection.scalars(select(incidents.c.id))) - self._closed
        for incident in filter(None, map(self._services.state_store.incident, unread)):
            self._note(incident, now)

    def needed_from(self, now: float) -> float:
        """After a restart or a takeover, a trial reads again what it had not finished counting."""
        state_store = self._services.state_store
        leases = {treatment.id for incident in state_store.open_incidents() for treatment in incident.in_force}
        trials = [counts for lease, counts in state_store.recall(TRIALS, Counts).items() if lease in leases]
        return min([now - RECENT, *((counts.resume_from or now) - LOOK_BACK for counts in trials)])

    def preserve(self, horizon: float, now: float) -> None:
        """Save what incidents need, before what arrived up to `horizon` is deleted."""
        for incident in self._services.state_store.open_incidents():
            self._note(incident, now)
        for incident_id in [one for one, start in self._charts_from.items() if start - _LATE < horizon]:
            found = self._services.state_store.incident(incident_id)
            if found and self._save_charts(found, horizon, now):
                del self._charts_from[incident_id]

    def _note(self, incident: Incident, now: float) -> None:
        # Stages name runs too: those of earlier alarms, and those that the investigator rests its account on.
        self.cited.update(incident.run_ids, *(stage.evidence.get("run_ids", ()) for stage in incident.stages))
        self.cited.update(_ID.findall(msgspec.json.encode(incident.stages).decode()))
        own = self._services.embedded.own_spans(incident.trace_id)
        self.cited.update(link.trace_id for span in own for link in span.links)
        self._charts_from[incident.id] = min(start for *_, start, _ in _charts(incident, now))
        if incident.state == "closed":
            self._closed.add(incident.id)

    def _save_charts(self, incident: Incident, horizon: float, now: float) -> bool:
        """True once none of them can change again."""
        database = self._services.database
        final = incident.state == "closed"
        saved = saved_series.saved_at(database, incident.id)
        for lease, view, start, end in _charts(incident, now):
            at = saved.get((lease, view))
            if at is not None and at >= end + _LATE:
                continue
            # Again, before the step that was then under way loses anything. A step is under a 30th of its chart.
            if at is None or (horizon > at - _LATE - (end - start) / 30 and now > at + RECENT - _LATE):
                at = now
                with suppress(HTTPException):  # its mode is no longer configured, so it has no chart
                    drawn = series.get_series(self._services, incident.id, lease, view)
                    saved_series.save(database, incident.id, view, drawn, now)
            final = final and at >= end + _LATE
        return final


def _charts(incident: Incident, now: float) -> Iterator[tuple[str | None, series.View, float, float]]:
    """Each that the incident's page offers: its lease, view, start and end."""
    for treatment in incident.treatments or (None,):
        for view in get_args(series.View):
            start, end = series.window(incident, treatment, view, now)
            yield treatment.id if treatment else None, view, start, end
