"""`reknit.checkpoint`, `reknit.restore` and `reknit.violations`."""

from copy import copy
from os import urandom
from typing import TYPE_CHECKING, Any, Final

import msgspec

from reknit.guard.active import active_guard
from reknit.guard.runs import open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import plan_names

if TYPE_CHECKING:
    from reknit.guard.plans.state import PlanState

LARGEST: Final = 64 * 2**20  # bytes


def checkpoint(label: str, state: Any = None, *, safe: bool = True) -> str | None:
    """Save the run's state to disk, and give the checkpoint's id. A rollback keeps the writes made before it.

    Args:
        label: What has been done so far, for people.
        state: Anything that JSON can hold, dataclasses and pydantic models included.
        safe: False for a state that may already hold a bad decision. A rollback passes it by; a restart does not.

    Example:
        reknit.checkpoint("searched", {"flights": flights})
    """
    if not isinstance(label, str) or not label:
        raise TypeError('a checkpoint needs a label, as in reknit.checkpoint("searched", {"flights": flights})')
    if (plan_state := _required("checkpoint")) is None:
        return None
    frame = open_frame()
    refusal = frame.refusal() if frame else None
    if refusal is not None:
        raise copy(refusal)  # a state reached by way of a refused call is no place to come back to
    from reknit.guard.plans import entries

    span = LiveSpan(plan_names.CHECKPOINT_CREATED, {})
    try:
        encoded = entries.data(state)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"the checkpoint {label!r} must hold what JSON can: {error}") from None
    if len(encoded) > LARGEST:
        raise ValueError(f"the checkpoint {label!r} is larger than {LARGEST // 2**20} MiB")
    with plan_state.lock:
        journal = plan_state.journal
        if journal.store is None and plan_state.live:
            _make_durable(plan_state)
        id = urandom(8).hex()
        saved = entries.CheckpointSaved(
            id, plan_state.run.id, text(label), encoded, journal.step, safe, len(journal.calls), journal.ahead()
        )
        with plan_state.recording():
            journal.add(saved)
    plan_state.emit_checkpoint(span, saved)
    return id


def restore(kind: Any = Any) -> Any:
    """The state to carry on from, after a rollback or a restart under the same key; None if there is no checkpoint.

    Args:
        kind: The type to read it as, such as a dataclass or a pydantic model; by default, plain JSON data.

    Example:
        state = reknit.restore() or {"flights": search("LHR", "JFK")}
    """
    if (plan_state := _required("restore")) is None:
        return None
    with plan_state.lock:
        if not plan_state.journal.checkpoints:
            return None
        saved = plan_state.journal.checkpoints[-1]
        plan_state.journal.skip_to(saved)
    if saved.run_id != plan_state.run.id and not plan_state.rolled_back_here:
        plan_state.emit_checkpoint(LiveSpan(plan_names.CHECKPOINT_RESTORED, {plan_names.RESUMED: True}), saved)
    return msgspec.json.decode(saved.state, type=kind, dec_hook=_as_model)


def violations() -> list[str]:
    """Why this run has been rolled back so far, oldest first. Its model calls are told the same without your help.

    Example:
        limit = 300 if reknit.violations() else 400
    """
    plan_state = _current()
    return list(plan_state.journal.rollback_reasons) if plan_state else []


def _as_model(model: Any, value: Any) -> Any:
    return model.model_validate(value)


def _current() -> "PlanState | None":
    from reknit.guard.plans.attempts import attempt_in  # late, as are the others: it keeps `import reknit` light

    attempt = attempt_in(open_frame())
    return attempt.plan_state if attempt else None


def _required(doing: str) -> "PlanState | None":
    if (plan_state := _current()) is not None:
        return plan_state
    if active_guard().on:
        raise RuntimeError(f"reknit.{doing} works inside a reknit.run that has a plan or a key")
    return None


def _make_durable(plan_state: "PlanState") -> None:
    """A run without a key cannot be resumed, so it loses only its record if the disk refuses."""
    from reknit.guard.plans.files import LocalStore

    try:
        plan_state.journal.keep_in(LocalStore((plan_state.run.id, urandom(8).hex()), plan_state.run.id, shared=False))
    except Exception as error:
        plan_state.run.guard.fault("writing a checkpoint to disk", error)
