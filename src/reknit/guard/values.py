"""Values that a cure can change, and scores."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, Final, TypeVar

from reknit.cures import cure_named
from reknit.guard import state
from reknit.guard.active import active_guard
from reknit.guard.runs import RunState, emit_score, open_frame
from reknit.protocol import names
from reknit.protocol.leases import Lease

T = TypeVar("T")

_LONGEST_LIST: Final = 200  # characters


def knob(name: str, default: T) -> T:
    """A setting that the `set_knob` cure or a rollout may change for the run under way.

    Args:
        name: The knob's name, as the cure's `values` give it.
        default: Its value without a cure. A cure's value must have the same type.

    Example:
        documents = search(query, limit=reknit.knob("max_docs", 15))
    """
    if (run := _run_for("knob", name)) is None:
        return default
    value: Any = default
    for lease in run.cures():
        if (wanted := cure_named(lease.cure).knob_value(name, lease)) is None:
            continue
        if (fitted := _like(default, wanted)) is None:
            run.guard.warn(f"{lease.cure} gives {name} the value {wanted!r}, which is no {type(default).__name__}")
        elif fitted != value:
            _changed(run, lease, "knob", name, f"{default} -> {fitted}")
            value = fitted
    run.span.set_attribute(names.KNOB_PREFIX + name, value)
    if type(value) is float and value.is_integer():
        run.span.set_attribute(names.WHOLE_FLOAT_PREFIX + name, True)
    chosen: T = value
    return chosen


def prompt(name: str, versions: Mapping[str, T], *, current: str) -> T:
    """The current version of a prompt, or the one that the `roll_back_prompt` cure or a rollout chooses.

    Args:
        name: The prompt's name.
        versions: Each version that the code still has, by its label.
        current: The label of the version to use.

    Example:
        system = reknit.prompt("answer", {"v1": "Be brief.", "v2": "Be brief, and cite."}, current="v2")
    """
    if current not in versions:
        raise ValueError(f"the prompt {name!r} has no version {current!r}; it has {', '.join(map(repr, versions))}")
    if (run := _run_for("prompt", name)) is None:
        return versions[current]
    version = current
    for lease in run.cures():
        if (wanted := cure_named(lease.cure).prompt_version(name, lease)) is None:
            continue
        if (found := next((key for key in versions if str(key) == wanted), None)) is None:
            run.guard.warn(f"the prompt {name} cannot go back to {wanted}, which this code no longer has")
        elif found != version:
            _changed(run, lease, "prompt", name, f"{current} -> {found}")
            version = found
    run.span.set_attribute(names.PROMPT_PREFIX + name, str(version))
    if len(listed := "\n".join(map(str, versions))) <= _LONGEST_LIST:  # part of a list would deny the rest
        run.span.set_attribute(names.VERSIONS_PREFIX + name, listed)
    return versions[version]


def score(run_id: str, name: str, value: float) -> None:
    """Score a run from 0 to 1, at any time, from any process of the same service.

    Args:
        run_id: The `id` of what `reknit.run` gave.
        name: The score's name. Scores of one name are compared with each other.
        value: From 0, the worst, to 1.

    Example:
        reknit.score(run.id, "thumbs", 1)
    """
    record_score(active_guard(), run_id, name, value)


def record_score(guard: state.GuardState, run_id: str, name: str, value: float) -> None:
    """Score a run of this guard's service."""
    if not isinstance(run_id, str) or not re.fullmatch(r"[0-9a-f]{16}([0-9a-f]{16})?", run_id.lower()):
        raise ValueError(f"{run_id!r} is not a run's id; pass the `id` of what `reknit.run` gave")
    if guard is state.IDLE:
        guard.warn("a score goes nowhere until reknit.init() is called")
    frame = open_frame()
    if frame is not None and frame.run.id == run_id:
        frame.run.score(name, value)
    else:
        emit_score(guard, {names.RUN_ID: run_id.lower()}, name, value, None)


def _run_for(kind: str, name: str) -> RunState | None:
    frame = open_frame()
    if frame is None and state.guard.on:
        state.guard.warn(f"the {kind} {name} is read outside any run, where no cure can change it")
    return frame.run if frame is not None and frame.run.guard.on else None


def _changed(run: RunState, lease: Lease, kind: str, name: str, how: str) -> None:
    change = f"{kind} {name} {how}"
    if change not in run.said:
        run.said.add(change)
        run.cured(run.span, lease.cure, change, lease)
        if lease.keeps_sides:  # so that a proved rollout can say which line to change
            caller = sys._getframe(2)
            place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
            run.span.set_attribute(f"{names.SOURCE_PREFIX}{kind}.{name}", place)


def _like(default: object, value: Any) -> Any:
    """The value in the default's type, or None: a cure must not hand the agent something that breaks it."""
    if default is None or type(value) is type(default):
        return value
    if type(default) is float and type(value) is int:
        return float(value)
    if type(default) is int and type(value) is float and value.is_integer():
        return int(value)
    return None
