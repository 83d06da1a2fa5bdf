"""Drives the supervisor's own loop over a recording, on the recording's clock."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil, inf
from typing import Final

from reknit.backtest.recording import Progress, Recording
from reknit.backtest.report import Backtest, WouldBeCure, WouldBeIncident, WouldBePage
from reknit.backtest.untried_cures import UntriedCures
from reknit.common.figures import counted
from reknit.common.time import format_duration
from reknit.config.model import Config
from reknit.evidence.protocol import Batch
from reknit.evidence.samples import Stream
from reknit.measures.definitions import Measure
from reknit.measures.modes import is_absence
from reknit.protocol.records import Log, Span
from reknit.store.database import Database
from reknit.store.incidents import Incident
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor.cluster.fleet import Fleet
from reknit.supervisor.cluster.lease_cache import LeaseSnapshot
from reknit.supervisor.inventory.unknown_names import unknown_names
from reknit.supervisor.loop import LeaderLoop

_STEP: Final = 1.0  # seconds of records that one turn takes, at the least
_TURNS: Final = 50_000  # that take records, counted once for each service; with more records, each takes several
_MOST_RECORDS: Final = 20_000  # of one turn
_IDLE_STEP: Final = 10.0  # seconds to the first turn without records; each later one waits as long again
_ATTENTIVE_STEP: Final = 30.0  # the longest between turns while an incident's timers run,
_ATTENTIVE_FOR: Final = 900.0  # which is for this long after the last record
_LAST_LOOK: Final = 61.0  # seconds within which the aggregator looks at a run that never ends
_PAGED: Final = "Paged: "


class _NoSource:
    """The loop's source and feed. The replay hands it each batch itself."""

    lag = 0.0

    def follow(self, since: float, measures: Sequence[Measure]) -> "_NoSource":
        return self

    def read(self) -> Batch:
        return Batch()

    def attend(self, streams: Collection[Stream]) -> None:
        """It takes no samples."""

    def close(self) -> None:
        """It holds nothing."""

    def record(self, spans: Sequence[Span]) -> None:
        """The supervisor's own spans go nowhere."""

    def trace_url(self, trace_id: str) -> None:
        """No page shows them."""


class _IncidentLog(StateStore):
    """An empty state store that keeps only each incident's latest record, so no message is ever sent."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self.latest: dict[str, Incident] = {}

    def commit(self, changes: StateChanges) -> None:
        self.latest.update(changes.incidents)


class Replay:
    """One pass of a configuration over a recording that has at least one record with a time."""

    def __init__(self, recording: Recording, config: Config, progress: Progress = lambda done, total: None) -> None:
        self._recording = recording
        self._config = config
        self._progress = progress
        self._cures: dict[str, list[WouldBeCure]] = {}
        records = recording.spans + recording.logs
        self._fewest = ceil(records * max(1, len(recording.runs_by_scope)) / _TURNS)  # records of a turn
        self._longest = _IDLE_STEP * self._fewest  # seconds that a turn waits for so many
        self._delay = 0.0  # the longest that any record has waited
        self._now = -inf

    def run(self) -> Backtest:
        """Replay it all, and say what the supervisor would have done."""
        batches = self._batches()
        first = next(batches)
        start = first[0]
        with closing(Database("sqlite://")) as database:
            log = _IncidentLog(database)
            untried = partial(UntriedCures, note=self._note_cure)
            loop = LeaderLoop(self._config, _NoSource(), log, Fleet(), LeaseSnapshot(), start, lifecycle=untried)
            self._now = start
            for earliest, latest, batch in chain([first], batches):
                self._pass_time(loop, earliest)
                self._turn(loop, batch, latest)
            end = self._now
            # Runs and alarms that wait for a moment more are settled. That nothing follows is no silence.
            for wait in (_IDLE_STEP, _LAST_LOOK):
                self._turn(loop, Batch(), end + wait, blind=True)
        return self._report(loop, list(log.latest.values()), start, end)

    def _batches(self) -> Iterator[tuple[float, float, Batch]]:
        """Each turn's records, with the times of the first and the last."""
        total = self._recording.spans + self._recording.logs
        done = 0
        records: list[Span | Log] = []
        earliest = latest = -inf
        for time, record in self._recording.timeline():
            is_full = len(records) >= self._fewest and time >= earliest + _STEP
            if is_full or time >= earliest + self._longest or len(records) >= _MOST_RECORDS:
                if records:
                    yield earliest, latest, _batch_of(records)
                    self._delay = max(self._delay, latest - earliest)
                    done += len(records)
                    self._progress(done, total)
                records = []
                earliest = time
            records.append(record)
            latest = time
        yield earliest, latest, _batch_of(records)

    def _pass_time(self, loop: LeaderLoop, until: float) -> None:
        """Take the turns of a pause in the telemetry. The last is at its very end, so that no silence is missed."""
        began = self._now
        while until - self._now > self._longest:
            idle = self._now - began
            step = max(self._longest, idle)
            if idle < _ATTENTIVE_FOR and any(monitor.open_incidents for monitor in loop.monitors.values()):
                step = max(self._longest, min(step, _ATTENTIVE_STEP))
            self._turn(loop, Batch(), min(self._now + step, until - _STEP))

    def _turn(self, loop: LeaderLoop, batch: Batch, now: float, *, blind: bool = False) -> None:
        self._now = now
        if fault := loop.turn(batch, None, now, blind=blind):
            raise fault
        loop.store()

    def _note_cure(self, incident_id: str, cure: WouldBeCure) -> None:
        """The policy is asked again at each alarm, so a choice that is not acted on is listed once."""
        earlier = self._cures.setdefault(incident_id, [])
        if cure.action == "applied" or not any((one.action, one.cure) == (cure.action, cure.cure) for one in earlier):
            earlier.append(cure)

    def _report(self, loop: LeaderLoop, incidents: list[Incident], start: float, end: float) -> Backtest:
        numbers = {incident.id: number for number, incident in enumerate(incidents, 1)}
        pages = [
            WouldBePage(incident=numbers[incident.id], at=incident.paged_at, text=_page_text(incident, numbers))
            for incident in incidents
            if incident.paged_at is not None
        ]
        cures = [replace(cure, incident=numbers[key]) for key, cures in self._cures.items() for cure in cures]
        return Backtest(
            start=start,
            end=end,
            spans=self._recording.spans,
            runs=self._recording.runs_by_scope.total(),
            services=sorted(map(str, self._recording.runs_by_scope)),
            incidents=[_would_be(incident, numbers) for incident in incidents],
            pages=sorted(pages, key=lambda page: page.at),
            cures=sorted(cures, key=lambda cure: cure.at),
            learning=list(loop.notes.learning),
            warnings=[*unknown_names(self._config, loop.inventories.by_scope.values()), *loop.notes.warnings],
            notes=list(self._notes(incidents, cures)),
        )

    def _notes(self, incidents: Sequence[Incident], cures: Sequence[WouldBeCure]) -> Iterator[str]:
        recording = self._recording
        if recording.untimed_runs:
            yield f"Left out {counted(recording.untimed_runs, 'run')} whose transcripts have no times."
        if recording.unreported_loops:
            yield (
                f"Counted {counted(recording.unreported_loops, 'run')} as looping, by the guard's rule. "
                "A running supervisor hears of loops only from a guard."
            )
        if any(cure.action == "applied" for cure in cures):
            yield "No cure was tried. One that failed would have been followed by the next, or by a page."
        if any(cure.action == "needs_guard" for cure in cures):
            yield "A cure that needs a guard can apply once the agent calls reknit.init(), or runs behind the gateway."
        if any(is_absence(incident.failure) for incident in incidents):
            yield "A recording cannot tell an idle service from a dead one. A guard can, and an idle one pages nobody."
        if self._delay > _IDLE_STEP:
            yield f"So much was replayed in longer steps, so a time may be up to {format_duration(self._delay)} late."


def _batch_of(records: Sequence[Span | Log]) -> Batch:
    spans = [record for record in records if isinstance(record, Span)]
    logs = [record for record in records if isinstance(record, Log)] if len(spans) < len(records) else []
    return Batch(spans=spans, logs=logs)


def _would_be(incident: Incident, numbers: dict[str, int]) -> WouldBeIncident:
    return WouldBeIncident(
        id=numbers[incident.id],
        service=incident.service,
        environment=incident.environment,
        failure=incident.failure,
        target=incident.target,
        summary=incident.summary,
        diagnosis=next((stage.summary for stage in incident.stages if stage.name == "diagnose"), ""),
        symptoms=incident.symptoms,
        onset=incident.onset,
        opened_at=incident.opened_at,
        paged_at=incident.paged_at,
        recovered_at=incident.recovered_at,
        closed_at=incident.closed_at,
        relapses=sum(stage.name == "detect" for stage in incident.stages) - 1,
        refusal=incident.refusal and _numbered(incident.refusal, numbers),
        run_ids=incident.run_ids,
    )


def _page_text(incident: Incident, numbers: dict[str, int]) -> str:
    paged = (stage.summary.removeprefix(_PAGED) for stage in incident.stages if stage.summary.startswith(_PAGED))
    return f"{incident.summary} {_numbered(next(paged, ''), numbers)}".strip()


def _numbered(text: str, numbers: dict[str, int]) -> str:
    """A sentence with the report's numbers in place of incidents' ids, which are random."""
    return re.sub(r"(?<=incident )[0-9a-f]{8}", lambda found: str(numbers.get(found[0], found[0])), text)
