"""How a failure is recognised, and recorded on a span."""

from contextlib import suppress
from os.path import basename
from typing import Final

from reknit.guard.errors import ReknitError
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import names

WOULD_EVENT: Final = "reknit.would"  # what the guard would have done, had it been allowed to
ACTION: Final = "reknit.action"

# Control flow that looks like failure, by the name of the exception or of a base. Adapters add their framework's.
NOT_FAILURES: Final = {
    "CancelledError": "cancelled",
    "GeneratorExit": "cancelled",
    "KeyboardInterrupt": "cancelled",
    "GraphBubbleUp": "interrupt",
}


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
    if content:
        mark_failed(span, kind, f"{kind}: {_message(error)}")
        return
    place = ""
    step = error.__traceback__
    while step is not None:
        place = f" at {basename(step.tb_frame.f_code.co_filename)}:{step.tb_lineno}"
        step = step.tb_next
    status = None
    with suppress(Exception):  # an exception's own attributes may raise
        status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    mark_failed(span, kind, f"{kind}: HTTP {status}" if isinstance(status, int) else kind + place)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(unprintable)"
