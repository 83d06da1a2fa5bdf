"""What a request's headers say of its session and its run."""

import re
from collections.abc import Mapping
from typing import Final, NamedTuple

import msgspec
from opentelemetry import trace

from reknit.guard.telemetry.spans import text
from reknit.protocol.gateway import (
    DAY_CHARGED_HEADER,
    GUARDED_HEADER,
    RUN_HEADER,
    RUN_NAME_HEADER,
    SESSION_CHARGED_HEADER,
    SESSION_HEADER,
)

# Ours, Claude Code's, Codex's in its spellings, and OpenCode's.
_SESSION_HEADERS: Final = (
    *(SESSION_HEADER, "x-claude-code-session-id"),
    *("session-id", "session_id", "thread-id", "x-session-id"),
)
_TRACEPARENT: Final = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")
_LONGEST_ID: Final = 200
DEFAULT_RUN_NAME: Final = "conversation"


class Identity(NamedTuple):
    """Whose call a request is, as far as its client says."""

    session: str | None = None
    run: str | None = None
    run_name: str = DEFAULT_RUN_NAME
    parent: trace.Span = trace.INVALID_SPAN
    retries: int | None = None  # how often the client has sent it before, if the client counts
    is_run_a_trace: bool = False
    is_guarded: bool = False  # by the guard in the agent
    day_charged: str | None = None  # the `scope_name` whose day that guard charges the call to
    session_charged: str | None = None  # the same for the session


class _CodexTurn(msgspec.Struct):
    turn_id: str | None = None


def read_identity(headers: Mapping[str, str]) -> Identity:
    """The identity in a request's headers, whose names are looked up in any case."""
    session = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    run = headers.get(RUN_HEADER) or _codex_turn(headers.get("x-codex-turn-metadata"))
    parent: trace.Span = trace.INVALID_SPAN
    if found := _TRACEPARENT.match(headers.get("traceparent", "")):
        trace_id, span_id, flags = (int(part, 16) for part in found.groups())
        parent = trace.NonRecordingSpan(trace.SpanContext(trace_id, span_id, True, trace.TraceFlags(flags)))
    retries = headers.get("x-stainless-retry-count", "")
    return Identity(
        session=text(session, _LONGEST_ID) if session else None,
        run=text(run, _LONGEST_ID) if run else found[1] if found else None,
        run_name=text(headers.get(RUN_NAME_HEADER) or DEFAULT_RUN_NAME, _LONGEST_ID),
        parent=parent,
        retries=int(retries) if retries.isdecimal() and len(retries) < 3 else None,
        is_run_a_trace=not run,
        is_guarded=GUARDED_HEADER in headers,
        day_charged=headers.get(DAY_CHARGED_HEADER),
        session_charged=headers.get(SESSION_CHARGED_HEADER),
    )


def _codex_turn(metadata: str | None) -> str | None:
    try:
        return msgspec.json.decode(metadata, type=_CodexTurn).turn_id if metadata else None
    except (ValueError, RecursionError):
        return None
