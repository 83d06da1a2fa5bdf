"""The `Evidence` protocol, answered by SigNoz."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Final

from reknit.common.time import Clock
from reknit.config.signoz import SigNoz
from reknit.evidence.protocol import (
    HOUR,
    MINUTE,
    Batch,
    Dimension,
    EvidenceError,
    Point,
    RunDetail,
    Signals,
    Spend,
    check_steps,
)
from reknit.evidence.signoz import rows
from reknit.evidence.signoz.arrivals import AHEAD, LONGEST
from reknit.evidence.signoz.client import PAGE, TIMEOUT, Client
from reknit.evidence.signoz.collector import Collector
from reknit.evidence.signoz.feed import PollingFeed
from reknit.evidence.signoz.filters import Filter, among, attribute, both, compiled, either, named, of_service, quote
from reknit.evidence.signoz.history import read_history
from reknit.evidence.signoz.queries import COUNT, GUARD_METRIC, IN_A_RUN, RUNS, counts, metric, order, query
from reknit.evidence.signoz.sampled import SampledArrivals
from reknit.evidence.signoz.spend import read_spend
from reknit.evidence.totals import assemble
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Not, Test, all_of
from reknit.protocol import names
from reknit.protocol.records import RunSummary, Scope, Span

HISTORY: Final = 30 * 86_400  # how far back runs are looked for
_LOOK_BACK_SECONDS: Final = (900, 86_400, HISTORY)  # most questions are about what has just happened, and that is cheap
_RUNS_A_QUERY: Final = 1000
_SIGNALS_KEPT: Final = 10.0  # seconds; a console asks for the status far more often
_LOG_STEP: Final = 30
_FINEST_STEP: Final = 5
_MOST_STEPS: Final = 1500

_SCOPE: Final = (names.SERVICE, names.ENVIRONMENT)
_FROM_AN_AGENT: Final = compiled(all_of(Test(names.KIND, "exists"), Not(Test(names.KIND, "=", names.HEAL))))


class SigNozEvidence:
    """The `Evidence` in SigNoz. `beat` is the seconds between the supervisor's heartbeats, if it sends them."""

    def __init__(
        self, settings: SigNoz, clock: Clock = time.time, *, beat: float | None = None, timeout: float = TIMEOUT
    ) -> None:
        url = settings.api()
        key = settings.key()
        self.settings = settings
        self.clock = clock
        self._beat = beat
        self.collector = Collector(settings)
        self.client = Client(url, key, timeout)
        self.public_url = settings.public_url or url
        self._feeds: list[PollingFeed] = []
        self._signals: tuple[float, list[Signals]] = (float("-inf"), [])

    @property
    def feeds(self) -> list[PollingFeed]:
        """The feeds that are still being read."""
        return [feed for feed in self._feeds if not feed.closed]

    def close(self) -> None:
        """Close the feeds, the exporters and the client."""
        for feed in self.feeds:
            feed.close()
        self.collector.close()
        self.client.close()

    @property
    def lag(self) -> float:
        """The seconds that a span may take from its end to a feed."""
        return max(self.settings.lag, 2 * self.settings.poll)

    def follow(self, since: float, measures: Sequence[Measure]) -> PollingFeed:
        """A feed of what these measures need, from `since` on."""
        arrivals = SampledArrivals(self.client, measures, since, self.lag)
        limit = None if self._beat is None else self.lag + 3 * self._beat
        feed = PollingFeed(arrivals, self.clock, every=self.settings.poll, lag=self.lag, quiet_limit=limit)
        self._feeds = [*self.feeds, feed]
        return feed

    def history(self, since: float, measures: Sequence[Measure]) -> Iterator[Batch]:
        """What these measures need, from `since` up to now, and from 30 days ago at the earliest."""
        now = self.clock()
        return read_history(self.client, measures, max(since, now - HISTORY), now, self.lag)

    def record(self, spans: Sequence[Span]) -> None:
        """Send the supervisor's own spans to the collector."""
        self.collector.send_spans(spans)

    def trace_url(self, trace_id: str) -> str | None:
        """The address of a trace's page in SigNoz."""
        return f"{self.public_url}/trace/{trace_id}" if _is_trace_id(trace_id) else None

    def series(
        self, measure: Measure, scope: Scope, target: str, *, start: float, end: float, step: float, where: Test | None
    ) -> list[Point]:
        """The measure over time, in steps widened to a multiple of 5 s."""
        check_steps(start, end, step)
        if end <= start:
            return []
        narrowing = filter(None, [named(measure.target_key, target) if measure.target_key else None, where])
        chosen = both(of_service(*scope, measure.signal), compiled(all_of(*narrowing), measure.signal))
        step = ceil(max(step, (end - start) / _MOST_STEPS) / _FINEST_STEP) * _FINEST_STEP
        asked = counts(measure, chosen, stepInterval=step)
        bad, events = (lines[0].values if lines else {} for lines in self.client.lines(start, end, *asked))
        # The two are counted a moment apart, so the newest step can show a bad event that it has not counted.
        return [
            Point(time=at, events=int(count), bad=int(min(count, bad.get(at, 0))))
            for at, count in sorted(events.items())
            if count
        ]

    def runs(self, *, limit: int, service: str | None = None) -> list[RunSummary]:
        """The latest runs, newest first."""
        return self.runs_with(service is None or of_service(service), limit=limit)

    def runs_with(self, narrowing: Filter, *, limit: int, until: float | None = None) -> list[RunSummary]:
        """The latest runs that have such a span, begun no later than `until`, newest first."""
        now = self.clock()
        end = now if until is None else max(now - HISTORY, min(now, until))
        began = "min(span.timestamp)"
        where = both(IN_A_RUN, narrowing)
        newest = query("A", where, began, by=[names.RUN_ID], order=order(began, direction="desc"))
        newest["spec"]["limit"] = min(limit, PAGE)
        for back in _LOOK_BACK_SECONDS:
            (found,) = self.client.scalars(end - back, end + AHEAD if until is None else end, newest)
            if len(found) == min(limit, PAGE):
                break
        if len(found) == PAGE < limit:
            raise EvidenceError(f"SigNoz lists at most {PAGE:,} runs at once; ask for fewer.")
        spans: list[Span] = []
        with self.client.reading():
            for first in range(0, len(found), _RUNS_A_QUERY):
                some = found[first : first + _RUNS_A_QUERY]
                chosen = among(attribute(names.RUN_ID, "string"), (run_id for run_id, _ in some))
                own = compiled(Test(names.KIND, "=", names.RUN))
                asked = rows.whole("A", both(chosen, own)), rows.essentials("B", both(chosen, f"NOT ({own})"))
                since = rows.nanoseconds(some[-1][1]) / 1e9 - LONGEST
                spans += map(rows.read_span, self.client.rows(since, now + AHEAD, *asked))
            return sorted((self._linked(run) for run, _ in assemble(spans)), key=lambda run: -run.started_at)

    def run(self, run_id: str) -> RunDetail | None:
        """A run by its id or its trace's. Of a trace that holds several runs, the earliest."""
        if _is_trace_id(run_id) and (first := self._spans(both(_of_trace(run_id), IN_A_RUN), HISTORY)):
            run_id = first[0].run_id
        chosen = compiled(Test(names.RUN_ID, "=", run_id))
        now = self.clock()
        for back in _LOOK_BACK_SECONDS:
            found = assemble(self._spans(chosen, back))
            if found and found[0][0].status != "running":
                break
        if not found:
            return None
        run, spans = found[0]
        ids = {span.span_id for span in spans}
        asked = rows.whole("A", f"log.trace_id = {quote(run.trace_id)}", "logs")
        with self.client.reading():
            until = min(now, run.started_at + run.duration + LONGEST) + AHEAD
            logs = {
                repr(log): log for log in map(rows.read_log, self.client.rows(run.started_at - AHEAD, until, asked))
            }
        return RunDetail(
            run=self._linked(run),
            spans=tuple(sorted(spans, key=lambda span: (span.start, -span.duration))),
            logs=tuple(
                log for log in logs.values() if log.span_id in ids or log.attributes.get(names.RUN_ID, run.id) == run.id
            ),
        )

    def own_spans(self, trace_id: str) -> list[Span]:
        """What the supervisor recorded in an incident's trace, by start time."""
        found = self._spans(_of_trace(trace_id), HISTORY) if _is_trace_id(trace_id) else []
        return list({span.span_id: span for span in found}.values())

    def runs_begun(self, start: float, end: float) -> dict[Scope, int]:
        """How many runs left any span in this time."""
        where = both(IN_A_RUN, compiled(Test(names.RUN_NAME, "exists")))
        (found,) = self.client.scalars(start, end, query("A", where, RUNS, by=_SCOPE))
        with self.client.reading():
            return {rows.read_scope(service, environment): int(count) for service, environment, count in found}

    def spend(self, by: Dimension, *, since: float = 0.0, service: str | None = None, limit: int = 100) -> list[Spend]:
        """Spend by a dimension, costliest first, from the start of the minute of `since`."""
        now = self.clock()
        start = min(now, max(since // MINUTE * MINUTE, now - HISTORY))
        return read_spend(self.client, (start, now + AHEAD), by, service, limit)

    def signals(self) -> list[Signals]:
        """When guarded services' signals last arrived in the last hour; metrics' and logs' to within a minute."""
        now = self.clock()
        asked_at, known = self._signals
        if now < asked_at + _SIGNALS_KEPT:
            return known
        window = (now - HOUR, now + AHEAD)
        last = "max(span.timestamp)"
        found: defaultdict[Scope, dict[str, float]] = defaultdict(dict)
        (guards,) = self.client.lines(*window, metric("A", GUARD_METRIC, _SCOPE))
        (traces,) = self.client.scalars(*window, query("A", _FROM_AN_AGENT, last, by=_SCOPE))
        with self.client.reading():
            for line in guards:
                found[rows.read_scope(*map(line.labels.get, _SCOPE))]["metrics"] = min(now, max(line.values) + 60)
            for service, environment, at in traces:
                found[rows.read_scope(service, environment)]["traces"] = rows.nanoseconds(at) / 1e9
            guarded = either(*(of_service(*scope, "logs") for scope in sorted(found)))
            # Not max(timestamp), which for logs passes over any time that a float cannot hold exactly.
            asked = query("A", guarded, COUNT, signal="logs", by=_SCOPE, stepInterval=_LOG_STEP)
            for line in self.client.lines(*window, asked)[0]:
                found[rows.read_scope(*map(line.labels.get, _SCOPE))]["logs"] = min(now, max(line.values) + _LOG_STEP)
        known = [
            Signals(service=scope.service, environment=scope.environment, **found[scope]) for scope in sorted(found)
        ]
        self._signals = now, known
        return known

    def _spans(self, where: Filter, back: float) -> list[Span]:
        now = self.clock()
        with self.client.reading():
            return [rows.read_span(row) for row in self.client.rows(now - back, now + AHEAD, rows.whole("A", where))]

    def _linked(self, run: RunSummary) -> RunSummary:
        return replace(run, trace_url=self.trace_url(run.trace_id))


def _is_trace_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def _of_trace(trace_id: str) -> Filter:
    # Never under an OR: a trace that SigNoz does not know empties the whole answer.
    # Only the bare key makes it do that. An attribute of the same name would be taken for it, so it decides nothing.
    exactly = f"span.trace_id = {quote(trace_id)}"
    return both(exactly, either(exactly, f"trace_id = {quote(trace_id)}"))
