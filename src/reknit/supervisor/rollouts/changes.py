"""What each kind of change is as a lease, and how it shows in a run."""

from dataclasses import dataclass
from typing import Any, Final

from reknit.cures import Cure, cure_named
from reknit.protocol import names
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.inventory.record import knob_in

# The cure whose lease makes each kind of change, and the option that holds it. A deployer makes a release.
_CURES: Final = {
    "model": ("switch_model", "models"),
    "prompt": ("roll_back_prompt", "prompts"),
    "knob": ("set_knob", "values"),
}


@dataclass(frozen=True, slots=True)
class _WholeService:
    """What a cure is told of a rollout in place of an incident."""

    service: str = ""
    failure: str = ""
    target_kind: str = "service"
    target: str = ""
    threshold: float | None = None


def cure_of(change: RolloutChange) -> tuple[Cure, dict[str, Any]]:
    """The cure that guards make a change with, and its options. A release has none."""
    name, option = _CURES[change.kind]
    return cure_named(name), {option: {change.name: change.value}}


def claims_of(change: RolloutChange) -> tuple[set[str], set[str]]:
    """What a change touches and what it relies on, in the words that cures use."""
    if change.kind == "release":
        return set(), set()
    cure, params = cure_of(change)
    return cure.touches(params, _WholeService()), cure.relies_on(params, _WholeService())


def conflict(change: RolloutChange, touched: set[str], relied_on: set[str]) -> str | None:
    """What a change would share with a cure or another change that touches and relies on these, if anything."""
    touches, relies_on = claims_of(change)
    return min(((touches | relies_on) & touched) or (touches & relied_on), default=None)


def concerns(change: RolloutChange, run: ObservedRun) -> bool:
    """Whether a run used what is changed. Others would dilute the difference, and so hide harm."""
    if change.kind == "model":
        return f"{names.MODEL_CALL} {change.name}" in run.last_calls
    return change.kind == "release" or _attribute(change) in run.attributes


def was_applied(change: RolloutChange, lease_id: str, run: ObservedRun) -> bool:
    """Whether a treated run is seen to have had the change in full."""
    if change.kind == "release":
        return True
    if change.kind == "model" and (run.switch_ignored or change.name in run.models):
        return False
    return run.lists(names.ACTED, lease_id)


def is_in_code(change: RolloutChange, lease_id: str, run: ObservedRun) -> bool:
    """Whether a run made the change by itself."""
    if change.kind == "model":
        return f"{names.MODEL_CALL} {change.value}" in run.last_calls and not concerns(change, run)
    if change.kind == "release":
        return False
    return value_in(change, run) == change.value and not run.lists(names.ACTED, lease_id)


def value_in(change: RolloutChange, run: ObservedRun) -> object:
    """The version of the prompt, or the value of the knob, that a run used."""
    return knob_in(run.attributes, change.name) if change.kind == "knob" else run.attributes.get(_attribute(change))


def place_in_code(change: RolloutChange, run: ObservedRun) -> str | None:
    """The file and line at which a treated run read the prompt or the knob."""
    place = run.attributes.get(f"{names.SOURCE_PREFIX}{change.kind}.{change.name}")
    return place if isinstance(place, str) else None


def how_to_adopt(change: RolloutChange, place: str | None) -> str:
    """The line of code that makes a change for good."""
    if change.kind == "release":
        return f"Promote release {change.value}."
    if change.kind == "model":
        return f'Where the code asks for "{change.name}", write model="{change.value}".'
    where = f"At {place}" if place else "In the code"
    if change.kind == "prompt":
        return f'{where}, write reknit.prompt("{change.name}", ..., current="{change.value}").'
    return f'{where}, write reknit.knob("{change.name}", {change.value!r}).'


def _attribute(change: RolloutChange) -> str:
    return (names.PROMPT_PREFIX if change.kind == "prompt" else names.KNOB_PREFIX) + change.name
