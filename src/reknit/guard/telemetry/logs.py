"""Log records: the guard's own, one for each run and each failed call, and the application's if it asks."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from time import time_ns
from typing import Any, Final

from opentelemetry import trace

from reknit.common.background import not_from_a_worker
from reknit.guard.telemetry.spans import LiveSpan, attribute, current_span, text
from reknit.protocol import names


class Severity(Enum):
    """OpenTelemetry's numbers for the levels of a log."""

    DEBUG = 5
    INFO = 9
    WARN = 13
    ERROR = 17
    FATAL = 21


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One log record, waiting to be exported."""

    time: int  # nanoseconds
    severity: Severity
    body: str
    attributes: dict[str, Any]
    span: trace.SpanContext


_SEVERITIES: Final = (
    (logging.CRITICAL, Severity.FATAL),
    (logging.ERROR, Severity.ERROR),
    (logging.WARNING, Severity.WARN),
    (logging.INFO, Severity.INFO),
)
_COPIED: Final = (names.RUN_ID, names.RUN_NAME, names.SESSION, names.TREATED, names.HOLDOUT, names.FORK_OF)
_STANDARD: Final = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}

Listener = Callable[[logging.LogRecord], None]
_listeners: dict[Listener, None] = {}


def record(level: int, body: str, attributes: dict[str, Any], span: trace.Span | None = None) -> LogEntry:
    """An entry at a level of `logging`, in the given span or else the current one."""
    span = span or current_span()
    if isinstance(span, LiveSpan):
        attributes |= {key: span.attributes[key] for key in _COPIED if key in span.attributes}
    severity = next((number for floor, number in _SEVERITIES if level >= floor), Severity.DEBUG)
    return LogEntry(getattr(span, "ended", 0) or time_ns(), severity, text(body), attributes, span.get_span_context())


def of_span(span: LiveSpan) -> LogEntry | None:
    """The entry for a span that failed or that ends a run."""
    if span.error is not None:
        return record(logging.ERROR, f"{span.name} failed: {span.error}", {}, span)
    if span.attributes.get(names.RUN_ID) == span.id:
        return record(logging.INFO, f"{span.name} finished", {}, span)
    return None


def of_application(source: logging.LogRecord) -> LogEntry:
    """The entry for a record of the application's own log."""
    attributes = {text(key): attribute(value) for key, value in vars(source).items() if key not in _STANDARD}
    attributes["logger.name"] = text(source.name)
    if source.exc_info and source.exc_info[0]:
        attributes["exception.type"] = source.exc_info[0].__name__
    return record(source.levelno, source.getMessage(), attributes)


def add_listener(listener: Listener) -> None:
    """Have a function hear each record that the application logs."""
    _patch_logging()
    _listeners[listener] = None


def remove_listener(listener: Listener) -> None:
    """Stop a function from hearing them, if it does."""
    _listeners.pop(listener, None)


@cache
def _patch_logging() -> None:
    """A handler on the root logger would disable `logging.basicConfig`."""
    call_handlers = logging.Logger.callHandlers

    def call_listeners_too(self: logging.Logger, record: logging.LogRecord) -> None:
        if not_from_a_worker(record):
            for listener in list(_listeners):
                with suppress(Exception):  # a record that cannot be formatted is for its handlers to report
                    listener(record)
        call_handlers(self, record)

    logging.Logger.callHandlers = call_listeners_too  # type: ignore[method-assign]
