"""How a failure is recognised, and recorded on a span."""

import os
import re
from contextlib import suppress
from os.path import basename, dirname
from traceback import walk_tb
from typing import Final

from reknit.guard.errors import ReknitError
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import names

WOULD_EVENT: Final = "reknit.would"  # what the guard would have done, had it been allowed to
ACTION: Final = "reknit.action"

_OPENING: Final = 200  # characters of an error's text that are read
# An exception's class, as its text or a result begins with it, and a status that is called one.
_TYPE_IN_TEXT: Final = re.compile(r"""\W*(?:[Ee]rror\W+)?(?:\w+\.)*([A-Z][A-Za-z]+(?:Error|Exception|Timeout))[(:]""")
_STATUS_IN_TEXT: Final = re.compile(
    r"""\b(?:HTTP|error|status)(?:[ _]?code)?["']?(?:: ?| |=)([45]\d\d)\b""", re.IGNORECASE
)

# Control flow that looks like failure, by the name of the exception or of a base. Adapters add their framework's.
NOT_FAILURES: Final = {
    "CancelledError": "cancelled",
    "GeneratorExit": "cancelled",
    "KeyboardInterrupt": "cancelled",
    "GraphBubbleUp": "interrupt",
}

_OWN_FOLDER: Final = dirname(dirname(__file__))
_LIBRARY_FOLDERS: Final = (
    dirname(os.__file__) + os.sep,
    os.path.join(_OWN_FOLDER, "guard", ""),
    os.path.join(_OWN_FOLDER, "integrations", ""),
    "<",  # frozen or generated code
)


def control_flow(error: BaseException) -> str | None:
    """Why an exception is no failure, such as "cancelled"; None if it is one."""
    if isinstance(error, SystemExit) and not error.code:
        return "cancelled"
    return next((NOT_FAILURES[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in NOT_FAILURES), None)


def is_mcp_error(result: object) -> bool:
    """Whether an MCP result reports failure. Version 2 of the SDK renamed the field, and warns of the old name."""
    if type(result) is str:
        return False
    if type(result) is dict:
        return result.get("isError") is True
    said = getattr(result, "is_error", None)
    return (getattr(result, "isError", None) if said is None else said) is True


def mark_failed(span: LiveSpan, kind: str, message: str) -> None:
    """Give a span an error's type and message."""
    span.attributes[names.ERROR_TYPE] = text(kind, 100)
    span.error = text(message)


def record(span: LiveSpan, error: BaseException, *, content: bool) -> None:
    """Record an exception on a span.

    Its message often quotes a prompt or an argument, so without `content` only its type and place leave.
    """
    if why := control_flow(error):
        span.attributes[names.BLAMELESS] = why
        return
    kind = type(error).__name__
    if isinstance(error, ReknitError):
        mark_failed(span, kind, f"{kind}: {error.exported or _message(error)}")
        return
    status = _note_origin(span, error)
    if content:
        mark_failed(span, kind, f"{kind}: {_message(error)}")
    elif status is not None:
        mark_failed(span, kind, f"{kind}: HTTP {status}")
    else:
        place = span.attributes.get(names.ERROR_PLACE)
        mark_failed(span, kind, f"{kind} at {place}" if place else kind)


def note_returned_error(span: LiveSpan, result: object) -> None:
    """Record the type and status of an error that a tool gave as its result, or under `error` in it.

    Many libraries give them only in words. Nothing else of those words is kept.
    """
    error = result.get("error") if isinstance(result, dict) else result
    if isinstance(error, BaseException):
        span.attributes[names.RETURNED_ERROR] = text(type(error).__name__, 100)
        if _note_origin(span, error):
            return
        error = _message(error)
    if not isinstance(error, str):
        return
    if kind := _TYPE_IN_TEXT.match(error[:_OPENING]):
        span.attributes.setdefault(names.RETURNED_ERROR, text(kind[1], 100))
    if status := _STATUS_IN_TEXT.search(error[:_OPENING]):
        span.attributes[names.HTTP_STATUS] = int(status[1])


def _note_origin(span: LiveSpan, error: BaseException) -> int | None:
    """Record where an exception arose and its HTTP status, and give that status."""
    if place := _place(error):
        span.attributes[names.ERROR_PLACE] = text(place, 100)
    with suppress(Exception):  # an exception's own attributes may raise
        for holder in (error, getattr(error, "response", None)):
            status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
            if isinstance(status, int) and 100 <= status < 600:
                span.attributes[names.HTTP_STATUS] = int(status)
                return int(status)
    return None


def _place(error: BaseException) -> str:
    """The innermost line of a traceback that is in no library, or else its innermost."""
    steps = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [step for step in steps if not step[0].startswith(_LIBRARY_FOLDERS) and f"-packages{os.sep}" not in step[0]]
    if not steps:
        return ""
    path, line = (own or steps)[-1]
    return f"{basename(path)}:{line}"


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(unprintable)"
