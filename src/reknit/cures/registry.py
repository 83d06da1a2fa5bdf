"""Every cure, by name."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Final, TypeVar

from reknit.cures.base import Applier, Cure

C = TypeVar("C", bound=Cure)

_cures: dict[str, Cure] = {}
CURES: Final[Mapping[str, Cure]] = MappingProxyType(_cures)


def register(kind: type[C]) -> type[C]:
    """Add a cure's class to `CURES`, which stays in the order of `Cure.position`."""
    if kind.name in _cures:
        raise ValueError(f"there is already a cure named {kind.name}")
    ordered: list[Cure] = [*_cures.values(), kind()]
    ordered.sort(key=lambda cure: cure.position)
    _cures.clear()
    _cures.update((cure.name, cure) for cure in ordered)
    return kind


def cure_named(name: str) -> Cure:
    """The cure of this name. One that only another release knows has the default traits, and no effect."""
    cure = _cures.get(name)
    if cure is None:
        cure = Cure()
        cure.name = name
    return cure


def cures_applied_by(*appliers: Applier) -> tuple[str, ...]:
    """The names of the cures that any of these applies."""
    return tuple(name for name, cure in _cures.items() if cure.applied_by in appliers)
