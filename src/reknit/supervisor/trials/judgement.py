"""A trial's finding and figures, as they are stored and shown."""

from dataclasses import replace

from reknit.store.incidents import AppliedCure, Judgement
from reknit.supervisor.detection.runs import SUCCESS
from reknit.supervisor.trials import wording
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.outcomes import Outcome
from reknit.supervisor.trials.trial import Coverage
from reknit.supervisor.trials.verdict import SUPPORT, Finding


def judgement(applied: AppliedCure, counts: Counts, coverage: Coverage, finding: Finding) -> Judgement:
    """A cure's judgement with this finding and the latest figures. Its design and its "before" never change."""
    treated = counts.treated.side()
    holdout = counts.holdout.side()
    failures = None
    usd = None
    if treated.share is not None and holdout.share is not None:
        failures = (holdout.share - treated.share) * treated.units * _one_in(counts)
    if treated.cost_usd is not None and holdout.cost_usd is not None:
        usd = (holdout.cost_usd - treated.cost_usd) * counts.treated.cost.count * _one_in(counts)
    checked, unchecked = wording.checks(counts) if counts.last_unit_at else ((), ())
    return replace(
        applied.judgement,
        verdict=finding[0],
        reason=finding[1],
        treated=treated,
        holdout=holdout,
        coverage=applied.judgement.coverage if coverage.share is None else coverage.share,
        served_margin=_margin(counts.users_served),
        success_margin=_margin(counts.outcomes.get(SUCCESS)),
        score_margin=_margin(counts.outcomes.get(counts.usual_score)) if counts.usual_score else None,
        failures_avoided=failures,
        usd_avoided=usd,
        checked=checked,
        unchecked=unchecked,
        notes=_notes(applied, counts),
    )


def _one_in(counts: Counts) -> float:
    """How many treated units each one that was counted stands for."""
    return 1 + counts.unread_treated / max(1, counts.treated.share.count)


def _margin(outcome: Outcome | None) -> float | None:
    return outcome.margin(SUPPORT) if outcome else None


def _notes(applied: AppliedCure, counts: Counts) -> tuple[str, ...]:
    notes = []
    if applied.judgement.design == "before_after":
        notes.append("Compared before with after: with no holdout, a fault that ended by itself can look cured.")
    elif applied.by_run:
        notes.append("Runs took their own sides, since a few sessions carry much of the traffic.")
    if counts.unread_treated:
        notes.append(f"Measured on a sample of 1 in {_one_in(counts):,.0f}. What was avoided is an estimate for all.")
    if counts.usual_score is None:
        notes.append("Quality not measured: this service reports no scores.")
    if not counts.has_endings:
        notes.append("Run success not measured: this service reports no runs.")
    if counts.overdue:
        notes.append(f"{counts.overdue} overdue runs were counted as bad.")
    if applied.kind.changes_model and counts.ignored.total:
        notes.append(f"The switch may not be happening: {wording.ignored(counts)}.")
    if counts.refused.total:
        notes.append(f"Some runs went without the cure: {wording.refused(counts)}.")
    return tuple(notes)
