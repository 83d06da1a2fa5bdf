"""The refusals at a rollout's start: what the service has never used, and what something else holds."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Final

from reknit.config.mistakes import near_miss, suggest
from reknit.cures.base import NamedThing
from reknit.evidence.attributes import label
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.cluster.fleet import Presence
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.incidents.policy import Situation
from reknit.supervisor.inventory.record import Inventory, KnobValue
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.counts import GOAL_PRICES

_TYPE_NAMES: Final = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LATEST: Final = 20  # runs, that say what the code is now
_MOST_LISTED: Final = 30


def find_scope(service: str, environment: str | None, known: Collection[Scope]) -> Scope:
    """The service that was named, in the environment that was named or else its only one."""
    environments = sorted(scope.environment for scope in known if scope.service == service)
    if not environments:
        services = sorted({scope.service for scope in known})
        raise UnknownTarget(f"no service {label(service)!r} has reported; {_hint(service, services, 'none has yet')}")
    if environment is None and len(environments) > 1:
        raise UnknownTarget(f"{service} has several environments, so name one: {', '.join(environments)}")
    if environment is not None and environment not in environments:
        raise UnknownTarget(f"{service} has no environment {label(environment)!r}; {_hint(environment, environments)}")
    return Scope(service, environment or environments[0])


def check_guard(change: RolloutChange, scope: Scope, situation: Situation, presence: Presence) -> None:
    """Raise Refused unless a guard of the service can make the change."""
    if change.kind == "release":
        return
    if not situation.guard_cures:
        raise Refused(
            f"{scope} has no guard, so nothing can split its sessions; call reknit.init in it, or put it behind "
            "`reknit gateway`. To compare a canary that your deployer has split off, use --release"
        )
    if presence.heard_at and not presence.keeps_sides:
        raise Refused(
            f"no guard of {scope} can take part: each only observes, or is too old to keep a session on one side; "
            "unset REKNIT_MODE there, or upgrade Reknit"
        )


def completed(change: RolloutChange, inventory: Inventory, recent: Sequence[ObservedRun]) -> RolloutChange:
    """The change with its value in the right type. Raises unless the service has what it names."""
    if change.kind != "knob":
        change = replace(change, value=str(change.value))
    if change.kind == "release":
        return change
    if complaint := inventory.complaint(NamedThing(change.kind, change.name)):
        raise UnknownTarget(complaint.removesuffix("."))
    latest = [run for run in recent if changes.concerns(change, run)][-_LATEST:]
    if change.kind == "model":
        if change.value == change.name:
            raise Refused(f"the new model is the old one, {change.name}")
        return change
    if change.kind == "prompt":
        _check_version(change, latest)
    else:
        usual = changes.value_in(change, latest[-1]) if latest else inventory.knob_value(change.name)
        change = replace(change, value=_like(usual, change))
    own = [run for run in latest if not run.attributes.get(names.ACTED)]
    if own and all(changes.value_in(change, run) == change.value for run in own):
        raise Refused(f"the {change.kind} {change.name} is {change.value} already")
    return change


def check_goal(goal: str | None, judged: bool, baseline: Baseline, recent: Sequence[ObservedRun]) -> None:
    """Raise unless the service's runs show what the goal names. A score of the judge's may be still to come."""
    if goal == "cost" and recent and all(run.cost is None for run in recent):
        raise Refused("no recent run has a known cost, so no saving could be shown; give the guard `prices`")
    known = [*GOAL_PRICES, *sorted({name for scoring in baseline.scoring.values() for name in scoring.scores})]
    if goal is not None and goal not in known and (not judged or near_miss(goal, known)):
        raise UnknownTarget(f"the goal {label(goal)!r} is no score that the service gives; {suggest(goal, known)}")


def check_free(change: RolloutChange, situation: Situation) -> None:
    """Raise Refused if new action is paused, or a cure holds what the change needs."""
    if situation.paused_by and change.kind != "release":
        raise Refused(f"{situation.paused_by} paused all new action; run `reknit cures resume` first")
    for incident, applied in situation.applied_cures():
        claims = applied.kind.touches(applied.params, incident), applied.kind.relies_on(applied.params, incident)
        if applied.ended_at is None and (shared := changes.conflict(change, *claims)):
            raise Refused(f"the cure {applied.cure} (incident {incident.id}) holds {shared}, and comes first")


def _hint(word: str, known: Sequence[str], otherwise: str = "") -> str:
    if meant := near_miss(word, known):
        return f"did you mean {meant!r}?"
    return f"those seen are {', '.join(known[:_MOST_LISTED])}" if known else otherwise


def _check_version(change: RolloutChange, latest: Iterable[ObservedRun]) -> None:
    """Where no recent run lists its code's versions, the trial finds out instead."""
    lists = {str(run.attributes.get(names.VERSIONS_PREFIX + change.name, "")) for run in latest}
    versions = sorted({version for listed in lists for version in listed.splitlines()})
    wanted = str(change.value)
    if versions and wanted not in versions:
        raise UnknownTarget(
            f"the code has no version {label(wanted)!r} of the prompt {change.name}, so deploy that first, beside "
            f"the current one; {_hint(wanted, versions)}"
        )


def _like(usual: object, change: RolloutChange) -> KnobValue:
    """A knob's new value in the type of its usual one. A command line and a form can give only text."""
    if usual is not None and type(usual) not in _TYPE_NAMES:
        raise Refused(f"the knob {change.name} is {label(usual)}, but a rollout can give only a number, a flag or text")
    value: object = change.value
    if isinstance(value, str) and not isinstance(usual, str):
        try:
            value = json.loads(value.lower())
        except (ValueError, RecursionError):
            value = change.value
    if type(usual) is float and type(value) is int and abs(value) < 2**63:
        value = float(value)
    if type(usual) is int and type(value) is float and value.is_integer():
        value = int(value)
    wanted = type(usual) if type(usual) in _TYPE_NAMES else type(value)
    if isinstance(value, str) and wanted is str:
        return value
    if isinstance(value, int | float) and type(value) is wanted and abs(value) < 2**63:
        return value
    takes = _TYPE_NAMES.get(wanted, "a number, true or false, or text")
    raise Refused(f"the knob {change.name} takes {takes}, such as {usual!r}, and {label(change.value)!r} is not that")
