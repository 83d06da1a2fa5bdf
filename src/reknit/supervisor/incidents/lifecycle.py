"""The course of a cure: applied, judged, widened or reverted, renewed, and at last lifted."""

from collections.abc import Callable
from dataclasses import replace
from typing import Final

from reknit.common.time import format_duration
from reknit.measures.definitions import SILENCE
from reknit.measures.stats import Cusum
from reknit.protocol import names
from reknit.store.incidents import AppliedCure, CureSpec, Verdict
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.detector import Alarm, Detector
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.open_incident import OpenIncident, links
from reknit.supervisor.incidents.policy import CAPPED, LIFTED, OUTSIDE, RAN_OUT, REVERTED, Refused, Situation
from reknit.supervisor.outbox.writer import apply_id
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.design import prescribe
from reknit.supervisor.trials.trial import Trial
from reknit.supervisor.trials.verdict import RECOVERED, harm_suspected, judge, judgement

CONTROL: Final = 0.05  # stays uncured after a verdict: the control for harm, and the sign that the fault has gone
TRIALS: Final = "trial "  # the prefix of their keys in the ledger's memory
_BAD_HELD_OUT = 20
_BAD_HELD_OUT_IF_HARM = 60  # the most bad units that a holdout may cost
_SHORT_FAULT: Final = 120.0  # one that is over this soon did not need the cure, which is refunded
_SAVE_EVERY: Final = 2.0
_ABSENCE: Final = 20.0  # since a trial was last saved; a takeover is over sooner
_BACKLOG: Final = 10.0  # seconds that guards take to report the starts that they have been holding

# What may follow each verdict while the cure stays in force.
_NEXT: Final[dict[Verdict | None, tuple[Verdict, ...]]] = {
    None: ("healed", "improved", "contained", "failed", "harmful", "self_resolved", "inconclusive"),
    "inconclusive": ("healed", "improved", "contained", "failed", "harmful", "self_resolved"),
    "improved": ("healed", "harmful"),
    "contained": ("healed", "harmful"),
    "healed": ("harmful",),
}


class CureLifecycle:
    """Acts for one service. Every change goes through the case, and so is stored before any agent sees it."""

    def __init__(
        self,
        traffic: RunAggregator,
        detector: Detector,
        situation: Callable[[float], Situation],
        undelivered: Callable[[str], bool],
        lag: float,
    ) -> None:
        self._traffic = traffic
        self._detector = detector
        self._situation = situation
        self._undelivered = undelivered
        self._lag = lag

    def decide(self, case: OpenIncident, alarm: Alarm, now: float) -> bool:
        """Ask the policy, and do as it says. True if a cure was applied."""
        decision = policy.decide(case.incident, alarm, self._situation(now))
        if decision.remedy and decision.live:
            evidence = {"confidence": case.incident.confidence}
            case.stage("decide", f"Permitted: {decision.reason}.", now, evidence)
            self.apply(case, decision.remedy, alarm, now)
            return True
        if decision.remedy is None or case.incident.treatments:
            case.escalate(decision.reason, now)
        elif decision.remedy != case.incident.proposal:
            approval = f"reknit cures approve {case.incident.id}"
            case.stage("decide", f"Would apply {format_cure(decision.remedy)}, but {decision.reason}.", now)
            case.change(state="proposed", proposal=decision.remedy, refusal=decision.reason)
            case.notify(f"Would apply {format_cure(decision.remedy)}. To approve: {approval}", now, once=True)
        return False

    def relapse(self, case: OpenIncident, alarm: Alarm, now: float) -> None:
        """The fault is back, after its cure was lifted or ran out, or after it had passed by itself."""
        incident = case.incident
        situation = self._situation(now)
        case.note_alarm(alarm, now, "A relapse. ")
        case.change(state="escalated", recovered_at=None, taken_by=None)
        last = incident.treatments[-1] if incident.treatments else None
        if last is None or last.ended_because not in (LIFTED, RAN_OUT) or last.by != "reknit":
            self.decide(case, alarm, now)
            return
        case.change(relapses=incident.relapses + 1)
        if incident.relapses >= situation.rules.policy.max_relapses:
            self.decide(case, alarm, now)  # which refuses
            return
        remedy = CureSpec(cure=last.cure, params=last.params, seconds=last.seconds)
        try:
            policy.check_still_permitted(remedy, incident, situation)
        except Refused as refusal:
            case.escalate(str(refusal), now)
            return
        case.stage("decide", f"Permitted: {last.cure} goes back in force, without charge.", now)
        # If the holdout recovered with the rest, the cure may relieve something shared, and a holdout cannot show it.
        self.apply(case, remedy, alarm, now, charged=False, randomise=last.judgement.verdict != "self_resolved")

    def apply(
        self,
        case: OpenIncident,
        remedy: CureSpec,
        alarm: Alarm,
        now: float,
        *,
        by: str = "reknit",
        charged: bool = True,
        randomise: bool = True,
    ) -> AppliedCure:
        treatment, counts = self._prescribe(case, remedy, alarm, randomise, now)
        treatment = replace(treatment, by=by, charged=charged)
        case.change(
            state="verifying",
            cure=remedy.cure,
            cured_at=now,
            proposal=None,
            refusal=None,
            taken_by=None,
            recovered_at=None,
            treatments=(*case.incident.treatments, treatment),
        )
        how = f"holding out {treatment.holdout:.0%}" if treatment.holdout else "comparing before with after"
        evidence = {"lease": treatment.id, "params": remedy.params, "holdout": treatment.holdout}
        case.stage(
            "heal", f"Applied {format_cure(remedy)} for {format_duration(treatment.seconds)}, {how}.", now, evidence, by
        )
        attributes = {names.LEASE: treatment.id, names.CURE: remedy.cure, names.CHANGE: format_cure(remedy)}
        case.herald.span(case.incident, names.HEAL_SPAN, now, attributes, links(alarm))
        if remedy.cure in OUTSIDE:
            case.herald.call("apply", case.incident, treatment)
        self._begin(case, counts)
        case.herald.changes.memory[TRIALS + treatment.id] = counts
        return treatment

    def resume(self, case: OpenIncident, treatment: AppliedCure, counts: Counts, now: float) -> None:
        """Spans may have been lost while no supervisor was at work, and their runs would be overdue, and so bad.

        Every run of that time is left out, however it went, so that those which really hung are not hidden.
        """
        if (absence := now - max(counts.saved_at, treatment.started_at)) > _ABSENCE:
            counts.saved_at = now
            counts.void_until = now + _BACKLOG
            case.herald.changes.memory[TRIALS + treatment.id] = counts
            if treatment.judgement.verdict is None:
                case.change_treatment(treatment, deadline=treatment.deadline + absence + _BACKLOG)
        self._begin(case, counts)

    def _begin(self, case: OpenIncident, counts: Counts) -> None:
        case.trials[counts.lease_id] = Trial(case.key, counts, self._traffic, self._lag)

    def review(self, case: OpenIncident, now: float, *, can_see: bool) -> None:
        """Judge each cure in force. Without evidence, only deadlines and lifetimes move."""
        for lease_id in [treatment.id for treatment in case.incident.in_force]:
            if now >= _treatment(case, lease_id).expires_at:
                self._run_out(case, _treatment(case, lease_id), now)
                continue
            self._judge(case, _treatment(case, lease_id), now, can_see)
            if lease_id in case.trials and can_see:
                self._renew(case, _treatment(case, lease_id), now)

    def end(
        self, case: OpenIncident, treatment: AppliedCure, because: str, summary: str, now: float, by: str = "reknit"
    ) -> None:
        trial = case.trials.pop(treatment.id)
        finding = treatment.judgement.verdict, treatment.judgement.reason
        final = judgement(treatment, trial.counts, trial.coverage(), finding)
        treatment = case.change_treatment(treatment, ended_at=now, ended_because=because, judgement=final)
        case.stage("heal", summary, now, {"lease": treatment.id}, by)
        case.herald.span(case.incident, "reknit.lift", now, {names.LEASE: treatment.id, names.CHANGE: because})
        case.herald.changes.memory[TRIALS + treatment.id] = None
        if treatment.cure in OUTSIDE:
            case.herald.call("undo", case.incident, treatment)
        self._detector.forget(case.key)
        for other in case.trials.values():  # its control was recovering under this cure
            other.counts.recovery = Cusum()

    def _judge(self, case: OpenIncident, treatment: AppliedCure, now: float, can_see: bool) -> None:
        trial = case.trials[treatment.id]
        held = treatment.judgement.verdict
        counts = trial.counts
        if counts.began is None and not self._undelivered(apply_id(treatment)):
            counts.began = now
        if can_see:
            trial.advance(now)
        coverage = trial.coverage()
        verdict, reason = judge(case.incident, treatment, counts, coverage, now)
        if not can_see:
            verdict = None
            reason = "The evidence source is not answering."
        if verdict is None and now >= treatment.deadline and not _passing(treatment, counts, now):
            verdict = "inconclusive"
        if verdict not in _NEXT[held]:
            verdict = None
            reason = treatment.judgement.reason if held else reason
        if verdict or now >= counts.saved_at + (_SAVE_EVERY if held is None else 5 * _SAVE_EVERY):
            counts.saved_at = now
            counts.resume_from = trial.oldest_wait() or now
            case.herald.changes.memory[TRIALS + treatment.id] = counts
            current = judgement(treatment, counts, coverage, (verdict or held, reason))
            treatment = case.change_treatment(treatment, judgement=current)
        if verdict:
            self._act_on(case, treatment, verdict, now)
        elif held and counts.recovery.score >= RECOVERED:
            self._lift(case, treatment, now)
        elif treatment.holdout > CONTROL and _holdout_has_cost_enough(counts):
            case.change_treatment(treatment, holdout=CONTROL)

    def _record(self, case: OpenIncident, treatment: AppliedCure, now: float) -> AppliedCure:
        found = treatment.judgement
        treatment = case.change_treatment(treatment, verdict_at=now, holdout=min(treatment.holdout, CONTROL))
        case.change(state="treating", cure=treatment.cure, verdict=found.verdict, verdict_at=now)
        case.stage("verify", f"{found.verdict}: {found.reason}", now, {"lease": treatment.id, "judgement": found})
        attributes = {names.LEASE: treatment.id, names.CURE: treatment.cure, names.VERDICT: found.verdict}
        case.herald.span(case.incident, "reknit.verify", now, attributes)
        return treatment

    def _act_on(self, case: OpenIncident, treatment: AppliedCure, verdict: Verdict, now: float) -> None:
        treatment = self._record(case, treatment, now)
        counts = case.trials[treatment.id].counts
        found = treatment.judgement
        counts.judged = True
        told = f"{treatment.cure}: {verdict}. {found.reason}"
        match verdict:
            case "healed":
                counts.worked_around = (counts.served.caused.treated.value or 0) > counts.limit
                if treatment.cure in ("switch_model", "trim_context") and counts.usual_score is None:
                    case.notify(f"{told} Quality was not measured: check the answers.", now)
                elif case.incident.paged_at is not None:
                    case.notify(told, now)
                else:
                    case.stage("report", f"Nobody was paged. {treatment.cure} is watched for as long as it lasts.", now)
            case "self_resolved":
                self._lift(case, treatment, now)
            case "failed" | "harmful":
                self.end(case, treatment, REVERTED, f"Reverted {treatment.cure}.", now)
                if verdict == "harmful":
                    case.escalate(f"{treatment.cure} did harm", now)
                    case.page(f"{told} It has been reverted.", now)
                elif not self.decide(case, self.current_alarm(case), now) and case.incident.in_force:
                    case.page(f"{told} It has been reverted.", now)
            case "improved" if (found.treated.share or 0) > counts.limit:
                if not self.decide(case, self.current_alarm(case), now):
                    case.page(f"{told} It stays in force.", now, "warning")
            case _:
                case.page(f"{told} It stays in force.", now, "warning")

    def current_alarm(self, case: OpenIncident) -> Alarm:
        """The runs since the fault began, for a decision that no fresh alarm prompted."""
        onset = case.incident.onset
        runs = tuple(run for run in self._traffic.recent if (run.finished_at or 0) >= onset and case.key in run.tallies)
        return Alarm.over(runs, case.key, self._traffic.measures[case.key.measure], onset)

    def _lift(self, case: OpenIncident, treatment: AppliedCure, now: float) -> None:
        gone_since = case.trials[treatment.id].counts.recovery.since
        if treatment.judgement.verdict == "self_resolved" or gone_since < treatment.started_at + _SHORT_FAULT:
            treatment = case.change_treatment(treatment, charged=False)
        self.end(case, treatment, LIFTED, f"Lifted {treatment.cure}: runs that go without it are well.", now)
        if not case.incident.in_force:
            case.begin_probation(gone_since, now)

    def _prescribe(
        self, case: OpenIncident, remedy: CureSpec, alarm: Alarm, randomise: bool, now: float
    ) -> tuple[AppliedCure, Counts]:
        rules = self._situation(now).rules.policy
        holdout = rules.holdout * randomise
        longest = rules.max_cure_time
        return prescribe(
            remedy, case.incident, alarm, self._traffic, holdout=holdout, longest=longest, lag=self._lag, now=now
        )

    def retry(self, case: OpenIncident, alarm: Alarm, now: float) -> None:
        """A cure that healed has stopped being enough, so its verdict no longer stands."""
        treatment = case.incident.in_force[-1]
        old = case.trials[treatment.id].counts
        remedy = CureSpec(cure=treatment.cure, params=treatment.params)
        case.note_alarm(alarm, now, f"Again, under {treatment.cure}, which goes back on trial. ")
        fresh, counts = self._prescribe(case, remedy, alarm, bool(treatment.holdout), now)
        counts.lease_id = treatment.id
        counts.began = now
        counts.done_seq = old.done_seq
        counts.saved_at = old.saved_at
        self._begin(case, counts)
        case.herald.changes.memory[TRIALS + treatment.id] = counts
        case.change_treatment(
            treatment, holdout=fresh.holdout, deadline=fresh.deadline, judgement=fresh.judgement, verdict_at=None
        )
        case.change(state="verifying", verdict=None, verdict_at=None)

    def _renew(self, case: OpenIncident, treatment: AppliedCure, now: float) -> None:
        if treatment.expires_at - now > min(30.0, treatment.seconds / 3):
            return
        situation = self._situation(now)
        waiting = treatment.judgement.verdict is None
        if not waiting and case.last_seen < now - treatment.seconds / 2:
            return  # no traffic, so nothing says that the fault is still there
        if not waiting and case.incident.failure == SILENCE and not case.incident.relapses:
            return  # the service is back, and a restart is nothing to keep up
        last_moment = treatment.started_at + situation.rules.policy.max_cure_time
        until = min(treatment.expires_at + treatment.seconds, last_moment)
        remedy = CureSpec(cure=treatment.cure, params=treatment.params)
        permitted = treatment.by != "reknit" or policy.is_live(remedy, case.incident, situation)
        if until <= treatment.expires_at or not permitted:
            return
        treatment = case.change_treatment(treatment, expires_at=until, renewals=treatment.renewals + 1)
        why = "its trial goes on" if waiting else "nothing shows that the fault has gone"
        renewed = f"Renewed {treatment.cure}, since {why}."
        if until == last_moment:
            case.page(f"{renewed} It reaches the policy's cap in {format_duration(until - now)}, and then ends.", now)
        elif treatment.renewals.bit_count() == 1:  # ever more rarely
            case.notify(f"{renewed} The cause still needs a person.", now)

    def _run_out(self, case: OpenIncident, treatment: AppliedCure, now: float) -> None:
        undecided = treatment.judgement.verdict is None
        if undecided:
            reason = f"The lease ran out first. {treatment.judgement.reason}".strip()
            found = replace(treatment.judgement, verdict="inconclusive", reason=reason)
            treatment = self._record(case, case.change_treatment(treatment, judgement=found), now)
        capped = treatment.expires_at >= treatment.started_at + self._situation(now).rules.policy.max_cure_time
        self.end(case, treatment, CAPPED if capped else RAN_OUT, f"The lease on {treatment.cure} ran out.", now)
        if capped:
            case.escalate(f"{treatment.cure} {CAPPED}", now)
        elif not case.incident.in_force:
            case.begin_probation(None, now)
        if undecided:
            case.page(f"{treatment.cure}: inconclusive. {treatment.judgement.reason}", now, "warning")


def format_cure(remedy: CureSpec) -> str:
    """A cure in words, without the addresses of outside actions, which can hold secrets."""
    changes = []
    for name, value in remedy.params.items() if remedy.cure not in OUTSIDE else ():
        if isinstance(value, dict):
            changes += [f"{key} → {item}" for key, item in value.items()]
        elif value is not None:
            changes.append(f"{name} {value:g}")
    return f"{remedy.cure} ({', '.join(changes)})" if changes else remedy.cure


def _passing(treatment: AppliedCure, counts: Counts, now: float) -> bool:
    """The holdout looks well and units still come: that is worth as long again before anyone is woken."""
    allowed = treatment.deadline - treatment.started_at
    held = counts.holdout.share
    arriving = counts.last_unit_at > now - allowed / 4
    return arriving and held.total < counts.limit * held.count and now < treatment.deadline + allowed


def _holdout_has_cost_enough(counts: Counts) -> bool:
    return counts.holdout.share.total >= (_BAD_HELD_OUT_IF_HARM if harm_suspected(counts) else _BAD_HELD_OUT)


def _treatment(case: OpenIncident, lease_id: str) -> AppliedCure:
    return next(treatment for treatment in case.incident.treatments if treatment.id == lease_id)
