"""The read-only tools that the chat, the investigator and MCP clients share. Nothing here can act."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from reknit.common.figures import counted, dollars, elapsed
from reknit.common.time import rfc3339
from reknit.evidence.attributes import label
from reknit.evidence.protocol import Evidence, EvidenceError
from reknit.explain.aggregate import aggregate
from reknit.explain.facts import DEFAULT_TOKENS, Fact, fit
from reknit.explain.incident import Incidents, explain, headline
from reknit.explain.masking import MASK, holds_a_secret, mask
from reknit.protocol.records import Attributes, Log, RunSummary, Span

NO_EXTRA: Final = 'This needs the models extra: in a clone of Reknit, run pip install ".[models]".'

_RECENT: Final = 200  # runs that a question about many reads
_READING: Final = 8.0  # seconds, after which it makes do with the newest
_NOTE_TOKENS: Final = 20

Text = Annotated[str, Meta(max_length=500)]
Lines = Iterable[str | Fact]  # a plain line is worth less than the one before


class ToolError(Exception):
    """The call cannot be answered. The message is for whoever made it."""


class Arguments(Struct, forbid_unknown_fields=True, kw_only=True):
    """A subclass's docstring is its tool's description, so it is short: each word is sent with every request."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    arguments: type[Arguments]
    read: Callable[[Any], Awaitable[Lines]]

    @property
    def description(self) -> str:
        return self.arguments.__doc__ or ""

    @property
    def schema(self) -> dict[str, Any]:
        return schema_of(self.arguments)


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    failed: bool = False


def schema_of(shape: type[Struct]) -> dict[str, Any]:
    found = msgspec.json.schema(shape)["$defs"][shape.__name__]
    # Bounds and defaults are applied here whether or not the model has read them.
    properties = {
        name: {key: value for key, value in one.items() if key in ("type", "enum", "items", "maxItems", "description")}
        for name, one in found["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": found.get("required", [])}


class Toolbox:
    """An allow-list: what is not in it cannot be called."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def only(self, allowed: Iterable[str]) -> "Toolbox":
        return Toolbox(self.tools[name] for name in allowed if name in self.tools)

    async def call(self, name: str, arguments: Mapping[str, Any] | str, budget: int = DEFAULT_TOKENS) -> ToolResult:
        """The result is masked, and fits the budget."""
        try:
            if (tool := self.tools.get(name)) is None:
                raise ToolError(f"There is no tool {name[:60]!r}; there is {', '.join(self.tools)}.")
            lines = await tool.read(_checked(arguments, tool))
        except (ToolError, EvidenceError) as error:
            return ToolResult(mask(str(error))[:500], failed=True)
        return ToolResult(await asyncio.to_thread(told, lines, budget))  # the caller's loop may be serving agents


def _checked(arguments: Mapping[str, Any] | str, tool: Tool) -> Arguments:
    try:
        given = msgspec.json.decode(arguments or "{}", type=dict | None) if isinstance(arguments, str) else arguments
        given = {key: value for key, value in (given or {}).items() if value is not None}
        return msgspec.convert(given, tool.arguments, strict=False)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are wrong: {error}.") from None


def told(lines: Lines, budget: int) -> str:
    """As a model may see it. What does not fit is left out whole."""
    facts = [Fact("summary", -place, line) if isinstance(line, str) else line for place, line in enumerate(lines)]
    fitting = [Fact(one.topic, one.weight, mask(one.text)) for one in facts if len(one.text) <= 20 * budget]
    kept = [fact.text for fact in fit(fitting, budget - _NOTE_TOKENS)]
    left = len(facts) - len(kept)
    return "\n".join([*kept, f"({left} more did not fit.)"] if left else kept) or "Nothing was found."


def ids_in(text: str) -> list[str]:
    """Of incidents, runs, spans and traces."""
    return list(dict.fromkeys(re.findall(r"\b(?:[0-9a-f]{32}|[0-9a-f]{16}|[0-9a-f]{8})\b", text.lower())))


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
        unpriced = f", and {len(runs) - len(priced)} more have no known price" * (len(priced) < len(runs))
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
        if not detail or not (
            span := next((one for one in detail.spans if one.span_id == asked.span_id.lower()), None)
        ):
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
    yield f"Span {span.span_id} of trace {span.trace_id}: {label(span.name)}, {elapsed(span.duration)}."
    yield from [f"It failed: {span.message}"] * span.error
    yield from (f"Log: {log.body}" for log in logs if log.span_id == span.span_id)
    yield from sorted(_pairs(span.attributes), key=len)
    yield from (f"Event {one.name}: {pair}" for one in span.events for pair in _pairs(one.attributes))


def _pairs(attributes: Attributes) -> Iterator[str]:
    """Once it is text, nothing tells where a secret with spaces in it ends."""
    return (f"{key}={MASK if holds_a_secret(key, attributes) else value}" for key, value in attributes.items())


def _run_line(run: RunSummary) -> str:
    which = f"{run.name} in {run.service}, {rfc3339(run.started_at)[:19]}Z"
    return f"Run {run.id} ({which}): {run.status}, {elapsed(run.duration)}, {dollars(run.cost_usd)}."


def _in_thread(read: Callable[[Any], Lines]) -> Callable[[Any], Awaitable[Lines]]:
    async def reading(asked: Any) -> Lines:
        return await asyncio.to_thread(lambda: list(read(asked)))

    return reading
