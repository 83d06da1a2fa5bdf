"""telemetry_silence: a service that should report does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Final

from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.store.incidents import Side
from reknit.supervisor.cluster.fleet import GONE_AFTER, Presence
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key, ObservedRun

_DEFAULT_WAIT: Final = 180.0
_STEADY_RUNS: Final = 100  # fewer is a script that someone tried, not a service
_BRIEF_ABSENCE: Final = 600.0
_MANY_RUNS: Final = 3  # under way, with none ending: fewer may simply be long
_LONG_RUN: Final = 3600.0
_DAY: Final = 86400.0


@dataclass(slots=True)
class ReportingRate:
    """A service's rhythm, which is kept across restarts."""

    first_seen: float
    runs: int = 0
    last_span: float = 0.0
    heard_at: float = 0.0  # from a guard
    left_cleanly: bool = False
    longest_pause: float = 0.0  # between spans while idle, or with no guard to say
    longest_wait: float = 0.0  # for a span while a run was under way

    @property
    def last_heard(self) -> float:
        """When there was last any sign of the service."""
        return max(self.first_seen, self.last_span, self.heard_at)


class SilenceDetector:
    """Tells a service that has gone silent from one that is idle, or was shut down."""

    def __init__(self, reporting: ReportingRate, now: float) -> None:
        self.reporting = reporting
        # After a long absence of its own, a supervisor cannot know whether it missed a normal exit.
        reporting.left_cleanly |= 0 < reporting.heard_at < now - _BRIEF_ABSENCE
        self._last_span = now
        self._blind = 0.0  # seconds since then without evidence
        self._owed_since: float | None = None
        self._busy_since: float | None = None
        self._raised = False

    def heard(self, finished: Sequence[ObservedRun], now: float, one_in: int = 1) -> None:
        """Note that spans have arrived, and learn from the wait for them. Each run stands for `one_in`."""
        reporting = self.reporting
        reporting.runs += len(finished) * one_in
        reporting.last_span = now
        wait = now - (self._busy_since or self._owed_since or now) - self._blind
        if self._raised:
            # It was no fault if a run simply took that long, and ended well.
            wait = min(
                wait, max((run.closing.duration for run in finished if run.closing and not run.failed), default=0)
            )
        else:
            reporting.longest_pause = max(reporting.longest_pause, now - self._last_span - self._blind)
        reporting.longest_wait = max(reporting.longest_wait, wait)
        self._last_span = now
        self._blind = 0.0
        self._owed_since = None
        self._busy_since = None
        self._raised = False

    def postpone(self, seconds: float) -> None:
        """Leave time without evidence out of the silence."""
        self._blind += seconds

    def alarm(self, presence: Presence, after: float | None, now: float) -> Alarm | None:
        """An alarm if the service is silent, once for each silence."""
        reporting = self.reporting
        if presence.heard_at:
            reporting.heard_at = presence.heard_at
            reporting.left_cleanly = presence.left_cleanly
        if self._owed_since is None and presence.ended_after > self._last_span:
            self._owed_since = presence.ended_by
        busy = presence.busy_at > max(self._last_span, now - GONE_AFTER)
        self._busy_since = (self._busy_since or presence.busy_at) if busy else None
        if self._raised or reporting.left_cleanly:
            return None
        deadlines = [self._deadline(self._owed_since, after, reporting.longest_wait)]  # runs end, and no spans come
        if self._busy_since:
            # A run that is open is no silence. But a steady service whose every worker is stuck has hung.
            hung = reporting.runs >= _STEADY_RUNS and presence.runs_open >= _MANY_RUNS
            least = _DEFAULT_WAIT if hung else _LONG_RUN
            deadlines.append(self._deadline(self._busy_since, after, reporting.longest_wait, least))
        elif not self._owed_since and self._should_report(after, now):
            deadlines.append(self._deadline(self._last_span, after, reporting.longest_pause))
        if now < min(deadlines):
            return None
        self._raised = True
        return _Silence(
            key=Key(RUNS_REPORTED.id, ""), measure=RUNS_REPORTED, onset=self._last_span, runs=(), before=Side(share=1.0)
        )

    def _deadline(self, since: float | None, after: float | None, usual: float, least: float = _DEFAULT_WAIT) -> float:
        return since + self._blind + (after or max(least, 1.5 * usual)) if since else inf

    def _should_report(self, after: float | None, now: float) -> bool:
        reporting = self.reporting
        steady = reporting.runs >= _STEADY_RUNS
        if not reporting.heard_at:
            # With no guard to say that it is idle, it takes a whole day's rhythm, or the user's word.
            return bool(after) or (steady and self._last_span > reporting.first_seen + _DAY)
        vanished = reporting.heard_at < now - min(GONE_AFTER, max(after or GONE_AFTER, 12))
        # One that had long been idle when its guards went was scaled down.
        return vanished and (bool(after) or (steady and reporting.last_span > reporting.heard_at - _DEFAULT_WAIT))


class _Silence(Alarm):
    @property
    def confidence(self) -> float:
        return 1.0
