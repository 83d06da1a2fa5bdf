"""The read-only tools that the chat, the investigator and MCP clients share. Nothing here can act."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Final

from reknit.common.figures import counted, dollars, elapsed
from reknit.common.time import rfc3339
from reknit.evidence.attributes import label
from reknit.evidence.protocol import Evidence
from reknit.explain.aggregate import aggregate
from reknit.explain.facts import Fact
from reknit.explain.incident import Incidents, explain, headline
from reknit.explain.masking import MASK, holds_a_secret
from reknit.explain.toolbox import Arguments, Lines, Text, Tool, ToolError
from reknit.presentation.runs import run_cost, run_status
from reknit.protocol.records import Attributes, Log, RunSummary, Span

_RECENT: Final = 200  # runs that a question about many reads
_READING: Final = 8.0  # seconds, after which it makes do with the newest


class _Incidents(Arguments):
    """Recent incidents, newest first."""

    service: Text = ""


class _Runs(Arguments):
    """Totals of recent agent runs, and the newest."""

    service: Text = ""
    failed_only: bool = False


class _Explain(Arguments):
    """Cause, errors, time and cost of one incident, run or trace."""

    id: Text


class _Span(Arguments):
    """One span's attributes, events and logs."""

    run_id: Text
    span_id: Text


class _Aggregate(Arguments):
    """Latency, failures and cost of recent runs, grouped by any attribute."""

    attribute: Text
    service: Text = ""


def own_tools(evidence: Evidence, incidents: Incidents) -> list[Tool]:
    """The tools that read Reknit's own incidents and evidence."""

    def list_incidents(asked: _Incidents) -> Lines:
        every = incidents.incidents(limit=1000 if asked.service else 20)
        found = [headline(one) for one in every if asked.service in ("", one.service)][:20]
        if every and not found:  # a misspelt name must not read as good news
            return ["None is of a service with that name. These are of the others:", *map(headline, every[:20])]
        return found or ["There are no incidents."]

    def recent_runs(service: str) -> list[RunSummary]:
        runs = evidence.runs(limit=_RECENT, service=service or None)
        if service and not runs:
            known = sorted({one.service for one in evidence.signals()})
            raise ToolError(f"No run is of a service with that name. The services are: {', '.join(known[:20])}.")
        return runs

    def list_runs(asked: _Runs) -> Iterator[str]:
        runs = recent_runs(asked.service)
        failed = [run for run in runs if run.status in ("failed", "stopped")]
        priced = [run.cost_usd for run in runs if run.cost_usd is not None]
        unpriced = f", and {len(runs) - len(priced)} more have no known price" if len(priced) < len(runs) else ""
        yield f"Of the last {counted(len(runs), 'run')}, {len(failed)} failed or were stopped."
        yield f"{len(priced)} cost {dollars(sum(priced))} in all{unpriced}."
        yield from map(_run_line, (failed if asked.failed_only else runs)[:20])

    def explain_one(asked: _Explain) -> Lines:
        if (found := explain(asked.id, evidence, incidents)) is None:
            raise ToolError("No incident, run or trace has that id.")
        return [
            *found.facts,
            *(Fact("summary", 86, f"Trace {one}.") for one in found.trace_ids[-1:] if one != found.id),
        ]

    def get_span(asked: _Span) -> Iterator[str]:
        detail = evidence.run(asked.run_id.lower())
        spans = detail.spans if detail else ()
        span = next((one for one in spans if one.span_id == asked.span_id.lower()), None)
        if detail is None or span is None:
            raise ToolError("There is no such span in that run.")
        return span_lines(span, detail.logs)

    def aggregate_runs(asked: _Aggregate) -> Lines:
        runs = recent_runs(asked.service)
        until = time.monotonic() + _READING
        details = [detail for run in runs if time.monotonic() < until and (detail := evidence.run(run.id))]
        return aggregate(details, asked.attribute.strip())

    return [
        Tool("list_incidents", _Incidents, _in_thread(list_incidents)),
        Tool("list_runs", _Runs, _in_thread(list_runs)),
        Tool("explain", _Explain, _in_thread(explain_one)),
        Tool("get_span", _Span, _in_thread(get_span)),
        Tool("aggregate", _Aggregate, _in_thread(aggregate_runs)),
    ]


def span_lines(span: Span, logs: Iterable[Log]) -> Iterator[str]:
    """A span's error, logs, attributes and events, one a line."""
    yield f"Span {span.span_id} of trace {span.trace_id}: {label(span.name)}, {elapsed(span.duration)}."
    if span.error:
        yield f"It failed: {span.message}"
    yield from (f"Log: {log.body}" for log in logs if log.span_id == span.span_id)
    yield from sorted(_pairs(span.attributes), key=len)
    yield from (f"Event {one.name}: {pair}" for one in span.events for pair in _pairs(one.attributes))


def _pairs(attributes: Attributes) -> Iterator[str]:
    """Once it is text, nothing tells where a secret with spaces in it ends."""
    return (f"{key}={MASK if holds_a_secret(key, attributes) else value}" for key, value in attributes.items())


def _run_line(run: RunSummary) -> str:
    which = f"{run.name} in {run.service}, {rfc3339(run.started_at)[:19]}Z"
    return f"Run {run.id} ({which}): {run_status(run)}, {elapsed(run.duration)}, {run_cost(run)}."


def _in_thread(read: Callable[[Any], Lines]) -> Callable[[Any], Awaitable[Lines]]:
    async def reading(asked: Any) -> Lines:
        return await asyncio.to_thread(lambda: list(read(asked)))

    return reading
