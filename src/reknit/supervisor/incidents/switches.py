"""What operators have turned off."""

from dataclasses import dataclass, field
from typing import Final

from reknit.common.time import Time
from reknit.protocol.records import Scope
from reknit.store.state import StateStore

SWITCHES: Final = "switches"  # their key in the state store


@dataclass(frozen=True, slots=True, kw_only=True)
class Silence:
    failure: str
    service: str | None = None  # None is every service
    environment: str | None = None
    until: Time
    by: str

    def covers(self, scope: Scope, failure: str) -> bool:
        place = self.service in (None, scope.service) and self.environment in (None, scope.environment)
        return place and failure == self.failure


@dataclass(slots=True)
class Switches:
    paused_by: str | None = None
    silences: list[Silence] = field(default_factory=list)

    def silenced(self, scope: Scope, failure: str, now: float) -> bool:
        return any(silence.until > now and silence.covers(scope, failure) for silence in self.silences)


def stored_switches(state_store: StateStore) -> Switches:
    return state_store.remembered(SWITCHES, Switches) or Switches()
