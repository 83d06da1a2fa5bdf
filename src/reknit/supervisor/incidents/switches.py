"""What operators have turned off."""

from dataclasses import dataclass, field
from typing import Final

from reknit.protocol.records import Scope
from reknit.replies import Silence
from reknit.store.state import StateStore

SWITCHES: Final = "switches"  # their key in the state store


@dataclass(slots=True)
class Switches:
    """The pause and the silences that operators have set."""

    paused_by: str | None = None
    silences: list[Silence] = field(default_factory=list)

    def silenced(self, scope: Scope, failure: str, now: float) -> bool:
        """Whether a failure mode is silenced in this service now."""
        return any(silence.until > now and silence.covers(scope, failure) for silence in self.silences)


def stored_switches(state_store: StateStore) -> Switches:
    """The switches as they were last stored."""
    return state_store.remembered(SWITCHES, Switches) or Switches()
