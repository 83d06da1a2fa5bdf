"""Values that a cure can change, and scores."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from reknit.guard import state
from reknit.guard.runs import Run, emit_score, open_frame
from reknit.protocol import names
from reknit.protocol.leases import Lease

T = TypeVar("T")


def knob(name: str, default: T) -> T:
    """A setting that the `set_knob` cure may change for the run under way."""
    if (run := _run_for("knob", name)) is None:
        return default
    value: Any = default
    for lease in run.cures("set_knob"):
        if (wanted := _wanted(lease, "values", name)) is None:
            continue
        if (fitted := _like(default, wanted)) is None:
            run.guard.warn(f"set_knob gives {name} the value {wanted!r}, which is no {type(default).__name__}")
        elif fitted != value:
            _changed(run, lease, f"knob {name} {default} -> {fitted}")
            value = fitted
    run.span.set_attribute(names.KNOB_PREFIX + name, value)
    chosen: T = value
    return chosen


def prompt(name: str, versions: Mapping[str, T], *, current: str) -> T:
    """The current version of a prompt, or the one that the `roll_back_prompt` cure goes back to."""
    if current not in versions:
        raise ValueError(f"the prompt {name!r} has no version {current!r}; it has {', '.join(map(repr, versions))}")
    if (run := _run_for("prompt", name)) is None:
        return versions[current]
    version = current
    for lease in run.cures("roll_back_prompt"):
        if (wanted := _wanted(lease, "prompts", name)) is None:
            continue
        if (found := next((key for key in versions if str(key) == wanted), None)) is None:
            run.guard.warn(f"the prompt {name} cannot go back to {wanted}, which this code no longer has")
        elif found != version:
            _changed(run, lease, f"prompt {name} {current} -> {found}")
            version = found
    run.span.set_attribute(names.PROMPT_PREFIX + name, str(version))
    return versions[version]


def score(run_id: str, name: str, value: float) -> None:
    """Score a run from 0 to 1, at any time, from any process of the same service."""
    if not isinstance(run_id, str) or not re.fullmatch(r"[0-9a-f]{16}([0-9a-f]{16})?", run_id.lower()):
        raise ValueError(f"{run_id!r} is not a run's id; pass the `id` of what `reknit.run` gave")
    if state.guard is state.IDLE:
        state.guard.warn("a score goes nowhere until reknit.init() is called")
    frame = open_frame()
    if frame is not None and frame.run.id == run_id:
        frame.run.score(name, value)
    else:
        emit_score(state.guard, {names.RUN_ID: run_id.lower()}, name, value, None)


def _run_for(kind: str, name: str) -> Run | None:
    frame = open_frame()
    if frame is None and state.guard.on:
        state.guard.warn(f"the {kind} {name} is read outside any run, where no cure can change it")
    return frame.run if frame is not None and frame.run.guard.on else None


def _wanted(lease: Lease, key: str, name: str) -> Any:
    given = lease.params.get(key)
    return given.get(name) if isinstance(given, Mapping) else None


def _changed(run: Run, lease: Lease, change: str) -> None:
    if change not in run.said:
        run.said.add(change)
        run.cured(run.span, lease.cure, change, lease)


def _like(default: object, value: Any) -> Any:
    """The value in the default's type, or None: a cure must not hand the agent something that breaks it."""
    if default is None or type(value) is type(default):
        return value
    if type(default) is float and type(value) is int:
        return float(value)
    return int(value) if type(default) is int and type(value) is float and value.is_integer() else None
