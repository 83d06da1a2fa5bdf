"""Verify, second half: from a trial's counts to a verdict. docs/verdicts.md states these rules in words."""

from math import log
from typing import Final

from reknit.common.figures import percent
from reknit.measures.modes import is_absence
from reknit.measures.stats import wilson
from reknit.store.incidents import AppliedCure, Incident, Judgement, Verdict
from reknit.supervisor.detection.runs import SUCCESS
from reknit.supervisor.trials.counts import MARGINS, Counts, Outcome, Reading
from reknit.supervisor.trials.trial import Coverage

# Each is the inverse of a chance of being wrong.
PROOF: Final = 400  # for what a verdict claims about the cure
_LIKELY: Final = 100  # for `improved` and `failed`, which claim no success
SUPPORT: Final = 20  # for what must hold besides
RECOVERED_ON_TRIAL: Final = log(100)
RECOVERED: Final = log(1000)  # this is monitored for hours, so it takes more

_LOWER: Final = 0.7  # `improved` is at least 30% lower
_OUTSIDE_GRACE: Final = 60.0  # a restart or a deploy needs time to work

Finding = tuple[Verdict | None, str]


def judge(incident: Incident, applied: AppliedCure, counts: Counts, coverage: Coverage, now: float) -> Finding:
    """The verdict that the counts support, or else what is still missing."""
    for name, outcome in counts.outcomes.items():
        if max(outcome.against_holdout.bet.evidence, outcome.against_before.evidence) >= PROOF:
            return "harmful", _harm(name, outcome, applied)
    if counts.began is None:
        return None, "The action has not been delivered."
    rules = _Rules(incident, applied, counts, coverage, now)
    if rules.cured(counts.served):
        return rules.healed_unless(f"{rules.figures(counts.served)}, under the limit of {percent(counts.limit)}")
    if counts.recovery.score >= RECOVERED_ON_TRIAL:
        witness = "The holdout recovered too" if rules.randomised else "The cure has had nothing to do"
        return "self_resolved", f"{witness}, so the fault passed by itself."
    if rules.cured(counts.waste) and (counts.treated.share.value or 0) > counts.limit / 2:
        return rules.stopped_waste()
    return rules.still_failing()


def harm_suspected(counts: Counts) -> bool:
    """Whether treated units seem to end worse: too soon for a verdict, but reason to keep the holdout."""
    sides = ((one.against_holdout.treated.value, one.against_holdout.holdout.value) for one in counts.outcomes.values())
    return any(treated is not None and held is not None and treated - held > 0.1 for treated, held in sides)


def judgement(applied: AppliedCure, counts: Counts, coverage: Coverage, finding: Finding) -> Judgement:
    """A finding with the trial's figures and caveats, as it is stored and shown."""
    treated = counts.treated.side()
    holdout = counts.holdout.side()
    failures = None
    usd = None
    if treated.share is not None and holdout.share is not None:
        failures = (holdout.share - treated.share) * treated.units
    if treated.cost_usd is not None and holdout.cost_usd is not None:
        usd = (holdout.cost_usd - treated.cost_usd) * counts.treated.cost.count
    notes = []
    if applied.judgement.design == "before_after":
        notes.append("Compared before with after: with no holdout, a fault that ended by itself can look cured.")
    if counts.usual_score is None:
        notes.append("Quality not measured: this service reports no scores.")
    if not counts.has_endings:
        notes.append("Run success not measured: this service reports no runs.")
    if counts.overdue:
        notes.append(f"{counts.overdue} overdue runs were counted as bad.")
    return Judgement(
        verdict=finding[0],
        reason=finding[1],
        design=applied.judgement.design,
        treated=treated,
        holdout=holdout,
        coverage=coverage.share,
        success_margin=_margin(counts.outcomes.get(SUCCESS)),
        score_margin=_margin(counts.outcomes.get(counts.usual_score)) if counts.usual_score else None,
        failures_avoided=failures,
        usd_avoided=usd,
        notes=tuple(notes),
    )


class _Rules:
    def __init__(
        self, incident: Incident, applied: AppliedCure, counts: Counts, coverage: Coverage, now: float
    ) -> None:
        self.incident = incident
        self.applied = applied
        self.counts = counts
        self.coverage = coverage
        self.now = now
        self.randomised = applied.judgement.design == "holdout"
        self.late = now >= applied.deadline

    def cured(self, measured: Reading) -> bool:
        """Under the limit, and because of the cure."""
        if self.randomised:
            return measured.under.evidence >= SUPPORT and measured.caused.bet.evidence >= PROOF
        was_failing = (self.incident.before.share or 0) > self.counts.limit
        return was_failing and measured.under.evidence >= PROOF and (self.counts.acted >= 3 or not self.counts.guarded)

    def figures(self, measured: Reading) -> str:
        treated = measured.caused.treated
        before = self.incident.before
        if self.randomised:
            other = f"{percent(measured.caused.holdout.value or 0)} of {measured.caused.holdout.count} held out"
        else:
            other = "silence before" if is_absence(self.incident.failure) else f"{percent(before.share or 0)} before"
        return f"{percent(treated.value or 0)} bad in {treated.count} treated units against {other}"

    def healed_unless(self, shown: str) -> Finding:
        counts = self.counts
        coverage = self.coverage
        if coverage.share is None:
            return None, f"{shown}, but the cure's coverage is not known yet."
        if coverage.treated_bad > counts.limit:
            return None, f"{shown}, but counted run by run the treated side is still over the limit."
        covered_bad = coverage.share * coverage.treated_bad
        if coverage.uncovered_high and covered_bad + coverage.uncovered_high > counts.limit:
            sure = covered_bad + coverage.uncovered_bad > counts.limit or self.late
            return "improved" if sure else None, (
                f"{shown}. But only {percent(coverage.share)} of runs are in agents that hold the lease, "
                "and with the rest the service is not shown to be under its limit."
            )
        if counts.lopsided.evidence >= PROOF:
            return None, f"{shown}, but far fewer treated units are starting than the split assigns."
        needed = [SUCCESS] if counts.has_endings else []
        if counts.usual_score:
            needed.append(counts.usual_score)
        for name in dict.fromkeys([*needed, *counts.outcomes]):
            outcome = counts.outcomes.get(name)
            dropped = outcome is not None and outcome.drop.count >= 5 and (outcome.drop.value or 0) >= MARGINS[-1]
            if dropped or (name in needed and _margin(outcome) is None):
                return None, f"{shown}, but {_called(name)} is not shown to have held."
        if harm_suspected(counts) and counts.holdout.share.count < 30:
            return None, f"{shown}, but treated runs may be ending worse than the holdout's."
        return "healed", f"{shown}, and outcomes have held."

    def stopped_waste(self) -> Finding:
        counts = self.counts
        if self.incident.target_kind == "tool" and not counts.stops_runs and counts.usual_score:
            # Only scores can show that the agent worked around a tool that has no fallback.
            verdict, reason = self.healed_unless("The tool is no longer called and the agent works around it")
            if verdict or not self.late:
                return verdict, reason
        if harm_suspected(counts) and not self.late:
            return None, "The waste has stopped, but treated runs may be ending worse than the holdout's."
        how = "Calls are refused with no fallback" if self.incident.target_kind == "tool" else "Runs are cut short"
        return "contained", f"{how}. That has stopped the waste, but nothing shows that users are served."

    def still_failing(self) -> Finding:
        counts = self.counts
        waste = self.counts.waste
        late = self.late
        treated = waste.caused.treated
        if not treated.count:
            if late and is_absence(self.incident.failure):
                return "failed", "The service is still silent."
            if counts.guarded and not self.coverage.share:
                return None, "No run has been seen in an agent that holds the lease."
            return None, "No treated unit has been measured."
        shown = self.figures(waste)
        settled = counts.guarded or self.now >= (counts.began or 0) + _OUTSIDE_GRACE
        if not (settled and waste.lately > counts.limit and waste.over.evidence >= (SUPPORT if late else _LIKELY)):
            return None, f"{shown}, which is too little evidence."
        other = waste.caused.holdout
        before = self.incident.before
        total, units = (other.total, other.count) if self.randomised else (before.bad, before.units)
        if units and treated.total / treated.count <= _LOWER * total / units:
            # The units that set off an alarm overstate the fault, so "before" must be beaten by its lower bound.
            lower = wilson(treated.total, treated.count)[1] < wilson(total, units)[0]
            improved = waste.caused.bet.evidence >= _LIKELY if self.randomised else lower
            if improved:
                return "improved", f"{shown}: lower, but still over the limit of {percent(counts.limit)}."
            decided = total >= 30 or treated.count >= 300
        else:
            no_lower = total >= 12 and treated.total / treated.count >= total / units
            decided = (
                no_lower or total >= 20 or wilson(treated.total, treated.count)[0] > _LOWER * wilson(total, units)[1]
            )
        if decided or late:
            return "failed", f"{shown}: not shown to be much lower, and over the limit of {percent(counts.limit)}."
        return None, f"{shown}, still over the limit."


def _margin(outcome: Outcome | None) -> float | None:
    """The smallest drop from the healthy baseline that is excluded."""
    bets = zip(MARGINS, outcome.held, strict=True) if outcome else ()
    return next((margin for margin, bet in bets if bet.evidence >= SUPPORT), None)


def _called(outcome: str) -> str:
    return "run success" if outcome == SUCCESS else f"the score {outcome}"


def _harm(name: str, outcome: Outcome, applied: AppliedCure) -> str:
    sides = outcome.against_holdout
    level = 1 - (sides.treated.value or 0)
    treated = f"The cure made {_called(name)} worse: {percent(level)} in {sides.treated.count} treated units"
    if applied.judgement.design == "holdout":
        return f"{treated} against {percent(1 - (sides.holdout.value or 0))} in {sides.holdout.count} held out."
    return f"{treated} against at least {percent(1 - outcome.before)} before it."
