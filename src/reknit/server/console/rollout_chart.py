"""One outcome of a rollout as two lines over time, placed in percent of the chart's width and height."""

from dataclasses import dataclass
from typing import Final

from reknit.common.figures import percent
from reknit.presentation.rollout_status import outcome_value
from reknit.store.rollouts import OutcomeResult, Rollout

_PADDING: Final = 0.1  # of the values' range, above and below
_LEAST_RANGE: Final = 0.1  # of a share, so that noise does not fill the chart


@dataclass(frozen=True, slots=True, kw_only=True)
class SidesChart:
    """All that the page draws."""

    outcome: OutcomeResult
    start: float
    end: float
    lines: dict[str, str]  # the points of `treated`, `holdout` and, for a share, `limit`
    ticks: list[tuple[float, str]]  # from the top
    marks: list[tuple[float, str]]  # from the left: where the share widened


def draw_sides(rollout: Rollout, outcome: OutcomeResult) -> SidesChart | None:
    """The chart of each side's mean so far. None until there are two points."""
    means = [(point.at, *point.means.get(outcome.name, (None, None))) for point in rollout.points]
    series = {
        "treated": [(at, new) for at, new, _ in means if new is not None],
        "holdout": [(at, control) for at, _, control in means if control is not None],
    }
    if max(map(len, series.values())) < 2:
        return None
    is_share = outcome.unit == "share"
    if is_share:
        series["limit"] = [(at, max(0.0, control - rollout.margin)) for at, control in series["holdout"]]
    values = [value for line in series.values() for _, value in line]
    padding = _PADDING * max(max(values) - min(values), _LEAST_RANGE if is_share else max(values))
    low = max(0.0, min(values) - padding) if is_share else 0.0
    high = min(1.0, max(values) + padding) if is_share else max(values) + padding or 1.0
    start = rollout.started_at
    end = rollout.points[-1].at

    def across(at: float) -> float:
        return round(100 * (at - start) / (end - start or 1.0), 2)

    def down(value: float) -> float:
        return round(100 * (high - value) / (high - low), 2)

    steps = zip(rollout.points, rollout.points[1:], strict=False) if rollout.randomised else ()
    return SidesChart(
        outcome=outcome,
        start=start,
        end=end,
        lines={side: " ".join(f"{across(at)},{down(value)}" for at, value in line) for side, line in series.items()},
        ticks=[(down(value), outcome_value(value, outcome.unit) or "") for value in (high, (high + low) / 2, low)],
        marks=[(across(point.at), percent(point.share)) for before, point in steps if point.share != before.share],
    )
