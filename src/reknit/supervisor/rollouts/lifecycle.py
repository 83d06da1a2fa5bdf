"""The life of a rollout: started, widened, judged, held, and at last ended."""

import secrets
from collections.abc import Callable, Iterator
from typing import Final

from reknit.common.figures import percent
from reknit.common.time import format_duration
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.incidents import CureSpec, Incident
from reknit.store.rollouts import Rollout, RolloutChange, RolloutVerdict
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.errors import Refused
from reknit.supervisor.incidents.policy import Situation
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.rollouts import changes, verdict, wording
from reknit.supervisor.rollouts.active import ActiveRollout, holdout_at
from reknit.supervisor.rollouts.blame import blame
from reknit.supervisor.rollouts.counts import RolloutCounts
from reknit.supervisor.rollouts.design import design_rollout, expect_scores
from reknit.supervisor.rollouts.sessions import KnownSessions
from reknit.supervisor.rollouts.trial import ReleaseTrial, RolloutTrial

_DAY: Final = 86400.0
TIME_LIMIT: Final = 7 * _DAY  # for a verdict, unless the operator gives another
HOLD: Final = 30 * _DAY  # for a proved change, unless the operator extends it
LEASE: Final = 600.0  # so that the change ends this soon after its supervisor
STRAGGLING: Final = 1800.0  # for which the runs of an ended rollout may still raise an alarm
_LAPSE_NOTICES: Final = (7 * _DAY, _DAY)  # before a proved change lapses
_RENEW_EVERY: Final = 60.0
_SAVE_EVERY: Final = 2.0
_MAX_ROLLOUTS: Final = 10  # of one service at once
_SUSPECT_ALARMS: Final = 3  # after which, and after
_SUSPECT_SECONDS: Final = 60.0  # this long, a rollout that is not cleared is stopped


class ServiceRollouts:
    """Starts, judges, renews and ends one service's rollouts."""

    def __init__(
        self,
        scope: Scope,
        aggregator: RunAggregator,
        work: UnitOfWork,
        situation: Callable[[float], Situation],
        lag: float,
    ) -> None:
        self._scope = scope
        self._aggregator = aggregator
        self._work = work
        self._situation = situation
        self._lag = lag
        self.active: dict[str, ActiveRollout] = {}
        self.ended: list[Rollout] = []  # lately
        self._suspicions: dict[tuple[str, Key], list[float]] = {}  # the first onset, and the time of each alarm

    def trials(self) -> Iterator[RolloutTrial]:
        """The trials of the rollouts that have not ended."""
        return (active.trial for active in self.active.values())

    def draft(
        self,
        change: RolloutChange,
        *,
        margin: float,
        goal: str | None,
        judge_share: float | None,
        seconds: float | None,
        by: str,
        work: UnitOfWork,
        now: float,
    ) -> ActiveRollout:
        """A new rollout with its estimate, which is stored with `work`. Raises Refused if another is in its way."""
        for other in self.active.values():
            if shared := changes.conflict(change, *changes.claims_of(other.rollout.change)):
                raise Refused(f"rollout {other.rollout.id} already holds {shared}; stop it first")
        if len(self.active) >= _MAX_ROLLOUTS:
            raise Refused(f"{self._scope} has {_MAX_ROLLOUTS} rollouts already; stop one first")
        randomised = change.kind != "release"
        rollout = Rollout(
            id=secrets.token_hex(4),
            service=self._scope.service,
            environment=self._scope.environment,
            change=change,
            margin=margin,
            goal=goal,
            judge_share=judge_share,
            by=by,
            share=verdict.FIRST_SHARE if randomised else self._share_of_release(change),
            randomised=randomised,
            started_at=now,
            deadline=now + (seconds or TIME_LIMIT),
            expires_at=now + LEASE,
        )
        counts = design_rollout(rollout, self._aggregator, now)
        active = ActiveRollout(rollout, self._trial(rollout, counts, KnownSessions()), work)
        how = f"on {percent(rollout.share)} of sessions" if randomised else "beside the other releases"
        active.record(f"Started {change.description} {how}.", now, by)
        active.change(reason=self._waiting_for(active))
        active.save(now)
        return active

    def resume(self, rollout: Rollout, counts: RolloutCounts, sessions: KnownSessions, now: float) -> None:
        """Take up a stored rollout."""
        active = ActiveRollout(rollout, self._trial(rollout, counts, sessions), self._work)
        self.active[rollout.id] = active
        active.trial.watching_from = now
        if lost := counts.skip_absence(rollout.started_at, now):
            active.change(deadline=rollout.deadline + (lost if rollout.verdict is None else 0.0))
        if rollout.randomised and now >= rollout.expires_at:
            self._run_out(active, now)

    def stop(self, active: ActiveRollout, because: str, now: float, by: str = "reknit") -> None:
        """End a rollout. Unless a person did, a notice says why."""
        active.end(because, now)
        if by == "reknit":
            back = "Every session is back on the old side." if active.rollout.randomised else ""
            active.notify(f"Stopped, since {because}. {back}".strip(), now, "warning")
        else:
            active.record("Stopped.", now, by)
        self._retire(active)

    def extend(self, active: ActiveRollout, seconds: float, now: float, by: str) -> None:
        """Give a rollout this long from now for its verdict or, once proved, before it lapses."""
        deadline = max(active.rollout.deadline, now + seconds)
        active.trial.counts.lapse_notices = sum(deadline - now <= before for before in _LAPSE_NOTICES)
        active.change(deadline=deadline)
        active.record(f"Extended: it has {format_duration(deadline - now)} left.", now, by)
        active.save(now)

    def review(self, elapsed: float, now: float, *, can_see: bool) -> None:
        """Move each rollout on."""
        for active in list(self.active.values()):
            active.trial.counts.traffic.add(0, elapsed, now)
            if active.rollout.randomised and now >= active.rollout.expires_at:
                self._run_out(active, now)
            elif can_see:
                self._review(active, now)
            else:
                active.trial.postpone(elapsed)
                if now >= active.rollout.deadline and not active.rollout.randomised:
                    self.stop(active, "time ran out while its evidence could not be read", now)

    def give_way(self, spec: CureSpec, incident: Incident, now: float) -> None:
        """Stop the rollouts that hold something which this cure needs."""
        claims = spec.kind.touches(spec.params, incident), spec.kind.relies_on(spec.params, incident)
        for active in list(self.active.values()):
            if shared := changes.conflict(active.rollout.change, *claims):
                self.stop(active, f"the cure {spec.cure} needs {shared} for incident {incident.id}", now)

    def answer_for(self, alarm: Alarm, summary: str, now: float) -> tuple[bool, Rollout | None]:
        """Whether an alarm is left to the rollouts rather than cured, and any that it has just stopped.

        `summary` is the alarm in words.
        """
        self.ended = [rollout for rollout in self.ended if (rollout.ended_at or 0) > now - STRAGGLING]
        self._suspicions = {key: times for key, times in self._suspicions.items() if times[-1] > now - STRAGGLING}
        is_left = any(self._is_straggling(rollout, alarm) for rollout in self.ended if rollout.randomised)
        for active in list(self.active.values()):
            key = active.rollout.id, alarm.key
            times = [*self._suspicions.pop(key, [alarm.onset]), now]
            found = blame(alarm, active.rollout.change, times[0], self._aggregator.recent, active.trial.is_treated)
            if found == "caused":
                self._conclude(active, "harmful", f"The new side caused {alarm.measure.failure}. {summary}", now)
            if found == "cleared" or not active.rollout.randomised:  # only its deployer can stop a canary
                continue
            if found == "suspected":
                if len(times) <= _SUSPECT_ALARMS or now < times[1] + _SUSPECT_SECONDS:
                    self._suspicions[key] = times
                    is_left = True
                    continue
                because = f"{alarm.measure.failure} has shown on its side alone"
                if active.rollout.verdict:
                    reason = f"It was proved, but since then {because}."
                    active.change(verdict="inconclusive", verdict_at=now, reason=reason, to_adopt=None)
                self.stop(active, because, now)
            return True, active.rollout
        return is_left, None

    def _is_straggling(self, rollout: Rollout, alarm: Alarm) -> bool:
        def was_treated(run: ObservedRun) -> bool:
            return run.lists(names.TREATED, rollout.id)

        return blame(alarm, rollout.change, alarm.onset, self._aggregator.recent, was_treated) != "cleared"

    def _trial(self, rollout: Rollout, counts: RolloutCounts, sessions: KnownSessions) -> RolloutTrial:
        kind = RolloutTrial if rollout.randomised else ReleaseTrial
        return kind(counts, sessions, holdout_at(rollout.share), self._aggregator, self._lag)

    def _share_of_release(self, change: RolloutChange) -> float:
        recent = self._aggregator.recent
        return sum(run.version == change.value for run in recent) / max(1, len(recent))

    def _waiting_for(self, active: ActiveRollout) -> str:
        """Why a canary has no figures yet. It may not have had a run, or its name may be misspelt."""
        rollout = active.rollout
        if rollout.randomised or rollout.share:
            return "No session has been compared yet."
        releases = sorted({run.version for run in self._aggregator.recent if run.version})
        seen = f"those seen lately are {', '.join(releases[:5])}" if releases else "runs give no service.version"
        return f"No run of release {rollout.change.value} has been seen; {seen}."

    def _review(self, active: ActiveRollout, now: float) -> None:
        trial = active.trial
        counts = trial.counts
        progress = counts.ended_seq, counts.done_seq
        self._note_incidents(counts, now)
        trial.advance(now)
        if trial.has_session_to_hold:
            active.hold_sessions()
        if now >= active.rollout.expires_at - LEASE + _RENEW_EVERY:
            active.change(expires_at=now + LEASE)
        is_due = now >= counts.saved_at + (5 * _SAVE_EVERY if counts.holding else _SAVE_EVERY)
        if is_due:
            expect_scores(counts, self._aggregator.baseline)
            self._announce_pause(active, now)
        elif progress == (counts.ended_seq, counts.done_seq):
            return
        change = active.rollout.change
        if counts.code.is_adopted(counts.concerned, now):
            active.end("the code has adopted it", now)
            active.notify("The code has adopted the change, so the rollout has ended.", now)
            self._retire(active)
        elif counts.code.moved_to is not None:  # the rollout would hide that deploy from most sessions
            self.stop(active, f"the code has changed the {change.kind} {change.name} to {counts.code.moved_to}", now)
        elif active.rollout.randomised and trial.is_blind(now - LEASE):
            self.stop(active, f"runs have started, but no telemetry has come for {format_duration(LEASE)}", now)
        elif counts.holding:
            self._watch(active, now)
        else:
            self._judge(active, now, is_due=is_due)
        if is_due and active.rollout.state != "ended":
            active.save(now)

    def _judge(self, active: ActiveRollout, now: float, *, is_due: bool) -> None:
        trial = active.trial
        rollout = active.rollout
        found, reason = verdict.judge(trial.counts, late=now >= rollout.deadline)
        if isinstance(trial, ReleaseTrial):
            if is_due:
                active.change(share=1 - trial.holdout)
            if not trial.counts.new_runs and not active.rollout.share:
                reason = self._waiting_for(active)
            if found is None and trial.has_no_control:
                found = "inconclusive"
                reason = "The release has all of the traffic, so nothing is left to compare it with."
        if found:
            self._conclude(active, found, reason, now)
            return
        if is_due:
            active.change(reason=reason)
        share = verdict.next_share(trial.counts, rollout.share) if rollout.randomised else rollout.share
        if share != rollout.share and not self._situation(now).paused_by:
            active.set_share(share)
            active.record(f"Widened to {percent(share)} of new sessions.", now)

    def _conclude(self, active: ActiveRollout, found: RolloutVerdict, reason: str, now: float) -> None:
        counts = active.trial.counts
        rollout = active.rollout
        to_adopt = changes.how_to_adopt(rollout.change, counts.place_in_code) if found == "proved" else None
        active.change(verdict=found, reason=reason, verdict_at=now, to_adopt=to_adopt)
        if found == "proved" and rollout.randomised:
            counts.begin_holding()
            active.change(state="holding", deadline=now + HOLD)
            active.save(now)
            then = f"It holds for up to {format_duration(HOLD)}, and is still watched. {to_adopt}"
        else:
            active.end(f"it is {found}" if found != "no_gain" else "it gains nothing", now)
            self._retire(active)
            then = "Every session is back on the old side." if rollout.randomised else to_adopt or ""
        active.notify(f"{found}: {reason} {then}".strip(), now, "info" if found == "proved" else "warning")

    def _watch(self, active: ActiveRollout, now: float) -> None:
        """Keep a proved change in force, for as long as it does no harm and has not lapsed."""
        counts = active.trial.counts
        rollout = active.rollout
        left = rollout.deadline - now
        notices = sum(left <= before for before in _LAPSE_NOTICES)
        if harm := verdict.harm(counts):
            self._conclude(active, "harmful", harm, now)
        elif left <= 0:
            self.stop(active, "it has lapsed, and the code never adopted it", now)
        elif notices > counts.lapse_notices:
            counts.lapse_notices = notices
            keep = f"{rollout.to_adopt} Or run: reknit rollouts extend {rollout.id}"
            active.notify(f"The proved change lapses in {format_duration(left)}. {keep}", now, "warning")
            active.save(now)
        elif rollout.share != verdict.PROVED_SHARE and not self._situation(now).paused_by:
            active.set_share(verdict.PROVED_SHARE)
            active.record(f"Widened to {percent(verdict.PROVED_SHARE)} of new sessions.", now)

    def _note_incidents(self, counts: RolloutCounts, now: float) -> None:
        if counts.holding:
            return
        states = {incident.state for incident in self._situation(now).incidents}
        if states - {"probation", "closed"}:
            counts.pauses.fault_seen_at = now + _SAVE_EVERY
        counts.pauses.note_cure(now, is_on_trial="verifying" in states)

    def _announce_pause(self, active: ActiveRollout, now: float) -> None:
        counts = active.trial.counts
        if counts.holding or counts.is_paused == counts.pauses.is_announced:
            return
        counts.pauses.is_announced = counts.is_paused
        if counts.is_paused:
            active.record(f"Waiting, since {wording.pause(counts)}. Only harm is looked for meanwhile.", now)
        else:
            active.record("Going on, now that the control is well.", now)

    def _run_out(self, active: ActiveRollout, now: float) -> None:
        self.stop(active, f"no supervisor could watch it for {format_duration(LEASE)}, and its lease ran out", now)

    def _retire(self, active: ActiveRollout) -> None:
        del self.active[active.rollout.id]
        self.ended = [*self.ended[-_MAX_ROLLOUTS:], active.rollout]
