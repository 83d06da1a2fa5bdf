"""The calls that are under way. One that never ends sends no span, so the supervisor hears of it in a pull."""

from typing import TYPE_CHECKING, Final

from reknit.protocol import names
from reknit.protocol.leases import OpenCall

if TYPE_CHECKING:
    from reknit.guard.calls import Call

FIRST_REPORT: Final = 3.0  # seconds into a call
_AGEING: Final = 1.5  # times as old, before it is reported again
_MOST: Final = 1000  # in one pull


def report_open_calls(open_calls: "dict[Call, float]", now: float) -> tuple[OpenCall, ...]:
    """The calls that are due a report, given the age at which each next is. Call it with the guard's lock.

    Args:
        open_calls: The calls under way, whose next ages are moved on.
        now: The time by the spans' clock, in seconds.
    """
    reports: list[OpenCall] = []
    for call, due in open_calls.copy().items():  # the collector may end a dropped stream at any point
        seconds = now - call.span.started / 1e9
        attributes = call.span.attributes
        is_model = attributes.get(names.KIND) == names.MODEL_CALL
        target = attributes.get(names.MODEL if is_model else names.TOOL)
        if seconds < due or target is None or call.run.waits or names.FORK_OF in attributes:
            continue
        open_calls[call] = _AGEING * seconds
        if call.ended:
            open_calls.pop(call, None)
            continue
        reports.append(
            OpenCall(
                span_id=call.span.id,
                run_id=call.run.id,
                run_name=_text(attributes.get(names.RUN_NAME)),
                session=_text(attributes.get(names.SESSION)),
                kind="model" if is_model else "tool",
                target=_text(target) or "",
                seconds=seconds,
            )
        )
        if len(reports) == _MOST:
            break
    return tuple(reports)


def _text(name: object) -> str | None:
    """A name that cannot be encoded must not lose the pull."""
    return None if name is None else str(name).encode(errors="replace").decode()
