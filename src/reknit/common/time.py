"""Times are seconds since the epoch in code and in the store, and RFC 3339 in the API."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

Clock = Callable[[], float]


def rfc3339(time: float) -> str:
    """A time as the API writes it: in UTC, to the millisecond."""
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_duration(seconds: float) -> str:
    """A duration as a person would say it: `45 s`, `3 min`, `2 d`. One that has run out is `0 s`."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0.0, seconds):.0f} s"


class _ShownAsRfc3339:
    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema  # late: the guard never loads pydantic

        shown = core_schema.plain_serializer_function_ser_schema(
            rfc3339, return_schema=core_schema.str_schema(), when_used="json"
        )
        return core_schema.float_schema(serialization=shown)


Time = Annotated[float, _ShownAsRfc3339()]
