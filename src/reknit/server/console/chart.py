"""An incident's series as the lines of its chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

from reknit.common.figures import number, percent
from reknit.evidence.protocol import Point
from reknit.measures.modes import is_absence
from reknit.measures.stats import wilson
from reknit.presentation.change_wording import title
from reknit.server.saved_series import IncidentSeries
from reknit.store.changes import Change
from reknit.store.incidents import AppliedCure, Incident

POOL: Final = 30  # a holdout has a few events a step, whose share alone would jump between none and all
_FEWEST: Final = 4  # events before a line begins
_COVERED: Final = 0.95
_MOST_CHANGES: Final = 16  # marks across a chart


@dataclass(frozen=True, slots=True)
class ChartDot:
    """A line's value at one time, with its 95% interval."""

    time: float
    value: float
    low: float
    high: float
    bad: int
    events: int
    text: str  # for the tooltip


@dataclass(frozen=True, slots=True)
class ChartLine:
    """The measure over time, for all traffic or for one side of a trial."""

    side: Literal["all", "treated", "holdout"]
    dots: list[ChartDot]


@dataclass(frozen=True, slots=True)
class ChartMark:
    """A labelled moment, such as when the cure was applied."""

    kind: Literal["change", "detected", "cure", "verdict", "ended"]
    time: float
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Chart:
    """All that static/chart.js draws."""

    start: float
    end: float
    limit: float | None  # None when the lines are runs a minute
    limit_text: str
    lines: list[ChartLine]
    marks: list[ChartMark]

    @property
    def sides(self) -> list[str]:
        """The sides that have a line."""
        return list(dict.fromkeys(line.side for line in self.lines))


def draw(incident: Incident, treatment: AppliedCure | None, series: IncidentSeries) -> Chart:
    """The chart of an incident's series, around one of its cures."""
    marks = [ChartMark("detected", incident.opened_at, "Detected")]
    if treatment:
        marks.append(ChartMark("cure", treatment.started_at, "Cure applied"))
        if treatment.verdict_at and (verdict := treatment.judgement.verdict):
            marks.append(ChartMark("verdict", treatment.verdict_at, f"Verdict: {verdict.replace('_', ' ')}"))
        if treatment.ended_at:
            marks.append(ChartMark("ended", treatment.ended_at, "Cure ended"))
        if treatment.started_at - incident.opened_at < series.step:
            marks[:2] = [ChartMark("cure", treatment.started_at, "Detected, cure applied")]
    marks += _change_marks(incident.changes, series)
    marks.sort(key=lambda mark: mark.time)
    silence = is_absence(incident.failure)
    lines = [_rate(series)] if silence else _shares(incident, treatment, series)
    return Chart(
        start=series.start,
        end=series.end,
        limit=None if silence else incident.limit,
        limit_text=f"Limit {percent(incident.limit)}",
        lines=[line for line in lines if line.dots],
        marks=[mark for mark in marks if series.start <= mark.time <= series.end],
    )


def _change_marks(changes: Sequence[Change], series: IncidentSeries) -> list[ChartMark]:
    """One mark for the changes that fall too close to be told apart, under their release if they have one."""
    groups: list[list[Change]] = []
    for change in changes:
        if not series.start <= change.at <= series.end:
            continue
        if groups and change.at - groups[-1][0].at < (series.end - series.start) / _MOST_CHANGES:
            groups[-1].append(change)
        else:
            groups.append([change])
    return [ChartMark("change", group[0].at, title(group)) for group in groups]


def _shares(incident: Incident, treatment: AppliedCure | None, series: IncidentSeries) -> list[ChartLine]:
    if treatment is None:
        return [ChartLine("all", _pooled_apart(series.points, incident.onset, series))]
    cured_at = treatment.started_at - series.step / 2  # between two steps' starts, whatever the rounding
    after = [point for point in series.points if point.time > cured_at]
    coverage = treatment.judgement.coverage
    if series.treated and (coverage is None or coverage >= _COVERED):  # then the two sides are all the traffic
        after = [point for point in after if treatment.ended_at and point.time >= treatment.ended_at]
    before = [point for point in series.points if point.time < cured_at]
    return [
        ChartLine("all", _pooled_apart(before, incident.onset_before(treatment.started_at), series)),
        ChartLine("all", pooled(after, series)),
        ChartLine("holdout", pooled(series.holdout, series)),
        ChartLine("treated", pooled(series.treated, series)),
    ]


def _pooled_apart(points: Sequence[Point], onset: float, series: IncidentSeries) -> list[ChartDot]:
    """Pooled with the healthy events before it, a fault that was found quickly would never reach its limit."""
    healthy = [point for point in points if point.time + series.step <= onset]
    return [*pooled(healthy, series), *pooled(points[len(healthy) :], series)]


def pooled(points: Sequence[Point], series: IncidentSeries) -> list[ChartDot]:
    """At the end of each step, the share over as many of the latest steps as hold POOL events."""
    dots = []
    first = 0
    events = 0
    bad = 0
    for point in points:
        events += point.events
        bad += point.bad
        while events - points[first].events >= POOL:
            events -= points[first].events
            bad -= points[first].bad
            first += 1
        if events >= _FEWEST or point is points[-1]:
            low, high = wilson(bad, events)
            time = min(point.time + series.step, series.end)
            text = f"{percent(bad / events)} ({number(bad)} of {number(events)})"
            dots.append(ChartDot(time, bad / events, low, high, bad, events, text))
    return dots


def _rate(series: IncidentSeries) -> ChartLine:
    """A step with no point had no runs, which is the very thing to show. The last step is not over yet."""
    runs = {round((point.time - series.start) / series.step): point.events for point in series.points}
    dots = []
    for index in range(int((series.end - series.start) / series.step)):
        count = runs.get(index, 0)
        rate = 60 * count / series.step
        time = series.start + (index + 1) * series.step
        dots.append(ChartDot(time, rate, rate, rate, 0, count, f"{number(rate)} a minute"))
    return ChartLine("all", dots)
