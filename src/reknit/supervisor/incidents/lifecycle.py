"""The life of a cure: applied, judged, widened or reverted, renewed, and at last lifted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from reknit.common.figures import percent
from reknit.common.time import format_duration
from reknit.measures.modes import is_absence
from reknit.measures.stats import Cusum
from reknit.protocol import names
from reknit.store.incidents import AppliedCure, CureSpec, Incident, Verdict
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.detector import Detector
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.errors import Refused
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.open_incident import OpenIncident, links
from reknit.supervisor.incidents.policy import CAPPED, LIFTED, RAN_OUT, REVERTED, Situation
from reknit.supervisor.incidents.reach import names_to_cover
from reknit.supervisor.outbox.writer import apply_id
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.design import design_trial, too_few_sessions
from reknit.supervisor.trials.holdout import CONTROL, holdout_now
from reknit.supervisor.trials.judgement import judgement
from reknit.supervisor.trials.outcomes import MARGINS
from reknit.supervisor.trials.trial import Trial
from reknit.supervisor.trials.verdict import RECOVERED, has_declined, has_left_name_unserved, judge

TRIALS: Final = "trial "  # the prefix of their keys in the state store
_SHORT_FAULT: Final = 120.0  # one that is over this soon did not need the cure, which is refunded
_MAX_TRIALS: Final = 10  # whose records a cure keeps: its first, and its latest
_SAVE_EVERY: Final = 2.0
_RUNS_TO_TELL: Final = 10  # before a notice about a cure's price
_ENOUGH_BEFORE: Final = 8  # units without a cure, to stand for the fault

# What may follow each verdict while the cure stays in force.
_NEXT: Final[dict[Verdict | None, tuple[Verdict, ...]]] = {
    None: ("healed", "improved", "contained", "failed", "harmful", "self_resolved", "inconclusive"),
    "inconclusive": ("healed", "improved", "contained", "failed", "harmful", "self_resolved"),
    "improved": ("healed", "harmful"),
    "contained": ("healed", "harmful"),
    "healed": ("harmful",),
}


class CureLifecycle:
    """Applies, judges, renews and ends one service's cures.

    Every change goes through the open incident, and so is stored before any agent sees it.
    """

    def __init__(
        self,
        aggregator: RunAggregator,
        detector: Detector,
        situation: Callable[[float], Situation],
        undelivered: Callable[[str], bool],
        lag: float,
        before_cure: Callable[[CureSpec, Incident, float], None],
    ) -> None:
        self._before_cure = before_cure
        self._aggregator = aggregator
        self._detector = detector
        self._situation = situation
        self._undelivered = undelivered
        self._lag = lag

    def decide(self, open_incident: OpenIncident, alarm: Alarm, now: float) -> bool:
        """Ask the policy, and do as it says. True if a cure was applied."""
        decision = policy.decide(open_incident.incident, alarm, self._situation(now))
        if decision.spec and decision.live:
            evidence = {"confidence": open_incident.incident.confidence}
            open_incident.stage("decide", f"Permitted: {decision.reason}.", now, evidence)
            self.apply(open_incident, decision.spec, alarm, now)
            return True
        if decision.spec is None or any(_needs_a_person(applied) for applied in open_incident.incident.treatments):
            open_incident.escalate(decision.reason, now, decision.spec)
        elif decision.spec != open_incident.incident.proposal:
            approval = f"reknit cures approve {open_incident.incident.id}"
            offer = f"Reknit can apply {decision.spec.description}"
            waits = f"{offer}, and waits for approval since {decision.reason}."
            open_incident.stage("decide", waits, now, {"passed_over": decision.passed_over})
            open_incident.change(state="proposed", proposal=decision.spec, refusal=decision.reason)
            open_incident.notify(f"{offer}. To approve: {approval}", now, once=True)
        return False

    def relapse(self, open_incident: OpenIncident, alarm: Alarm, now: float) -> None:
        """Act on a fault that is back after its cure was lifted or ran out, or after it had passed by itself."""
        incident = open_incident.incident
        situation = self._situation(now)
        open_incident.note_alarm(alarm, now, "A relapse. ")
        open_incident.change(state="escalated", recovered_at=None, taken_by=None)
        last = incident.treatments[-1] if incident.treatments else None
        if last is None or last.ended_because not in (LIFTED, RAN_OUT) or last.by != "reknit":
            self.decide(open_incident, alarm, now)
            return
        open_incident.change(relapses=incident.relapses + 1)
        if incident.relapses >= situation.rules.policy.max_relapses:
            self.decide(open_incident, alarm, now)  # which refuses
            return
        spec = CureSpec(cure=last.cure, params=last.params, seconds=last.seconds)
        try:
            policy.check_still_permitted(spec, incident, situation)
        except Refused as refusal:
            open_incident.escalate(str(refusal), now)
            return
        open_incident.stage("decide", f"Permitted: {last.cure} goes back in force, without charge.", now)
        # If the holdout recovered with the rest, the cure may relieve something shared, and a holdout cannot show it.
        self.apply(open_incident, spec, alarm, now, charged=False, randomise=last.judgement.verdict != "self_resolved")

    def apply(
        self,
        open_incident: OpenIncident,
        spec: CureSpec,
        alarm: Alarm,
        now: float,
        *,
        by: str = "reknit",
        charged: bool = True,
        randomise: bool = True,
    ) -> AppliedCure:
        """Put a cure in force, and begin its trial. One that is `charged` counts against the hourly budget."""
        self._before_cure(spec, open_incident.incident, now)
        applied, counts = self._design_trial(open_incident, spec, alarm, randomise, now)
        applied = replace(applied, by=by, charged=charged)
        if spec.kind.spares_healthy_names:
            applied = replace(applied, run_names=names_to_cover(open_incident.incident, alarm, self._aggregator))
        open_incident.change(
            state="verifying",
            cure=spec.cure,
            cured_at=now,
            proposal=None,
            refusal=None,
            taken_by=None,
            recovered_at=None,
            treatments=(*open_incident.incident.treatments, applied),
        )
        how = f"holding out {percent(applied.holdout)}" if applied.holdout else "comparing before with after"
        if applied.run_names:
            how += f", in runs of {', '.join(applied.run_names)}"
        evidence = {"lease": applied.id, "params": spec.params, "holdout": applied.holdout}
        open_incident.stage(
            "heal", f"Applied {spec.description} for {format_duration(applied.seconds)}, {how}.", now, evidence, by
        )
        attributes = {names.LEASE: applied.id, names.CURE: spec.cure, names.CHANGE: spec.description}
        open_incident.work.outbox.add_span(open_incident.incident, names.HEAL_SPAN, now, attributes, links(alarm))
        if spec.kind.applied_by == "supervisor":
            open_incident.work.outbox.add_cure_call("apply", open_incident.incident, applied)
        self._begin(open_incident, counts)
        open_incident.work.remember(TRIALS + applied.id, counts)
        return applied

    def resume(self, open_incident: OpenIncident, applied: AppliedCure, counts: Counts, now: float) -> None:
        """Take up a stored trial."""
        counts.key = open_incident.key  # the first release stored neither of these
        counts.full_holdout = counts.full_holdout or applied.holdout
        if lost := counts.skip_absence(applied.started_at, now):
            open_incident.work.remember(TRIALS + applied.id, counts)
            if applied.judgement.verdict is None:
                open_incident.change_cure(applied, deadline=applied.deadline + lost)
        self._begin(open_incident, counts)

    def _begin(self, open_incident: OpenIncident, counts: Counts) -> None:
        open_incident.trials[counts.lease_id] = Trial(counts, self._aggregator, self._lag)

    def save(self, open_incident: OpenIncident, trial: Trial, now: float) -> None:
        """Store a trial's counts, as they stood at this time."""
        trial.mark_saved(now)
        open_incident.work.remember(TRIALS + trial.lease_id, trial.counts)

    def review(self, open_incident: OpenIncident, now: float, *, can_see: bool) -> None:
        """Judge each cure in force. Without evidence, only deadlines and lifetimes move."""
        for lease_id in [applied.id for applied in open_incident.incident.in_force]:
            if now >= _applied_cure(open_incident, lease_id).expires_at:
                self._run_out(open_incident, _applied_cure(open_incident, lease_id), now)
                continue
            self._judge(open_incident, _applied_cure(open_incident, lease_id), now, can_see)
            if lease_id in open_incident.trials and can_see:
                self._renew(open_incident, _applied_cure(open_incident, lease_id), now)

    def end(
        self,
        open_incident: OpenIncident,
        applied: AppliedCure,
        because: str,
        summary: str,
        now: float,
        by: str = "reknit",
    ) -> None:
        """Take a cure out of force, and store its trial's last figures."""
        trial = open_incident.trials.pop(applied.id)
        finding = applied.judgement.verdict, applied.judgement.reason
        final = judgement(applied, trial.counts, trial.coverage(), finding)
        applied = open_incident.change_cure(applied, ended_at=now, ended_because=because, judgement=final)
        open_incident.stage("heal", summary, now, {"lease": applied.id}, by)
        open_incident.work.outbox.add_span(
            open_incident.incident, "reknit.lift", now, {names.LEASE: applied.id, names.CHANGE: because}
        )
        open_incident.work.forget(TRIALS + applied.id)
        if applied.kind.applied_by == "supervisor":
            open_incident.work.outbox.add_cure_call("undo", open_incident.incident, applied)
        self._detector.forget(open_incident.key)
        for other in open_incident.trials.values():  # its control was recovering under this cure
            other.counts.recovery = Cusum()

    def _judge(self, open_incident: OpenIncident, applied: AppliedCure, now: float, can_see: bool) -> None:
        trial = open_incident.trials[applied.id]
        held = applied.judgement.verdict
        counts = trial.counts
        if counts.began is None and not self._undelivered(apply_id(applied)):
            counts.began = now
        if can_see:
            trial.advance(now)
        coverage = trial.coverage()
        verdict, reason = judge(open_incident.incident, applied, counts, coverage, now)
        if not can_see:
            verdict = None
            reason = "The evidence source is not answering."
        if verdict is None and now >= applied.deadline and not _passing(applied, counts, now):
            verdict = "inconclusive"
        if verdict not in _NEXT[held]:
            verdict = None
            reason = applied.judgement.reason if held else reason
        is_due = now >= counts.saved_at + (_SAVE_EVERY if held is None else 5 * _SAVE_EVERY)
        if verdict or is_due:
            self.save(open_incident, trial, now)
            current = judgement(applied, counts, coverage, (verdict or held, reason))
            applied = open_incident.change_cure(applied, judgement=current)
        if is_due and applied.run_names:
            applied = self._cover_further_names(open_incident, applied, now)
        if verdict:
            self._act_on(open_incident, applied, verdict, now)
        elif held and counts.recovery.score >= RECOVERED:
            self._lift(open_incident, applied, now)
        elif is_due and (why := self._why_begin_again(applied, trial)):
            open_incident.stage("verify", f"{applied.cure} goes back on trial, since {why}.", now)
            randomise = bool(counts.full_holdout) and not trial.cannot_split
            self._begin_again(open_incident, applied, self.current_alarm(open_incident, applied), randomise, now)
        elif (holdout := holdout_now(applied, counts)) != applied.holdout:
            open_incident.change_cure(applied, holdout=holdout)
        elif is_due and held == "healed":
            self._tell_price(open_incident, applied, counts, now)

    def _cover_further_names(self, open_incident: OpenIncident, applied: AppliedCure, now: float) -> AppliedCure:
        """Extend a cure to the run names that the fault has reached since."""
        alarm = self.current_alarm(open_incident)
        run_names = names_to_cover(open_incident.incident, alarm, self._aggregator, applied.run_names)
        if run_names == applied.run_names:
            return applied
        covered = f"runs of {', '.join(run_names)}" if run_names else "every run"
        open_incident.stage("heal", f"{applied.cure} now covers {covered}.", now, {"lease": applied.id})
        return open_incident.change_cure(applied, run_names=run_names)

    def _why_begin_again(self, applied: AppliedCure, trial: Trial) -> str | None:
        """Why a trial's design or its verdict no longer stands, if it does not."""
        counts = trial.counts
        verdict = applied.judgement.verdict
        if verdict == "healed" and has_declined(counts):
            return "its users have begun to go unserved in a new way"
        if verdict == "healed" and has_left_name_unserved(counts):
            return "the runs of one name turn out not to be served"
        if trial.cannot_split:
            return "its guards cannot give each run its own side"
        if counts.by_run or (verdict not in (None, "inconclusive") and trial.coverage().drop_by_run < MARGINS[-1]):
            return None
        runs = [run for run in self._aggregator.recent if trial.key in run.tallies]
        return "a few sessions turn out to carry much of the traffic" if too_few_sessions(runs) else None

    def _tell_price(self, open_incident: OpenIncident, applied: AppliedCure, counts: Counts, now: float) -> None:
        """Send a notice, once, if runs under the cure are over the limit of a mode of slowness or cost."""
        for measure_id, excess in counts.excess.items():
            measure = self._aggregator.measures.get(measure_id)
            if measure is None or measure_id == counts.key.measure or measure.failure in counts.prices_told:
                continue
            if excess.count >= _RUNS_TO_TELL and excess.total > measure.limit * excess.count:
                counts.prices_told.append(measure.failure)
                open_incident.work.remember(TRIALS + applied.id, counts)
                over = f"over the limit of {percent(measure.limit)} for {measure.failure}"
                shown = f"{percent(excess.total / excess.count)} of {measure.noun}"
                open_incident.notify(f"{applied.cure} has a price: under it, {shown}, which is {over}.", now)

    def _record(self, open_incident: OpenIncident, applied: AppliedCure, now: float) -> AppliedCure:
        found = applied.judgement
        control = min(open_incident.trials[applied.id].counts.full_holdout, CONTROL)
        applied = open_incident.change_cure(applied, verdict_at=now, holdout=control)
        open_incident.change(state="treating", cure=applied.cure, verdict=found.verdict, verdict_at=now)
        open_incident.stage(
            "verify", f"{found.verdict}: {found.reason}", now, {"lease": applied.id, "judgement": found}
        )
        attributes = {names.LEASE: applied.id, names.CURE: applied.cure, names.VERDICT: found.verdict}
        open_incident.work.outbox.add_span(open_incident.incident, "reknit.verify", now, attributes)
        return applied

    def _act_on(self, open_incident: OpenIncident, applied: AppliedCure, verdict: Verdict, now: float) -> None:
        applied = self._record(open_incident, applied, now)
        counts = open_incident.trials[applied.id].counts
        found = applied.judgement
        counts.judged = True
        told = f"{applied.cure}: {verdict}. {found.reason}"
        match verdict:
            case "healed":
                counts.worked_around = (counts.served.caused.treated.value or 0) > counts.limit
                if applied.kind.may_lower_quality and counts.usual_score is None:
                    open_incident.notify(f"{told} Quality was not measured: check the answers.", now)
                elif open_incident.incident.paged_at is not None:
                    open_incident.notify(told, now)
                else:
                    open_incident.stage(
                        "report", f"Nobody was paged. {applied.cure} is watched for as long as it lasts.", now
                    )
                self._tell_price(open_incident, applied, counts, now)
            case "self_resolved":
                self._lift(open_incident, applied, now)
            case "failed" | "harmful":
                self.end(open_incident, applied, REVERTED, f"Reverted {applied.cure}.", now)
                if verdict == "harmful":
                    open_incident.escalate(f"{applied.cure} did harm", now)
                    open_incident.page(f"{told} It has been reverted.", now)
                elif (
                    not self.decide(open_incident, self.current_alarm(open_incident, applied), now)
                    and open_incident.incident.in_force
                ):
                    open_incident.page(f"{told} It has been reverted.", now)
            case "improved" if (found.treated.share or 0) > counts.limit:
                if not self.decide(open_incident, self.current_alarm(open_incident), now):
                    open_incident.page(f"{told} It stays in force.", now, "warning")
            case _:
                open_incident.page(f"{told} It stays in force.", now, "warning")

    def current_alarm(self, open_incident: OpenIncident, without: AppliedCure | None = None) -> Alarm:
        """The runs since the fault began that went without a cure, for a decision that no fresh alarm prompted."""
        onset = open_incident.incident.onset
        runs = tuple(
            run
            for run in self._aggregator.recent
            if (run.finished_at or 0) >= onset and open_incident.key in run.tallies
        )
        if without:
            runs = tuple(run for run in runs if not _was_treated(run, without))
        measure = self._aggregator.measures[open_incident.key.measure]
        alarm = Alarm.over(runs, open_incident.key, measure, onset)
        if alarm.before.units >= _ENOUGH_BEFORE:
            return alarm
        return replace(alarm, before=open_incident.incident.before_cure(open_incident.incident.treatments[-1]))

    def _lift(self, open_incident: OpenIncident, applied: AppliedCure, now: float) -> None:
        gone_since = open_incident.trials[applied.id].counts.recovery.since
        if applied.judgement.verdict == "self_resolved" or gone_since < applied.started_at + _SHORT_FAULT:
            applied = open_incident.change_cure(applied, charged=False)
        self.end(open_incident, applied, LIFTED, f"Lifted {applied.cure}: runs that go without it are well.", now)
        if not open_incident.incident.in_force:
            open_incident.begin_probation(gone_since, now)

    def _design_trial(
        self, open_incident: OpenIncident, spec: CureSpec, alarm: Alarm, randomise: bool, now: float
    ) -> tuple[AppliedCure, Counts]:
        rules = self._situation(now).rules.policy
        holdout = rules.holdout if randomise else 0.0
        longest = rules.max_cure_time
        return design_trial(
            spec,
            open_incident.incident,
            alarm,
            self._aggregator,
            holdout=holdout,
            longest=longest,
            lag=self._lag,
            now=now,
        )

    def retry(self, open_incident: OpenIncident, alarm: Alarm, now: float) -> None:
        """Put a cure back on trial that healed and has stopped being enough, since its verdict no longer stands."""
        applied = open_incident.incident.in_force[-1]
        open_incident.note_alarm(alarm, now, f"Again, under {applied.cure}, which goes back on trial. ")
        randomise = bool(open_incident.trials[applied.id].counts.full_holdout)
        self._begin_again(open_incident, applied, alarm, randomise, now)

    def _begin_again(
        self, open_incident: OpenIncident, applied: AppliedCure, alarm: Alarm, randomise: bool, now: float
    ) -> None:
        """Give a cure in force a new trial, and keep the record of its last one."""
        old = open_incident.trials[applied.id].counts
        spec = CureSpec(cure=applied.cure, params=applied.params)
        fresh, counts = self._design_trial(open_incident, spec, alarm, randomise, now)
        counts.lease_id = applied.id
        counts.began = now
        counts.drop_by_name = old.drop_by_name  # a rare name would escape each new trial as it did the first
        counts.void_until = max(old.void_until, now)
        counts.saved_at = now
        self._begin(open_incident, counts)
        open_incident.work.remember(TRIALS + applied.id, counts)
        earlier = (*applied.earlier_trials, applied.judgement)
        open_incident.change_cure(
            applied,
            holdout=fresh.holdout,
            by_run=fresh.by_run,
            deadline=fresh.deadline,
            judgement=fresh.judgement,
            earlier_trials=earlier if len(earlier) <= _MAX_TRIALS else (earlier[0], *earlier[2:]),
            verdict_at=None,
        )
        open_incident.change(state="verifying", verdict=None, verdict_at=None)

    def _renew(self, open_incident: OpenIncident, applied: AppliedCure, now: float) -> None:
        if applied.expires_at - now > min(30.0, applied.seconds / 3):
            return
        situation = self._situation(now)
        waiting = applied.judgement.verdict is None
        if not waiting and open_incident.progress.last_seen < now - applied.seconds / 2:
            return  # no traffic, so nothing says that the fault is still there
        if not waiting and is_absence(open_incident.incident.failure) and not open_incident.incident.relapses:
            return  # the service is back, and a restart is nothing to keep up
        last_moment = applied.started_at + situation.rules.policy.max_cure_time
        until = min(applied.expires_at + applied.seconds, last_moment)
        spec = CureSpec(cure=applied.cure, params=applied.params)
        permitted = applied.by != "reknit" or policy.is_live(spec, open_incident.incident, situation)
        if until <= applied.expires_at or not permitted:
            return
        applied = open_incident.change_cure(applied, expires_at=until, renewals=applied.renewals + 1)
        why = "its trial goes on" if waiting else "nothing shows that the fault has gone"
        renewed = f"Renewed {applied.cure}, since {why}."
        if until == last_moment:
            open_incident.page(
                f"{renewed} It reaches the policy's cap in {format_duration(until - now)}, and then ends.", now
            )
        elif applied.renewals.bit_count() == 1:  # ever more rarely
            open_incident.notify(f"{renewed} The cause still needs a person.", now)

    def _run_out(self, open_incident: OpenIncident, applied: AppliedCure, now: float) -> None:
        undecided = applied.judgement.verdict is None
        if undecided:
            reason = f"The lease ran out first. {applied.judgement.reason}".strip()
            found = replace(applied.judgement, verdict="inconclusive", reason=reason)
            applied = self._record(open_incident, open_incident.change_cure(applied, judgement=found), now)
        capped = applied.expires_at >= applied.started_at + self._situation(now).rules.policy.max_cure_time
        self.end(open_incident, applied, CAPPED if capped else RAN_OUT, f"The lease on {applied.cure} ran out.", now)
        if capped:
            open_incident.escalate(f"{applied.cure} {CAPPED}", now)
        elif not open_incident.incident.in_force:
            open_incident.begin_probation(None, now)
        if undecided:
            open_incident.page(f"{applied.cure}: inconclusive. {applied.judgement.reason}", now, "warning")


def _passing(applied: AppliedCure, counts: Counts, now: float) -> bool:
    """The holdout looks well and units still come: that is worth as long again before anyone is woken."""
    allowed = applied.deadline - applied.started_at
    held = counts.holdout.share
    arriving = counts.last_unit_at > now - allowed / 4
    return arriving and held.total < counts.limit * held.count and now < applied.deadline + allowed


def _needs_a_person(applied: AppliedCure) -> bool:
    """Whether a cure has not been enough, so that proposing another must also page."""
    return applied.ended_because not in (LIFTED, RAN_OUT)


def _was_treated(run: ObservedRun, applied: AppliedCure) -> bool:
    if applied.kind.applied_by == "guard":
        return run.lists(names.TREATED, applied.id)
    return run.began >= applied.started_at


def _applied_cure(open_incident: OpenIncident, lease_id: str) -> AppliedCure:
    return next(applied for applied in open_incident.incident.treatments if applied.id == lease_id)
