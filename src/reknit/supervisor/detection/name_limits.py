"""The bound on how many names a service is learned by, and which names give way when it is reached."""

from typing import Final, Protocol, TypeVar

_KNOWN: Final = 10  # values, with which a name is no one-off
_IDLE: Final = 3600.0  # seconds without one, after which even such a name gives way


class Used(Protocol):
    """What is learned under one name."""

    @property
    def seen(self) -> float:
        """How many values it has."""

    @property
    def used_at(self) -> float:
        """When it got the latest."""


_U = TypeVar("_U", bound=Used)


def make_room(table: dict[str, _U], now: float) -> bool:
    """Drop a tenth of a full table: one-off names first, then idle ones. False if every name is in use."""
    spare = [name for name, one in table.items() if one.seen < _KNOWN or one.used_at < now - _IDLE]
    spare.sort(key=lambda name: (min(table[name].seen, _KNOWN), table[name].used_at))
    for name in spare[: max(1, len(table) // 10)]:
        del table[name]
    return bool(spare)
