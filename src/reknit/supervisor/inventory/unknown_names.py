"""Warnings of the names in a configuration that no service has shown."""

from collections.abc import Collection, Iterator, Sequence
from typing import Final

from sqlalchemy.exc import SQLAlchemyError

from reknit.common.yaml_files import dotted
from reknit.config.mistakes import Path, near_miss
from reknit.config.model import Config, Service
from reknit.config.named import named_in
from reknit.cures.base import NamedThing
from reknit.formats.prices import listed_models, listed_price
from reknit.store.state import StateStore
from reknit.supervisor.inventory.record import Inventory, describe, hint
from reknit.supervisor.inventory.recorder import stored_inventories

_MOST_WARNINGS: Final = 30
_MOST_COMPARED: Final = 2000  # names, in the search for a near miss


def stored_unknown_names(config: Config, state_store: StateStore) -> list[str]:
    """The warnings by what is stored. There are none while the store fails, which is reported by itself."""
    if not config.services and next(named_in(config), None) is None:
        return []
    try:
        return unknown_names(config, stored_inventories(state_store).values())
    except SQLAlchemyError:
        return []


def unknown_names(config: Config, inventories: Collection[Inventory]) -> list[str]:
    """A sentence for each configured name that was never shown. Until some service reports, nothing is known."""
    warnings: list[str] = []
    for warning in _warnings(config, list(inventories)) if inventories else ():
        if len(warnings) == _MOST_WARNINGS:
            return [*warnings, "The configuration has more names that were never shown."]
        warnings.append(warning)
    return warnings


def _warnings(config: Config, inventories: Sequence[Inventory]) -> Iterator[str]:
    yield from _of_section((), config, inventories)
    for name, service in config.services.items():
        alike = [one for one in inventories if one.scope.service == name]
        covered = [one for one in alike if service.environment in (None, one.scope.environment)]
        if covered:
            yield from _of_section(("services", name), service, covered)
        elif alike:
            seen = ", ".join(sorted(repr(one.scope.environment) for one in alike)[:5])
            where = dotted(("services", name, "environment"))
            yield f"{where}: {name} has never reported from {service.environment!r}, only from {seen}."
        else:
            meant = near_miss(name, {one.scope.service for one in inventories} - config.services.keys())
            ending = f"; did you mean {meant!r}?" if meant else "."
            yield f"{dotted(('services', name))}: no service of this name has reported{ending}"


def _of_section(base: Path, section: Config | Service, inventories: Sequence[Inventory]) -> Iterator[str]:
    """A name at the top level need only be right for one of the services."""
    services = {one.scope.service for one in inventories}
    subject = f"{min(services)} has never shown" if len(services) == 1 else "no service has shown"
    for path, thing in named_in(section):
        if not all(one.lacks(thing) for one in inventories):
            continue
        if thing.kind == "version" and all(one.lacks(NamedThing("prompt", thing.prompt)) for one in inventories):
            continue  # the prompt has its own warning
        shown = list(dict.fromkeys(name for one in inventories for name in one.shown_like(thing)))[:_MOST_COMPARED]
        ending = _doubt_of_replacement(thing, shown) if thing.kind == "replacement" else f"; {hint(thing, shown)}"
        if ending:
            yield f"{dotted((*base, *path))}: {subject} {describe(thing)}{ending}"


def _doubt_of_replacement(thing: NamedThing, shown: list[str]) -> str | None:
    """A spare model is seldom called before it is needed, so the price list must vouch for its name.

    That list says nothing of a private model's spare.
    """
    if listed_price(thing.name) is not None or listed_price(thing.replaces) is None:
        return None
    meant = near_miss(thing.name, {*shown, *listed_models()} - {thing.replaces})
    return ", nor is it in the price list" + (f"; did you mean {meant!r}?" if meant else ".")
