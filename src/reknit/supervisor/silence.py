"""telemetry_silence: a service that should report does not."""

from dataclasses import dataclass
from typing import Final

from reknit.core import names
from reknit.core.incidents import Side
from reknit.core.measures import SILENCE, Measure, live
from reknit.core.predicates import Test
from reknit.supervisor.detect import Alarm
from reknit.supervisor.fleet import GONE_AFTER, Presence
from reknit.supervisor.runs import Key

# Recovery is a rise: every run that arrives is a good event, so the usual tests of a cure serve here too.
RETURN: Final = Measure(
    failure=SILENCE,
    target_kind="service",
    target_key=None,
    event=live(Test(names.KIND, "=", names.RUN)),
    limit=0.5,
    noun="runs were missing",
)
_DEFAULT_WAIT: Final = 180.0
_STEADY_RUNS: Final = 100  # fewer is a script that someone tried, not a service
_DAY: Final = 86400.0


@dataclass(slots=True)
class Pulse:
    """A service's rhythm, which is kept across restarts."""

    first_seen: float
    runs: int = 0
    guarded: bool = False
    longest_pause: float = 0.0  # between spans while idle, or with no guard to say
    longest_wait: float = 0.0  # for a span while a run was under way


class Listener:
    def __init__(self, pulse: Pulse, now: float) -> None:
        self.pulse = pulse
        self._last_span = now
        self._owed_since: float | None = None
        self._busy_since: float | None = None
        self._raised = False

    def heard(self, runs: int, now: float) -> None:
        pulse = self.pulse
        pulse.runs += runs
        if not self._raised:
            pulse.longest_pause = max(pulse.longest_pause, now - self._last_span)
            pulse.longest_wait = max(pulse.longest_wait, now - (self._busy_since or self._owed_since or now))
        self.restart_wait(now)
        self._raised = False

    def restart_wait(self, now: float) -> None:
        self._last_span, self._owed_since, self._busy_since = now, None, None

    def alarm(self, presence: Presence, after: float | None, now: float) -> Alarm | None:
        """Once for each silence."""
        pulse = self.pulse
        pulse.guarded |= presence.heard_at > 0
        if self._owed_since is None and presence.started_after > self._last_span:
            self._owed_since = presence.started_by
        busy = presence.busy_at > max(self._last_span, now - GONE_AFTER)
        self._busy_since = (self._busy_since or presence.busy_at) if busy else None
        if self._raised or presence.left_cleanly:
            return None
        vanished = 0 < presence.heard_at < now - min(GONE_AFTER, max(after or GONE_AFTER, 12))
        # Either runs are starting and no spans come, or every worker has hung and none can start.
        if working := [since for since in (self._owed_since, self._busy_since) if since]:
            since, usual = min(working), pulse.longest_wait
        elif vanished and (after or pulse.runs >= _STEADY_RUNS):
            since, usual = self._last_span, pulse.longest_pause
        elif not pulse.guarded and (
            after or (pulse.runs >= _STEADY_RUNS and self._last_span > pulse.first_seen + _DAY)
        ):
            # With no guard to say that it is idle, it takes a whole day's rhythm, or the user's word.
            since, usual = self._last_span, pulse.longest_pause
        else:
            return None
        if now < since + (after or max(_DEFAULT_WAIT, 1.5 * usual)):
            return None
        self._raised = True
        return _Silence(key=Key(RETURN.id, ""), measure=RETURN, onset=self._last_span, runs=(), before=Side(share=1.0))


class _Silence(Alarm):
    @property
    def confidence(self) -> float:
        return 1.0
