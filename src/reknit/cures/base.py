"""The record that every cure fills in."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple

from reknit.cures.ports import CureDelivery, IncidentFacts, ModelRequest, PromptHistory, Resources
from reknit.protocol.leases import Lease

Params = Mapping[str, Any]  # a cure's options and their values, as JSON
Applier = Literal["guard", "supervisor", "person"]
# A model is one that the agent asks for, a replacement one that calls are sent to instead, and a version a prompt's.
NameKind = Literal["model", "replacement", "tool", "prompt", "version", "knob"]

REQUIRED: Final = ...


class CureRefused(Exception):
    """The reason that a cure does not suit an incident, in words for the person who is told."""


@dataclass(frozen=True, slots=True)
class Option:
    """One option of a cure, from which the configuration's validation is built.

    Attributes:
        name: Its key in the configuration, and in a lease's `params`.
        type: Its annotation, such as `int | None`.
        default: Its value if it is left out, or `REQUIRED`.
        bounds: Any of `ge`, `gt`, `le`, `lt`, `min_length` and `max_length`.
        is_url: Whether the string must be an HTTP address.
        check: Returns the value, or raises a ValueError that says how to write it.
        filled_in: Whether `Cure.fill_in` always replaces the default, so that a lease cannot do without a value.
    """

    name: str
    type: Any
    default: Any = REQUIRED
    bounds: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    is_url: bool = field(default=False, kw_only=True)
    check: Callable[[Any], Any] | None = field(default=None, kw_only=True)
    filled_in: bool = field(default=False, kw_only=True)


class NamedThing(NamedTuple):
    """Something of the agent's that an option names, and which must be spelt as the agent spells it."""

    kind: NameKind
    name: str
    prompt: str = ""  # whose version it is
    replaces: str = ""  # the model whose replacement it is


class RunLimits(NamedTuple):
    """The limits that a cure puts on each run. None sets no limit."""

    steps: int | None
    usd: float | None


class Cure:
    """A kind of cure: its options, traits, conflicts, effect and wording.

    A subclass sets the attributes and overrides the hooks that concern it. Every other hook does nothing, so
    the guard and the supervisor call a hook on any cure without asking which it is. A cure keeps no state.
    """

    name: str
    position: int = 100  # where it comes in a list of cures
    options: tuple[Option, ...] = ()

    applied_by: Applier = "guard"  # under a lease; the supervisor applies those that act outside the agent
    needs_tool: bool = False  # the incident's target must be a tool
    may_hold_out: bool = True  # some runs may go without it, for comparison
    narrow: bool = False  # with a tool or a model as its target, it reaches only the runs that call that one
    spares_healthy_names: bool = False  # it covers only the run names that have the fault
    stops_runs: bool = False  # a run that it acts on may end early, by design
    may_lower_quality: bool = False  # it changes what the model reads, or which model it is
    changes_model: bool = False  # so a reply can show that it did not happen
    stops_loops: bool = False  # it turns on loop stopping
    asks_person: bool = False  # a plan's violations go to a person

    # Checking and completing the options

    def check_lease_options(self, given: Collection[str]) -> None:
        """Raise a TypeError unless these names make a whole lease with no supervisor. `tool` names the target."""
        target = {"tool"} if self.needs_tool else set()
        known = target | {option.name for option in self.options}
        needed = target | {option.name for option in self.options if option.default is REQUIRED or option.filled_in}
        if not needed <= set(given) <= known:
            raise TypeError(f"{self.name} takes {', '.join(sorted(known)) or 'no options'}")

    def unfit_for(self, params: Params, failure: str) -> str | None:
        """Why a configuration cannot list the cure, with these options, under this failure mode."""
        return None

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options, with those that the configuration left open worked out. Raises CureRefused."""
        return dict(params)

    def provider_named(self, params: Params) -> str | None:
        """The provider that an agent must have declared to take the cure, if any."""
        return None

    def things_named(self, params: Params) -> list[NamedThing]:
        """The models, prompts and knobs in the options, so that one which the agent never shows is warned of."""
        return []

    # Conflicts and wording

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """What the cure changes, in words. No two cures in force share any of it."""
        return {f"{self.name} on {incident.target or incident.service}"}

    def relies_on(self, params: Params, incident: IncidentFacts) -> set[str]:
        """What the cure needs unchanged. Another cure may rely on it too, but not touch it."""
        return set()

    def describe(self, params: Params) -> str:
        """The cure in words, without the options of an outside action, which can hold secrets."""
        if self.applied_by != "guard":
            return self.name
        changes = []
        for name, value in params.items():
            if isinstance(value, dict):
                changes += [f"{key} → {item}" for key, item in value.items()]
            elif isinstance(value, int | float):
                changes.append(f"{name} {value:g}")
            elif value is not None:
                changes.append(f"{name} {value}")
        return f"{self.name} ({', '.join(changes)})" if changes else self.name

    # Effects in the guard, for each lease that a run is treated with

    def change_prompt(self, request: ModelRequest, lease: Lease) -> None:
        """Change what a model call says. A lease whose target is a model sees only the calls that ask for it."""

    def route_request(self, request: ModelRequest, lease: Lease) -> None:
        """Change where a model call goes, once its prompt is final. A model target confines it likewise."""

    def blocks_tool(self, tool: str, lease: Lease) -> bool:
        """Whether this tool must not be called."""
        return False

    def run_limits(self, lease: Lease) -> RunLimits | None:
        """The limits to add to the run's own."""
        return None

    def knob_value(self, knob: str, lease: Lease) -> Any:
        """The value that this knob is to have, or None to leave it."""
        return None

    def prompt_version(self, prompt: str, lease: Lease) -> str | None:
        """The version of this prompt to use, or None to leave it."""
        return None

    # Effects in the supervisor

    def check_ready(self, params: Params, resources: Resources) -> None:
        """Raise now what every delivery would."""

    def deliver(self, params: Params, delivery: CureDelivery) -> None:
        """Apply the cure or undo it, as the delivery says."""


def entry_of(lease: Lease, option: str, key: str) -> Any:
    """One entry of an option that is a mapping; None if it is absent, or the lease is malformed."""
    entries = lease.params.get(option)
    return entries.get(key) if isinstance(entries, Mapping) else None
