"""An incident's series as the lines of its chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

from reknit.evidence.protocol import Point
from reknit.measures.modes import is_absence
from reknit.measures.stats import wilson
from reknit.server.api.series import IncidentSeries
from reknit.store.incidents import AppliedCure, Incident

POOL: Final = 30  # a holdout has a few events a step, whose share alone would jump between none and all
_FEWEST: Final = 4  # events before a line begins
_COVERED: Final = 0.95


@dataclass(frozen=True, slots=True)
class Dot:
    time: float
    value: float
    low: float
    high: float
    bad: int
    events: int


@dataclass(frozen=True, slots=True)
class ChartLine:
    side: Literal["all", "treated", "holdout"]
    dots: list[Dot]


@dataclass(frozen=True, slots=True)
class Mark:
    kind: Literal["detected", "cure", "verdict", "ended"]
    time: float
    text: str  # our own words, never telemetry's: the chart reads tags in its labels


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture:
    start: float
    end: float
    limit: float | None  # None when the lines are runs a minute
    lines: list[ChartLine]
    marks: list[Mark]

    @property
    def sides(self) -> list[str]:
        return list(dict.fromkeys(line.side for line in self.lines))


def draw(incident: Incident, treatment: AppliedCure | None, series: IncidentSeries) -> Picture:
    marks = [Mark("detected", incident.opened_at, "Detected")]
    if treatment:
        marks.append(Mark("cure", treatment.started_at, "Cure applied"))
        if treatment.verdict_at and (verdict := treatment.judgement.verdict):
            marks.append(Mark("verdict", treatment.verdict_at, f"Verdict: {verdict.replace('_', ' ')}"))
        if treatment.ended_at:
            marks.append(Mark("ended", treatment.ended_at, "Cure ended"))
        if treatment.started_at - incident.opened_at < series.step:
            marks[:2] = [Mark("cure", treatment.started_at, "Detected, cure applied")]
    silence = is_absence(incident.failure)
    lines = [_rate(series)] if silence else _shares(treatment, series)
    return Picture(
        start=series.start,
        end=series.end,
        limit=None if silence else incident.limit,
        lines=[line for line in lines if line.dots],
        marks=[mark for mark in marks if series.start <= mark.time <= series.end],
    )


def _shares(treatment: AppliedCure | None, series: IncidentSeries) -> list[ChartLine]:
    if treatment is None:
        return [ChartLine("all", pooled(series.points, series))]
    cured_at = treatment.started_at - series.step / 2  # between two steps' starts, whatever the rounding
    after = [point for point in series.points if point.time > cured_at]
    coverage = treatment.judgement.coverage
    if series.treated and (coverage is None or coverage >= _COVERED):  # then the two sides are all the traffic
        after = [point for point in after if treatment.ended_at and point.time >= treatment.ended_at]
    return [
        ChartLine("all", pooled([point for point in series.points if point.time < cured_at], series)),
        ChartLine("all", pooled(after, series)),
        ChartLine("holdout", pooled(series.holdout, series)),
        ChartLine("treated", pooled(series.treated, series)),
    ]


def pooled(points: Sequence[Point], series: IncidentSeries) -> list[Dot]:
    """At the end of each step, the share over as many of the latest steps as hold POOL events."""
    dots = []
    first = 0
    events = 0
    bad = 0
    for point in points:
        events = events + point.events
        bad = bad + point.bad
        while events - points[first].events >= POOL:
            events = events - points[first].events
            bad = bad - points[first].bad
            first = first + 1
        if events >= _FEWEST or point is points[-1]:
            low, high = wilson(bad, events)
            dots.append(Dot(min(point.time + series.step, series.end), bad / events, low, high, bad, events))
    return dots


def _rate(series: IncidentSeries) -> ChartLine:
    """A step with no point had no runs, which is the very thing to show. The last step is not over yet."""
    runs = {round((point.time - series.start) / series.step): point.events for point in series.points}
    dots = []
    for number in range(int((series.end - series.start) / series.step)):
        rate = 60 * runs.get(number, 0) / series.step
        dots.append(Dot(series.start + (number + 1) * series.step, rate, rate, rate, 0, runs.get(number, 0)))
    return ChartLine("all", dots)
