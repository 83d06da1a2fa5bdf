"""Whether a provider refused a request for something that the guard changed in it."""

import re
from typing import Final, Literal

from reknit.guard.model_calls.request import OutgoingRequest

GuardsFault = Literal["thoughts", "usage option", "cap name", "cap size"]

_BAD_REQUEST: Final = (400, 413, 422)
_NOT_FOUND: Final = 404
_NO_SUCH_MODEL: Final = (403, 404)
_UNKNOWN_SETTING: Final = re.compile(
    r"unsupported|not supported|unrecognized|unknown|unexpected"
    r"|extra[ _](inputs|forbidden|fields)|not (permitted|allowed)",
    re.IGNORECASE,
)
_ANY_CAP: Final = re.compile(
    r"max_?(completion_?|output_?|new_?)?tokens|(output|completion|maximum) tokens|the (completion|output)\b",
    re.IGNORECASE,
)
_NUMBER: Final = re.compile(r"(?<![\w.-])\d{3,7}(?![\w-])")
_SMALLEST_LIMIT: Final = 1000  # tokens; a smaller number in an error is no model's longest answer


def guards_fault(request: OutgoingRequest, status: int | None, message: str) -> GuardsFault | None:
    """What the guard added, or made invalid, that the error names."""
    if status not in _BAD_REQUEST:
        return "thoughts" if status == _NOT_FOUND and _refuses_thoughts(request, message) else None
    if request.asks_for_usage and request.format.refuses_usage(message):
        return "usage option"
    if request.cap is not None and _ANY_CAP.search(message):
        return "cap name" if request.cap_name in message and _UNKNOWN_SETTING.search(message) else "cap size"
    return "thoughts" if _refuses_thoughts(request, message) else None


def _refuses_thoughts(request: OutgoingRequest, message: str) -> bool:
    return _may_have_changed_history(request) and bool(request.format.refused_thoughts(request.wire.body, message))


def _may_have_changed_history(request: OutgoingRequest) -> bool:
    """Here, or in another process with the same options. Otherwise the application has, and must hear of it."""
    guard = request.guard
    settings = guard.settings
    changes_history = settings.stop_loops or settings.trim_on_overflow or bool(settings.providers)
    return guard.acts and (guard.models.has_changed_prompts or changes_history)


def may_be_cures_fault(request: OutgoingRequest, status: int | None, message: str) -> bool:
    """Whether the request might have been taken without what cures changed."""
    if not request.cures or request.attempt.trim_to is not None:  # the user's own is known to be too long
        return False
    if request.guard.settings.trim_on_overflow and request.format.is_overflow(status, message):  # that comes first
        return False
    if request.failover is not None:  # the backup's refusal says nothing of a cure
        return False
    if request.model != request.asked or request.provider is not None:
        return status in _BAD_REQUEST or status in _NO_SUCH_MODEL
    return request.format.is_callers_fault(status, message) and not request.format.is_overflow(status, message)


def longest_answer_named(message: str, cap: int) -> int | None:
    """The limit in an error which says that this cap is over the model's own."""
    smaller = [
        number for number in map(int, _NUMBER.findall(message.replace(",", ""))) if _SMALLEST_LIMIT <= number < cap
    ]
    return max(smaller, default=None)
