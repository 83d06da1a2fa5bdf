"""Tools that read SigNoz through its MCP server.

That server has no read-only mode, and a catalogue far too large for a prompt. So a model sees only these few tools,
and what it writes reaches a filter only as a quoted value.
"""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, Any, Final

import httpx2
import msgspec
from msgspec import Meta

from reknit.common.figures import elapsed
from reknit.common.time import rfc3339
from reknit.config.signoz import SigNoz, SigNozSetupError
from reknit.evidence.dialects import translate
from reknit.evidence.protocol import RunDetail
from reknit.evidence.signoz import rows
from reknit.evidence.signoz.filters import Filter, Signal, both, compiled, expression, of_service, quote
from reknit.evidence.signoz.queries import Json
from reknit.evidence.totals import assemble
from reknit.explain.run import explain_run
from reknit.explain.toolbox import NO_EXTRA, Arguments, Lines, Text, Tool, ToolError
from reknit.explain.tools import span_lines
from reknit.measures.predicates import BODY, ERROR, Test
from reknit.protocol.records import Log, Span
from reknit.protocol.tokens import is_loopback

# All that is ever called there.
ALLOWED: Final = frozenset(
    f"signoz_{name}"
    for name in (
        "list_services",
        "search_traces",
        "search_logs",
        "list_metrics",
        "query_metrics",
        "execute_builder_query",
    )
)
_TIMEOUT: Final = 20.0
_ROWS: Final = 20
_SPANS: Final = 2000
_LOOK_BACK: Final = 7 * 86400  # for a trace

Minutes = Annotated[int, Meta(ge=1, le=7 * 1440)]


class _Services(Arguments):
    """SigNoz: services, with calls, errors and latency."""


class _Traces(Arguments):
    """SigNoz: the newest spans."""

    service: Text = ""
    failed_only: bool = False
    minutes: Minutes = 60


class _Trace(Arguments):
    """SigNoz: one trace explained, or one span of it in full."""

    trace_id: Text
    span_id: Text = ""


class _Logs(Arguments):
    """SigNoz: the newest logs."""

    service: Text = ""
    containing: Text = ""
    minutes: Minutes = 60


class _Metrics(Arguments):
    """SigNoz: a metric's value, or without a name, the metrics."""

    name: Text = ""
    service: Text = ""
    minutes: Minutes = 60


def signoz_tools(url: str, section: SigNoz | None) -> list[Tool]:
    """The tools that read SigNoz through the MCP server at this address."""
    server = _Server(url, section or SigNoz())
    return [
        _tool("signoz_services", _Services, server.services),
        _tool("signoz_traces", _Traces, server.traces),
        _tool("signoz_trace", _Trace, server.trace),
        _tool("signoz_logs", _Logs, server.logs),
        _tool("signoz_metrics", _Metrics, server.metrics),
    ]


def _tool(name: str, arguments: type[Arguments], read: Callable[[Any], Awaitable[Lines]]) -> Tool:
    async def reading(asked: Arguments) -> Lines:
        try:
            return await read(asked)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ToolError(f"SigNoz's MCP server gave a reply of a shape that is not known: {error!r}") from None

    return Tool(name, arguments, reading)


@dataclass(frozen=True, slots=True)
class _Server:
    url: str
    section: SigNoz

    async def services(self, asked: _Services) -> Lines:
        return [
            f"{one['serviceName']}: {one['numCalls']} calls, {one['numErrors']} errors, "
            f"p99 {elapsed(one['p99'] / 1e9)}."
            for one in (await self._call("signoz_list_services", timeRange="6h"))["data"] or ()
        ]

    async def traces(self, asked: _Traces) -> Lines:
        where = both(
            not asked.service or of_service(asked.service), not asked.failed_only or compiled(Test(ERROR, "=", True))
        )
        found = await self._call("signoz_search_traces", **_search(where, "traces", asked.minutes), limit=_ROWS)
        return [_span_line(row) for row in _rows(found)]

    async def trace(self, asked: _Trace) -> Lines:
        """Read a trace by our own query: the server's trace tools leave out gen_ai attributes and events."""
        trace_id = asked.trace_id.strip().lower()
        span_id = asked.span_id.strip().lower()
        if not re.fullmatch("[0-9a-f]{32}", trace_id):
            raise ToolError("A trace's id is 32 hex digits.")
        where = both(f"span.trace_id = {quote(trace_id)}", not span_id or f"span.span_id = {quote(span_id)}")
        spans: list[Span] = [translate(rows.read_span(row)) for row in await self._raw(where, "traces")]
        if not spans:
            raise ToolError(f"SigNoz has no such {'span' if span_id else 'trace'} from the last 7 days.")
        logs: list[Log] = [*map(rows.read_log, await self._raw(f"log.trace_id = {quote(trace_id)}", "logs"))]
        if span_id:
            return list(span_lines(spans[0], logs))
        details = [RunDetail(run=run, spans=tuple(own), logs=tuple(logs)) for run, own in assemble(spans)]
        cut = [f"Only the first {_SPANS} spans of trace {trace_id} were read."] if len(spans) == _SPANS else []
        return [*cut, *(fact for detail in details for fact in explain_run(detail).facts)]

    async def logs(self, asked: _Logs) -> Lines:
        text = not asked.containing or compiled(Test(BODY, "contains", asked.containing), "logs")
        where = both(not asked.service or of_service(asked.service, signal="logs"), text)
        found = await self._call("signoz_search_logs", **_search(where, "logs", asked.minutes), limit=_ROWS)
        return [_log_line(rows.read_log(row)) for row in _rows(found)]

    async def metrics(self, asked: _Metrics) -> Lines:
        if not asked.name:
            found = await self._call("signoz_list_metrics", timeRange=f"{asked.minutes}m", limit=50)
            return [f"{one['metricName']} ({one['type']})" for one in found["data"]["metrics"] or ()]
        where = f"service.name = {quote(asked.service)}" if asked.service else ""
        found = await self._call(
            "signoz_query_metrics",
            metricName=asked.name,
            requestType="scalar",
            **_search(where or True, "traces", asked.minutes),
        )
        values = [row[-1] for result in found["data"]["data"]["results"] or () for row in result["data"] or ()]
        return [f"{asked.name} over {asked.minutes} minutes: {value}" for value in values]

    async def _raw(self, where: Filter, signal: Signal) -> list[Json]:
        query = rows.whole("A", where, signal)
        now = int(time.time())
        query["spec"]["limit"] = _SPANS
        request = {"schemaVersion": "v1", "start": (now - _LOOK_BACK) * 1000, "end": (now + 60) * 1000}
        request |= {"requestType": "raw", "compositeQuery": {"queries": [query]}}
        return list(_rows(await self._call("signoz_execute_builder_query", query=request)))

    async def _call(self, tool: str, **arguments: Any) -> Any:
        try:
            await asyncio.to_thread(import_module, "mcp")  # it is slow to load
        except ImportError:
            raise ToolError(NO_EXTRA) from None
        from mcp import Client
        from mcp.client.streamable_http import streamable_http_client

        if tool not in ALLOWED:
            raise ToolError(f"{tool} is not on the allow-list.")
        try:
            headers = {"SIGNOZ-API-KEY": self.section.key()}
        except SigNozSetupError:
            headers = {}  # the server may have a key of its own
        try:
            async with (
                httpx2.AsyncClient(headers=headers, timeout=_TIMEOUT, trust_env=not is_loopback(self.url)) as http,
                Client(streamable_http_client(self.url, http_client=http), read_timeout_seconds=_TIMEOUT) as client,
            ):
                result = await client.call_tool(tool, arguments)
        except Exception as error:  # the client wraps whatever went wrong in groups
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise ToolError(f"SigNoz's MCP server at {self.url} did not answer: {error!r}") from None
        text = getattr(result.content[0], "text", "") if result.content else ""  # any later block is prose
        if result.is_error:
            raise ToolError(f"SigNoz's MCP server refused: {text}")
        return msgspec.json.decode(text)


def _search(where: Filter, signal: Signal, minutes: int) -> Json:
    """One whole filter: the server pastes its other inputs into it unescaped."""
    arguments = {"timeRange": f"{minutes}m"}
    if text := expression(where, signal):
        arguments["filter"] = text
    return arguments


def _span_line(row: Json) -> str:
    line = f"Trace {row['trace_id']} span {row['span_id']}: {row['name']} in {row['service.name']}, "
    line += elapsed(row["duration_nano"] / 1e9)
    return f"{line}, failed: {row.get('status_message')}" if row["has_error"] else line


def _log_line(log: Log) -> str:
    trace = f" (trace {log.trace_id})" if log.trace_id else ""
    return f"{rfc3339(log.time)[11:19]} {log.service}{trace}: {log.body}"


def _rows(reply: Json) -> Iterator[Json]:
    return (row["data"] for result in reply["data"]["data"]["results"] or () for row in result.get("rows") or ())
