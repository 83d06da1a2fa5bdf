"""From a trial's counts to a verdict. docs/verdicts.md states these rules in words."""

from math import log
from typing import Final

from reknit.common.figures import percent
from reknit.measures.modes import is_absence
from reknit.measures.stats import Mean, wilson
from reknit.store.incidents import AppliedCure, Incident, Verdict
from reknit.supervisor.detection.runs import SUCCESS
from reknit.supervisor.trials import wording
from reknit.supervisor.trials.comparison import SERVED
from reknit.supervisor.trials.counts import Counts, Reading
from reknit.supervisor.trials.outcomes import MARGINS, NEAR, Outcome, Price
from reknit.supervisor.trials.trial import Coverage

# Each is the inverse of a chance of being wrong.
PROOF: Final = 400  # for what a verdict claims about the cure
_LIKELY: Final = 100  # for `improved` and `failed`, which claim no success
SUPPORT: Final = 20  # for what must hold besides
_CORROBORATION: Final = 10  # for what only sharpens another test
RECOVERED_ON_TRIAL: Final = log(100)
RECOVERED: Final = log(1000)  # this is monitored for hours, so it takes more
_DECLINED: Final = log(1e8)  # and this for as long, on every treated unit
_SPARED: Final = 8

_LOWER: Final = 0.7  # `improved` is at least 30% lower
_CHEAPER: Final = 0.95  # of the price without the cure
_NOISY: Final = 0.08  # a healthy loss from which the nearer margin would take hundreds of units to exclude
_FEWER_TOOLS: Final = 0.3  # a rise in the runs that use no tool, from which the agent may not be doing its work
_NAME_DROP: Final = 0.4  # in one run name's users served, which no `healed` may hide,
_NAME_DROP_SINCE: Final = 0.5  # and which puts one back on trial; the gap keeps it from going to and fro
_OUTSIDE_GRACE: Final = 60.0  # a restart or a deploy needs time to work
_ENOUGH_REPLIES: Final = 10
_ENOUGH_HELD_OUT: Final = 12  # units, to say that the treated side is no better
_ENOUGH_TO_CLEAR: Final = 30  # held-out units, after which a gap between the sides needs evidence to count

Finding = tuple[Verdict | None, str]


def judge(incident: Incident, applied: AppliedCure, counts: Counts, coverage: Coverage, now: float) -> Finding:
    """The verdict that the counts support, or else what is still missing."""
    return _Rules(incident, applied, counts, coverage, now).finding()


def harm_suspected(counts: Counts) -> bool:
    """Whether treated units seem to end worse: too soon for a verdict, but reason to keep the holdout."""
    for _, outcome in counts.named_outcomes():
        sides = outcome.against_holdout
        controls = [mean for mean in (sides.holdout.value, outcome.control.value) if mean is not None]
        if sides.holdout.count and (sides.treated.value or 0.0) - min(controls) > NEAR:
            return True
    return False


def has_declined(counts: Counts) -> bool:
    """Whether treated users have begun to go unserved in a new way since the verdict, and the holdout's have not."""
    return counts.decline.score >= _DECLINED and (counts.spared >= _SPARED or not counts.full_holdout)


def has_left_name_unserved(counts: Counts) -> bool:
    """Whether the runs of some name, too rare to show before the verdict, have turned out not to be served."""
    return counts.unserved_name(_NAME_DROP_SINCE) is not None


def _was_hurt(outcome: Outcome) -> bool:
    """Whether the fault itself took an outcome far from its healthy level."""
    return (outcome.control.value or 0.0) >= (outcome.level.value or 0.0) + MARGINS[-1]


def _serves_more(outcome: Outcome) -> bool:
    """Whether the fault hurt an outcome and the treated side is spared. A second fault would hurt both sides."""
    treated = outcome.against_holdout.treated.value or 0.0
    return _was_hurt(outcome) and (outcome.control.value or 0.0) >= treated + NEAR


def _has_held(outcome: Outcome) -> bool:
    """Whether the treated side is shown to be near the healthy level.

    Where the fault had left the outcome alone, any drop would leave users worse off, so the margin is the nearer one.
    """
    is_wide = _was_hurt(outcome) or (outcome.level.value or 0.0) >= _NOISY
    allowed = MARGINS[-1] if is_wide else NEAR
    is_shown = outcome.margin(SUPPORT) is not None and (outcome.margin(_CORROBORATION) or 1.0) <= allowed
    return is_shown and (outcome.drop.value or 0.0) <= allowed / 2


def _looks_worse(outcome: Outcome) -> bool:
    """Whether the treated side's loss is over the control's, by more than its own standard error."""
    sides = outcome.against_holdout
    if not outcome.control.count:
        return False
    control = max(outcome.control.value or 0.0, sides.holdout.value or 0.0)
    return wilson(sides.treated.total, sides.treated.count, z=1.0)[0] > control


class _Rules:
    def __init__(
        self, incident: Incident, applied: AppliedCure, counts: Counts, coverage: Coverage, now: float
    ) -> None:
        self.incident = incident
        self.applied = applied
        self.before = incident.before_cure(applied)
        self.counts = counts
        self.coverage = coverage
        self.now = now
        self.randomised = applied.judgement.design == "holdout"
        self.has_acted = counts.acted >= 3 or not counts.guarded
        self.late = now >= applied.deadline
        self.settled = counts.guarded or now >= (counts.began or now) + _OUTSIDE_GRACE

    def finding(self) -> Finding:
        counts = self.counts
        if harm := self.harm():
            return "harmful", harm
        if counts.began is None:
            return None, "The action has not been delivered."
        if (why := self.why_unseen()) and max(counts.ignored.total, counts.refused.total) >= _ENOUGH_REPLIES:
            return "failed", f"The cure did not happen: {why}."
        found: Finding | None = None
        if self.cured(counts.served):
            found = self.healed_unless(f"{self.figures(counts.served)}, under the limit of {percent(counts.limit)}")
            if found[0]:
                return found
        if counts.recovery.score >= RECOVERED_ON_TRIAL:
            witness = "The holdout recovered too" if self.randomised else "The cure has had nothing to do"
            return "self_resolved", f"{witness}, so the fault passed by itself."
        stopped = (counts.served.caused.treated.value or 0) - (counts.waste.caused.treated.value or 0)
        if stopped <= counts.limit / 2 and self.settled and (moved := self.moved()):
            return moved
        if found:
            return found
        if self.cured(counts.waste) and (counts.treated.share.value or 0) > counts.limit / 2:
            return self.stopped_waste()
        return self.still_failing()

    def harm(self) -> str | None:
        """How the cure has left users worse off, if it is shown to have."""
        for name, outcome in self.counts.named_outcomes():
            if outcome.against_holdout.bet.evidence >= PROOF or self.has_dropped(name, outcome):
                return wording.harm(name, outcome, self.counts)
        return None

    def has_dropped(self, name: str, outcome: Outcome) -> bool:
        """Whether the treated side is proved far worse than it was, by the cure's doing. This shows harm sooner."""
        if not self.randomised:
            # With no holdout, only a drop over the cure's whole time tells it from a second fault.
            treated = outcome.against_holdout.treated.value or 0.0
            if treated < (outcome.control.value or 0.0) + MARGINS[-1]:
                return False
            if outcome.against_before.evidence >= PROOF:
                return True
        return outcome.dropped.evidence >= PROOF and _looks_worse(outcome) and self.is_to_blame(name, outcome)

    def is_to_blame(self, name: str, outcome: Outcome) -> bool:
        """Whether a drop is the cure's, rather than a second fault's or the first one's growing."""
        # A healed cure stands for hours and meets every later fault, so weak evidence would in the end blame it.
        needed = _LIKELY if self.applied.judgement.verdict == "healed" else _CORROBORATION
        if outcome.against_holdout.bet.evidence >= needed:
            return True
        return name == SERVED and self.brought_new_failures(needed)

    def brought_new_failures(self, evidence: float) -> bool:
        """Whether users go unserved under the cure in ways that they did not under the fault."""
        new = self.counts.new_failures
        if self.randomised:
            return new.against_holdout.bet.evidence >= evidence and new.dropped.evidence >= SUPPORT
        is_throughout = (new.drop.value or 0.0) >= MARGINS[-1]
        return self.settled and not self.counts.stops_runs and is_throughout and new.dropped.evidence >= PROOF

    def why_unseen(self) -> str | None:
        """What shows that the cure is not happening: providers refuse it, or the first model still answers.

        Another deployment of the same model replies in the same name. A holdout can prove that such a switch mended
        errors or slowness, but not cost, which is worked out from the name.
        """
        counts = self.counts
        if (counts.refused.value or 0) > 0.5:
            return wording.refused(counts)
        is_ignored = self.applied.kind.changes_model and (counts.ignored.value or 0) > 0.5
        return wording.ignored(counts) if is_ignored and (not self.randomised or counts.aim == "usd") else None

    def cured(self, measured: Reading) -> bool:
        """Under the limit, and because of the cure."""
        if self.randomised:
            return measured.under.bold_evidence >= SUPPORT and measured.caused.bet.bold_evidence >= PROOF
        was_failing = (self.before.share or 0) > self.counts.limit
        return was_failing and self.has_acted and measured.under.bold_evidence >= PROOF

    def figures(self, measured: Reading) -> str:
        treated = measured.caused.treated
        if self.randomised:
            other = f"{percent(measured.caused.holdout.value or 0)} of {measured.caused.holdout.count} held out"
        elif is_absence(self.incident.failure):
            other = "silence before"
        else:
            other = f"{percent(self.before.share or 0)} before"
        return f"{percent(treated.value or 0)} bad in {treated.count} treated {self.counts.noun} against {other}"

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
        if name := counts.unserved_name(_NAME_DROP):
            return "improved", f"{shown}. {wording.unserved_name(name, counts)}"
        if counts.usual_score is None and (counts.without_tools.drop.value or 0.0) >= _FEWER_TOOLS:
            is_sure = counts.without_tools.dropped.evidence >= _LIKELY
            return "contained" if is_sure else None, f"{shown}. {wording.without_tools(counts)}"
        if doubt := self.doubt():
            return None, f"{shown}, but {doubt}."
        return "healed", " ".join([f"{shown}.", *wording.what_users_got(counts)])

    def doubt(self) -> str | None:
        """What stands between a cured measure and `healed`."""
        counts = self.counts
        if counts.lopsided.evidence >= PROOF:
            return f"far fewer treated {self.counts.noun} are starting than the split assigns"
        if why := self.why_unseen():
            return why
        if counts.has_endings and not (_has_held(counts.by_signs) and _has_held(counts.users_served)):
            return "users are not shown to be served as well as in healthy times"
        if max(self.coverage.drop_by_run, self.coverage.drop_by_session) >= MARGINS[-1]:
            return "counted run by run, or session by session, users are not served as well as in healthy times"
        if counts.usual_score and not _has_held(counts.outcomes.get(counts.usual_score) or Outcome()):
            return f"the score {counts.usual_score} is not shown to have held"
        for name, outcome in counts.outcomes.items():
            if name != SUCCESS and outcome.drop.count >= 5 and (outcome.drop.value or 0) >= MARGINS[-1]:
                return f"the score {name} is not shown to have held"
        is_building = any(one.against_holdout.bet.evidence >= _CORROBORATION for _, one in counts.named_outcomes())
        if harm_suspected(counts) and (counts.holdout.share.count < _ENOUGH_TO_CLEAR or is_building):
            return "treated runs may be ending worse than the holdout's"
        price = self.price_to_lower()
        if price and counts.aim and not _is_lower(price):
            return f"a whole run is not shown to be {wording.LOWER[counts.aim]}"
        return None

    def price_to_lower(self) -> Price | None:
        """A run's time or cost, if the fault is about that, unless the cure serves users whom the fault did not."""
        counts = self.counts
        if counts.aim is None or not counts.has_endings or counts.stops_runs or _serves_more(counts.by_signs):
            return None
        return counts.prices[counts.aim]

    def moved(self) -> Finding | None:
        """The verdict on a cure that has moved the failure: to another sign, or into a run's time or cost."""
        counts = self.counts
        price = self.price_to_lower()
        if price and counts.aim and _is_no_lower(price, late=self.late):
            return "failed", wording.no_lower(counts.aim, price)
        outcome = counts.users_served
        if outcome.dropped.evidence < _LIKELY or outcome.drop_lately < NEAR:
            return None
        if not (self.brought_new_failures(_LIKELY) or (self.late and not self.coverage.other_faults)):
            return None
        treated = outcome.against_holdout.treated
        control = outcome.control
        shown = wording.shortfall(outcome, counts)
        if _is_much_lower(treated, control):
            return "improved", f"{shown} That is better than without the cure, but not near the healthy level."
        is_no_better = wilson(treated.total, treated.count, z=1.0)[0] > _LOWER * (control.value or 0)
        if self.late or (is_no_better and outcome.against_holdout.holdout.count >= _ENOUGH_HELD_OUT * self.randomised):
            return "failed", f"{shown} The failure has moved, and users are not shown to be much better off."
        return None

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
            return None, "No treated run has been measured."
        shown = self.figures(waste)
        if not (self.settled and waste.lately > counts.limit and waste.over.evidence >= (SUPPORT if late else _LIKELY)):
            return None, f"{shown}, which is too little evidence."
        other = waste.caused.holdout
        total, units = (other.total, other.count) if self.randomised else (self.before.bad, self.before.units)
        if units and treated.total / treated.count <= _LOWER * total / units:
            # The units that set off an alarm overstate the fault, and these intervals are looked at often.
            lower = wilson(treated.total, treated.count, z=2.6)[1] < wilson(total, units, z=2.6)[0]
            improved = waste.caused.bet.evidence >= _LIKELY if self.randomised else lower and self.has_acted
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


def _is_much_lower(treated: Mean, control: Mean) -> bool:
    """At least 30% lower, with intervals that do not overlap."""
    apart = wilson(treated.total, treated.count)[1] < wilson(control.total, control.count)[0]
    return apart and (treated.value or 0) <= _LOWER * (control.value or 0)


def _is_lower(price: Price) -> bool:
    """A bet sees a capped price, so the plain means must agree with it."""
    is_shown = max(price.lower.bet.bold_evidence, price.recovered.bold_evidence) >= SUPPORT
    return is_shown and price.ratio is not None and price.ratio < _CHEAPER


def _is_no_lower(price: Price, *, late: bool) -> bool:
    if price.ratio is None or price.ratio < _CHEAPER:
        return False
    if (price.treated.value or 0) < _CHEAPER * (price.holdout.value or 0):
        return False  # every run has become dearer since the trial began
    is_shown = price.unrecovered.evidence >= (SUPPORT if late else PROOF)
    is_compared = price.holdout.count >= _ENOUGH_HELD_OUT or price.higher.bet.evidence >= _CORROBORATION
    return is_shown and (is_compared or late or not price.higher.bet.count)
