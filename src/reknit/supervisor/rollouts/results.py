"""A rollout's figures, as they are stored and shown."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final, Literal

from reknit.common.time import format_duration
from reknit.store.rollouts import OutcomeResult, Rollout, RolloutPoint
from reknit.supervisor.rollouts import verdict, wording
from reknit.supervisor.rollouts.counts import EARLY_SCORE, EMPTY_RESULTS, GOAL_PRICES, UNSCORED, RolloutCounts
from reknit.supervisor.trials.comparison import PriceName
from reknit.supervisor.trials.wording import checks

_MAX_POINTS: Final = 120
_POINT_EVERY: Final = 2.0  # seconds, at first
_OWN_RATE: Final = 30  # units, from which the rollout's own traffic gives its pace
_DAY: Final = 86400.0
_WORST_LOSS: Final = 1.0  # which the next session may have, though all so far went well
_PRICE_NAMES: Final[dict[PriceName, str]] = {"seconds": "a run's time", "usd": "a run's cost"}


def with_figures(rollout: Rollout, counts: RolloutCounts, now: float) -> Rollout:
    """A rollout's record with its trial's latest figures."""
    outcomes = (*_loss_results(counts), *_price_results(counts))
    saving, low, high = wording.monthly_saving(counts) or (None, None, None)
    checked, unchecked = _checks(counts) if counts.units else ((), ())
    is_running = rollout.state == "running" and rollout.verdict is None
    units = verdict.units_left(counts, rollout.share if rollout.randomised else verdict.EVEN_SHARE)
    if not rollout.randomised:  # its split stays as uneven as it is
        units = round(units / max(0.04, 4 * rollout.share * (1 - rollout.share) if rollout.share else 0.36))
    rollout = replace(
        rollout,
        new_runs=counts.new_runs,
        control_runs=counts.control_runs,
        sessions_left=units if is_running else None,
        seconds_left=_seconds_for(units, counts, now) if is_running else None,
        outcomes=outcomes,
        monthly_saving_usd=saving,
        monthly_saving_low=low,
        monthly_saving_high=high,
        checked=checked,
        unchecked=unchecked,
    )
    return replace(rollout, notes=tuple(_notes(rollout, counts, now)), points=_points(rollout, now))


def _seconds_for(units: int, counts: RolloutCounts, now: float) -> float | None:
    """None if there is no traffic to go by, or if all that is left is the goal, whose size nobody knows yet."""
    wait = counts.window + (counts.score_timeout if counts.usual_score else 0.0)
    counting = now - (counts.began or now) - wait
    rate = counts.units / counting if counts.units >= _OWN_RATE and counting > 0 else counts.first_unit_rate
    return units / rate + max(0.0, -counting) if rate and units else None


def _loss_results(counts: RolloutCounts) -> Iterator[OutcomeResult]:
    harmed = verdict.harmed_outcome(counts)
    tests = counts.required_tests() | counts.tests
    if harmed and harmed[0].startswith(EARLY_SCORE):  # it is shown as the score itself
        score = harmed[0].removeprefix(EARLY_SCORE)
        tests[score] = tests[harmed[0]]
        harmed = score, harmed[1]
    for name, test in tests.items():
        if name.startswith(EARLY_SCORE):
            continue
        if name == EMPTY_RESULTS and not counts.results_read and not test.difference.holdout.total:
            continue
        if name == UNSCORED and not test.difference.pooled.total:
            continue
        is_harmed = harmed is not None and harmed[0] == name
        difference = harmed[1].difference if harmed and is_harmed else test.difference
        result = OutcomeResult(
            name=wording.outcome_name(name),
            unit="share",
            new=_share_of(difference.treated.value),
            control=_share_of(difference.holdout.value),
            new_count=difference.treated.count,
            control_count=difference.holdout.count,
        )
        if not difference.fewest:
            yield result
            continue
        # Losses become shares that went well, and the interval leaves out what a bet has excluded.
        least_loss, most_loss = difference.interval(_WORST_LOSS)
        finding: Literal["no_worse", "worse", "better"] | None = None
        if is_harmed:
            finding = "worse"
            least_loss = max(least_loss, min(0.0, difference.value))
        elif test.is_no_worse(counts.margin):
            is_better = name == counts.goal and counts.score_gain.is_better and difference.value < 0
            finding = "better" if is_better else "no_worse"
            most_loss = min(most_loss, 0.0 if is_better else counts.margin)
        low = max(-1.0, -most_loss)
        high = min(1.0, -least_loss)
        yield replace(result, difference=0.0 - difference.value, low=low, high=high, finding=finding)


def _share_of(loss: float | None) -> float | None:
    return None if loss is None else 1 - loss


def _price_results(counts: RolloutCounts) -> Iterator[OutcomeResult]:
    for name, test in counts.price_tests.items():
        difference = test.difference
        result = OutcomeResult(
            name=_PRICE_NAMES[name],
            unit=name,
            new=difference.treated.value,
            control=difference.holdout.value,
            new_count=difference.treated.count,
            control_count=difference.holdout.count,
        )
        if not difference.fewest:
            yield result
            continue
        low, high = difference.interval(test.usual)
        if test.is_better:
            result = replace(result, finding="better")
            high = min(high, 0.0)
        yield replace(result, difference=difference.value, low=low, high=high)


def _checks(counts: RolloutCounts) -> tuple[tuple[str, ...], tuple[str, ...]]:
    required = counts.required_scores()
    checked, unchecked = checks(counts)
    if counts.usual_score and not counts.required_tests()[counts.usual_score].difference.fewest:
        unchecked = (*unchecked, checked[-1])
        checked = checked[:-1]
    others = [name for name in dict.fromkeys([*counts.scores(), *counts.known_scores]) if name != counts.usual_score]
    seen = [name for name in others if name in required and name in counts.tests]
    rare = (f"the score {name}, which too few runs get" for name in others if name not in seen)
    return (*checked, *(f"the score {name}" for name in seen)), (*unchecked, *rare)


def _notes(rollout: Rollout, counts: RolloutCounts, now: float) -> Iterator[str]:
    """What the verdict's own words do not say, or do not say yet."""
    if not rollout.randomised and wording.NOT_RANDOMISED not in rollout.reason:
        yield wording.NOT_RANDOMISED
    if not counts.required_scores() and not counts.awaits_judge and wording.NOT_GRADED not in rollout.reason:
        yield wording.NOT_GRADED
    if counts.awaits_judge and counts.units >= _OWN_RATE:
        yield "The judge has given no score. It runs in the agent, so its code must call reknit.judge on each answer."
    if rollout.seconds_left and now + rollout.seconds_left > rollout.deadline:
        yield "At today's traffic, time will run out first. A wider --margin or a longer --for would help."
    cost = counts.price_tests["usd"].difference
    if cost.holdout.count >= _OWN_RATE and not cost.treated.count and counts.new_runs:
        yield "The new side's cost is unknown. Give its model's price to the guard, as `prices`."
    if rollout.monthly_saving_usd is not None and counts.traffic.seconds < _DAY:
        yield f"The saving rests on {format_duration(counts.traffic.seconds)} of traffic, not on a whole day's."
    began_with_few = counts.had_fixed_sessions and counts.units < _OWN_RATE
    if rollout.verdict is None and (began_with_few or counts.concerned.total >= 20 * max(counts.units, _OWN_RATE)):
        yield "Few of its runs begin a new session. A session never changes side, so only new ones are evidence."
    if rollout.goal in GOAL_PRICES and rollout.verdict is None and not rollout.sessions_left:
        yield f"Only the goal is left to show. The smaller the gain in {rollout.goal}, the longer that takes."


def _points(rollout: Rollout, now: float) -> tuple[RolloutPoint, ...]:
    """The points so far, and perhaps one more. They are thinned as the rollout ages, and stay evenly spread."""
    points = rollout.points
    every = max(_POINT_EVERY, 2 * (now - rollout.started_at) / _MAX_POINTS)
    is_due = not points or now >= points[-1].at + every or now in (rollout.verdict_at, rollout.ended_at)
    if not is_due or not rollout.new_runs + rollout.control_runs or (points and points[-1].at == now):
        return points
    if len(points) >= _MAX_POINTS:
        points = points[::2]
    means = {outcome.name: (outcome.new, outcome.control) for outcome in rollout.outcomes}
    return (*points, RolloutPoint(at=now, share=rollout.share, means=means))
