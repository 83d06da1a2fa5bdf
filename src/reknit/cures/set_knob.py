"""The `set_knob` cure."""

from typing import Any

from reknit.cures.base import Cure, NamedThing, Option, Params, entry_of
from reknit.cures.ports import IncidentFacts
from reknit.cures.registry import register
from reknit.protocol.leases import Lease


@register
class SetKnob(Cure):
    """Gives other `values` to settings that the agent reads with `reknit.knob`."""

    name = "set_knob"
    position = 3
    may_lower_quality = True
    options = (Option("values", dict[str, bool | int | float | str], bounds={"min_length": 1}),)

    def things_named(self, params: Params) -> list[NamedThing]:
        """Its knobs."""
        return [NamedThing("knob", name) for name in params["values"]]

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The knobs that it sets."""
        return {f"the knob {name}" for name in params["values"]}

    def knob_value(self, knob: str, lease: Lease) -> Any:
        """The value that the lease gives this knob."""
        return entry_of(lease, "values", knob)
