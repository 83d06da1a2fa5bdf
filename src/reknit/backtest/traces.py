"""Puts one trace's spans together as the embedded store would, in bounded memory however long the trace is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Final, cast

import msgspec

from reknit.backtest import loops
from reknit.backtest.reservations import Reservations
from reknit.evidence.attributes import STAND_IN, UNTIMED
from reknit.evidence.repeats import MAX_OVERLAP
from reknit.evidence.totals import RunTotals, fold, run_of, under_its_run
from reknit.guard.limits.loops import Loops
from reknit.protocol import names
from reknit.protocol.records import Span

_INSTALMENT: Final = 5000  # spans


class RecordedRun(msgspec.Struct, array_like=True, gc=False):
    """What one run used, and how it ended."""

    service: str  # of its own span
    agent: str  # the service that called its model, which the other may have called in turn
    environment: str
    name: str
    session: str | None
    start: float
    end: float
    timed: bool  # a transcript has no times
    troubled: bool  # it failed, was stopped or looped
    steps: int  # model calls and tool calls, but for embeddings
    calls: int
    tokens: int
    largest_prompt: int
    cost_usd: float | None
    reserved: Reservations


class TraceAssembler:
    """One trace. `spans` gives its spans as the supervisor would read them, and then `runs` gives its runs."""

    def __init__(self, *, has_totals: bool, keeps_runs: bool) -> None:
        self.timed = True
        self.unreported_loops = 0  # runs that looped with no guard to say so
        self._has_totals = has_totals  # a supervisor has already added its runs up
        self._keeps_runs = keeps_runs  # or else `runs` is not asked for
        self._totals: dict[str, RunTotals] = {}
        self._loops: Loops | None = None
        self._looped: set[str] = set()
        self._forks: set[str] = set()
        self._agents: dict[str, str] = {}
        self._reserved = defaultdict[str, Reservations](Reservations)

    def spans(self, by_start: Iterable[Span]) -> Iterator[tuple[float, Span]]:
        """Each span with the time at which it would have arrived. A run's own span comes after its calls."""
        unread = iter(by_start)
        held: dict[str, Span] = {}  # those that later spans may change
        while new := list(islice(unread, _INSTALMENT)):
            self.timed = self.timed and not any(UNTIMED in span.attributes for span in new)
            changed = fold(self._totals, new, list(held.values()))
            held.update((span.span_id, span) for span in (new if self._has_totals else (*new, *changed)))
            if len(new) == _INSTALMENT:
                settled = [span for span in held.values() if not self._closes_trace(span)][:-MAX_OVERLAP]
                yield from (self._release(held.pop(span.span_id)) for span in settled)
        last = []
        for span in held.values():
            if self._closes_trace(span):
                last.append(span)
            else:
                yield self._release(span)
        yield from map(self._release_closing, last)

    def totals(self) -> list[RunTotals]:
        """The totals of its runs, but for forks."""
        return [one for one in self._totals.values() if one.started_at is not None and one.id not in self._forks]

    def runs(self) -> Iterator[RecordedRun]:
        """What each of those runs used."""
        for totals in self.totals():
            usage = totals.usage()
            reserved = self._reserved[totals.id]
            yield RecordedRun(
                service=totals.service,
                agent=self._agents.get(totals.id, totals.service),
                environment=totals.environment,
                name=totals.name,
                session=totals.session,
                start=totals.started_at or 0.0,
                end=totals.end,
                timed=self.timed,
                troubled=totals.status in ("failed", "stopped") or totals.id in self._looped,
                steps=usage.calls + totals.tool_calls - reserved.embeddings,
                calls=usage.calls + totals.tool_calls,
                tokens=usage.input_tokens + usage.output_tokens,
                largest_prompt=totals.largest_prompt,
                cost_usd=usage.cost_usd,
                reserved=reserved,
            )

    def _closes_trace(self, span: Span) -> bool:
        """Whether it is the span of the run that the whole trace is, when no guard made it."""
        totals = self._totals.get(span.trace_id)
        return totals is not None and (span.span_id == totals.closer or STAND_IN in span.attributes)

    def _release(self, span: Span) -> tuple[float, Span]:
        attributes = cast(dict[str, Any], span.attributes)
        if loops.FINGERPRINT in attributes:
            recorded = attributes.pop(loops.FINGERPRINT)
            if span.kind and (recorded or self._loops) and self._totals[span.trace_id].tool_calls > 1:
                self._loops = self._loops or Loops()
                loops.follow(self._loops, span, recorded)
        elif self._keeps_runs and attributes.get(names.KIND) == names.MODEL_CALL:
            self._agents.setdefault(run_of(span), span.service)
            self._reserved[run_of(span)].add(span)
        if attributes.get(names.RUN_LOOPED) is True:
            self._looped.add(run_of(span))
        if names.FORK_OF in attributes:
            self._forks.add(run_of(span))
        return span.start + span.duration, span if span.parent_id else under_its_run(span)

    def _release_closing(self, span: Span) -> tuple[float, Span]:
        if self._loops and self._loops.looped and span.kind == names.RUN and names.RUN_LOOPED not in span.attributes:
            cast(dict[str, Any], span.attributes)[names.RUN_LOOPED] = True
            self.unreported_loops += 1
        end, span = self._release(span)
        return max(end, self._totals[span.trace_id].end) if span.closes_run else end, span
