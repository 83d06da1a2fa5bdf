"""What a trial has found, in sentences."""

from collections.abc import Iterator
from typing import Final

from reknit.common.figures import dollars, elapsed, percent
from reknit.supervisor.trials.comparison import SERVED, Comparison, PriceName
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.outcomes import Outcome, Price

LOWER: Final[dict[PriceName, str]] = {"seconds": "quicker", "usd": "cheaper"}
UNCHECKED: Final = "Answers were not checked: with no scores, a wrong answer that is well formed cannot be seen."
EARLY_STOPS: Final = "whether runs that ended on a call for a tool had finished their work"

_DEARER: Final = 1.25  # times the healthy price, from which a verdict states it


def what_users_got(comparison: Comparison) -> Iterator[str]:
    """The sentences of a success: users served, the price if it is higher, and what could not be seen."""
    outcome = comparison.users_served
    if outcome.level.count:
        healthy = 1 - (outcome.level.value or 0)
        served = max(0.0, healthy - (outcome.drop.value or 0))
        treated_units = f"treated {comparison.noun}"
        yield f"{percent(served)} of {treated_units} were served, against {percent(healthy)} in healthy times."
    for name, price in comparison.prices.items():
        treated = price.treated.value
        if treated and price.healthy and treated >= _DEARER * price.healthy:
            yield f"A run {_priced(name, treated)}, {treated / price.healthy:.1f} times as much as in healthy times."
    if comparison.usual_score is None:
        yield UNCHECKED


def harm(name: str, outcome: Outcome, comparison: Comparison) -> str:
    """That the treated side is worse in one outcome."""
    sides = outcome.against_holdout
    figures = f"{percent(1 - (sides.treated.value or 0))} in {sides.treated.count} treated {comparison.noun}"
    if name == SERVED:
        return (
            f"The cure left fewer users served: {figures} against {_controls(outcome)}.{commonest_reasons(comparison)}"
        )
    return f"The cure made {name} worse: {figures} against {_controls(outcome)}."


def shortfall(outcome: Outcome, comparison: Comparison) -> str:
    """That the treated side's users are served less than in healthy times."""
    treated = outcome.against_holdout.treated
    return (
        f"{percent(1 - (treated.value or 0))} of {treated.count} treated {comparison.noun} were served, against "
        f"{percent(1 - (outcome.level.value or 0))} in healthy times, {_controls(outcome)}."
        f"{commonest_reasons(comparison)}"
    )


def no_lower(name: PriceName, price: Price) -> str:
    """That a whole run is no quicker, or no cheaper."""
    return (
        f"A whole run is no {LOWER[name]}: it {_priced(name, price.treated.value or 0)} under the cure, "
        f"{price.ratio or 0:.1f} times as much as without it."
    )


def unserved_name(name: str, counts: Counts) -> str:
    """That the runs of one name are not served."""
    drop = counts.drop_by_name[name]
    return (
        f"But runs of {name} are not served: in {drop.count} treated {counts.noun}, "
        f"{100 * (drop.value or 0):.0f} points fewer were than in healthy times."
    )


def without_tools(counts: Counts) -> str:
    """That the agent has stopped using its tools."""
    outcome = counts.without_tools
    healthy = outcome.level.value or 0.0
    return (
        f"But {percent(healthy + (outcome.drop.value or 0))} of treated {counts.noun} used no tool, against "
        f"{percent(healthy)} in healthy times, and no score shows that their users were served."
    )


def ignored(counts: Counts) -> str:
    """That replies still name the model that was switched away from."""
    runs = counts.ignored
    return f"the replies in {runs.total:.0f} of {runs.count} treated runs named the first model"


def refused(counts: Counts) -> str:
    """That providers will not take the requests that the cure has changed."""
    runs = counts.refused
    return f"the provider refused the changed request in {runs.total:.0f} of {runs.count} treated runs"


def checks(comparison: Comparison) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What a verdict has looked at, and what it could not."""
    score = comparison.usual_score
    seen = {
        "failed, cancelled and overdue runs": comparison.has_endings,
        "failed calls": True,
        "empty, cut off, filtered, refused and malformed answers": comparison.answers_read > 0,
        "empty results and errors in disguise": comparison.results_read > 0,
        "a run's time and steps": comparison.has_seen("seconds"),
        "a run's cost": comparison.has_seen("usd"),
        f"whether answers are right, by the score {score}" if score else "whether answers are right": bool(score),
    }
    if comparison.early_stops_unchecked:
        seen[EARLY_STOPS] = False
    return tuple(name for name in seen if seen[name]), tuple(name for name in seen if not seen[name])


def _priced(name: PriceName, value: float) -> str:
    return f"takes {elapsed(value)}" if name == "seconds" else f"costs {dollars(value)}"


def _controls(outcome: Outcome) -> str:
    held = outcome.against_holdout.holdout
    parts = []
    if held.count:
        parts.append(f"{percent(1 - (held.value or 0))} in {held.count} held out")
    if outcome.earlier.count:
        parts.append(f"{percent(1 - (outcome.earlier.value or 0))} before the cure")
    return " and ".join(parts) or f"at least {percent(1 - outcome.before)} before the cure"


def commonest_reasons(comparison: Comparison) -> str:
    """The commonest reasons for which treated runs went unserved."""
    counts = comparison.reasons
    most = max(counts.values(), default=0.0)
    common = sorted((reason for reason in counts if counts[reason] > most / 2), key=counts.__getitem__, reverse=True)
    return f" Mostly, {' and '.join(common[:2])}." if common else ""
