"""Rollouts: what they have found, and what an operator can do."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException
from pydantic import Field, StrictBool, StrictFloat, StrictInt, model_validator

from reknit.config.units import Duration
from reknit.evidence.attributes import label
from reknit.server.api.cures import REFUSALS, ActionBody, refusals
from reknit.server.api.reports import Limit
from reknit.server.auth import VIEWER, Operator
from reknit.server.services import Running
from reknit.store.rollouts import DEFAULT_MARGIN, ChangeKind, Rollout, RolloutChange
from reknit.supervisor.rollouts.controls import RolloutControls

router = APIRouter(prefix="/api/v1/rollouts", tags=["Rollouts"], responses=REFUSALS)

Name = Annotated[str, Field(min_length=1, max_length=200)]


class ChangeRequest(ActionBody):
    """What the new side does differently."""

    kind: ChangeKind
    name: Annotated[str, Field(max_length=200, description="The old model, the prompt or the knob.")] = ""
    value: Annotated[
        Annotated[str, Field(max_length=2000)] | StrictBool | StrictInt | StrictFloat,
        Field(description="The new model, the prompt's version, the knob's value, or the release."),
    ]

    @model_validator(mode="after")
    def _is_whole(self) -> "ChangeRequest":
        if bool(self.name) == (self.kind == "release"):
            raise ValueError("a release has only a value" if self.name else f"give the name of the {self.kind}")
        if self.kind == "knob":
            return self
        if isinstance(self.value, bool | float):  # 2.10 would be read as 2.1
            raise ValueError(f"give the new {self.kind} as text, in quotes")
        text = str(self.value)
        if not text.strip():
            raise ValueError(f"give the new {self.kind}")
        if text != text.strip() or not text.isprintable():
            raise ValueError(f"the new {self.kind} {label(text)!r} has a stray space or control character")
        return self


class StartRolloutRequest(ActionBody):
    """A change to try, and what it must show."""

    service: Name
    environment: Name | None = None
    change: ChangeRequest
    margin: Annotated[float, Field(description="How much worse any outcome may be: 0.05 is 5 points.")] = DEFAULT_MARGIN
    goal: Annotated[Name | None, Field(description="`cost`, `time` or a score, in which it must be better.")] = None
    judge: Annotated[float | None, Field(gt=0, le=1, description="The share of runs for `reknit.judge`.")] = None
    lasting: Annotated[Duration | None, Field(description="The time allowed for a verdict; 7d by default.")] = None
    dry_run: Annotated[bool, Field(description="Only check it, and say how long it would take.")] = False
    reuse: Annotated[bool, Field(description="For polling: give the same rollout if it has just ended, too.")] = False

    @model_validator(mode="after")
    def _is_possible(self) -> "StartRolloutRequest":
        if not 0.001 <= self.margin <= 0.5:
            raise HTTPException(422, f"The margin is from 0.001 to 0.5, not {self.margin:g}. Write 5 points as 0.05.")
        if self.goal and not self.goal.isprintable():
            raise HTTPException(422, f"The goal {self.goal!r} has a control character.")
        if self.judge and self.change.kind == "release":
            raise HTTPException(
                422, "Reknit hands a release no lease, so set the judge's share in both releases' code."
            )
        return self


class ExtendRolloutRequest(ActionBody):
    """How long a rollout is to have from now."""

    lasting: Annotated[Duration | None, Field(description="30d by default.")] = None


def _controls(services: Running, caller: Operator) -> Iterator[RolloutControls]:
    with refusals():
        yield RolloutControls(services.supervisor, caller.name)


Acting = Annotated[RolloutControls, Depends(_controls, scope="function")]


@router.get("", dependencies=[VIEWER])
def list_rollouts(services: Running, limit: Limit = 100) -> list[Rollout]:
    """The rollouts under way, and then the latest that have ended, without their points."""
    return [replace(rollout, points=()) for rollout in services.state_store.rollouts(limit)]


@router.get("/{id}", dependencies=[VIEWER])
def get_rollout(services: Running, id: str) -> Rollout:
    """One rollout."""
    if rollout := services.state_store.rollout(label(id)):
        return rollout
    raise HTTPException(404, f"There is no rollout {label(id)!r}. `reknit rollouts` lists them.")


@router.post("")
def start_rollout(controls: Acting, body: StartRolloutRequest) -> Rollout:
    """Start a rollout. If the same one is under way, the reply is that one."""
    return controls.start(
        RolloutChange(kind=body.change.kind, name=body.change.name, value=body.change.value),
        service=body.service,
        environment=body.environment,
        margin=body.margin,
        goal=body.goal,
        judge_share=body.judge,
        seconds=body.lasting,
        dry_run=body.dry_run,
        reuse=body.reuse,
    )


@router.post("/{id}/stop")
def stop_rollout(controls: Acting, id: str) -> Rollout:
    """End a rollout, so that every session is back on the old side."""
    return controls.stop(id)


@router.post("/{id}/extend")
def extend_rollout(controls: Acting, id: str, body: ExtendRolloutRequest) -> Rollout:
    """Allow more time for a verdict or, once the change is proved, before it lapses."""
    return controls.extend(id, body.lasting)
