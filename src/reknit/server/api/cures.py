"""Cures in force, and what an operator can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Final

import msgspec
from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel, ConfigDict, Field, model_validator

from reknit.config.cures import CureEntry
from reknit.config.units import Duration
from reknit.replies import CureOverview
from reknit.server.auth import VIEWER, Operator
from reknit.server.services import Running
from reknit.store.incidents import Incident
from reknit.supervisor.controls import Controls
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.incidents.switches import stored_switches

REFUSALS: Final[dict[int | str, dict[str, Any]]] = {
    404: {"description": "What it names is not known; the reply lists what is"},
    409: {"description": "Refused, with the reason"},
}
router = APIRouter(prefix="/api/v1", tags=["Cures"], responses=REFUSALS)


class ActionBody(BaseModel):
    """The body of an operator's request. It has no unknown key, and no text that could not be stored."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _can_be_stored(cls, value: object) -> object:
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise HTTPException(422, "The request holds text that is not valid Unicode.") from None
        return value


class ApplyCureRequest(ActionBody):
    """A cure to apply by hand, and where."""

    cure: Annotated[str | CureEntry, Field(union_mode="left_to_right")]  # a name, or a name with its options
    service: str
    environment: str | None = None
    failure: str  # the mode whose measure judges the cure
    target: str | None = None


class ExtendCureRequest(ActionBody):
    """How much longer a lease is to last."""

    by: Duration


class SilenceRequest(ActionBody):
    """A failure mode to silence, where and for how long."""

    failure: str
    service: str | None = None
    environment: str | None = None
    lasting: Duration | None  # null ends the silence


@contextmanager
def refusals() -> Iterator[None]:
    """Turn the supervisor's refusals into HTTP errors."""
    try:
        yield
    except (Refused, UnknownTarget) as error:
        message = str(error) if str(error).endswith("?") else f"{error}."
        raise HTTPException(409 if isinstance(error, Refused) else 404, message) from None


def _controls(services: Running, caller: Operator) -> Iterator[Controls]:
    with refusals():
        yield Controls(services.supervisor, caller.name)


Acting = Annotated[Controls, Depends(_controls, scope="function")]


@router.get("/cures", dependencies=[VIEWER])
def list_cures(services: Running) -> CureOverview:
    """The cures in force or proposed, with silences and the latest actions."""
    switches = stored_switches(services.state_store)
    now = services.supervisor.clock()
    return CureOverview(
        paused_by=switches.paused_by,
        silences=[silence for silence in switches.silences if silence.until > now],
        incidents=[one for one in services.state_store.open_incidents() if one.in_force or one.proposal],
        actions=services.state_store.actions(limit=20),
    )


@router.post("/cures")
def apply_cure(controls: Acting, body: ApplyCureRequest) -> Incident:
    """Apply a cure by hand. It is verified like any other."""
    return controls.apply(
        body.cure, service=body.service, environment=body.environment, failure=body.failure, target=body.target
    )


@router.post("/incidents/{id}/approve")
def approve_proposal(controls: Acting, id: str) -> Incident:
    """Apply the cure that a dry run proposed."""
    return controls.approve(id)


@router.post("/cures/{id}/extend")
def extend_cure(controls: Acting, id: str, body: ExtendCureRequest) -> Incident:
    """Lengthen a lease, named by its id or its incident's."""
    return controls.extend(id, body.by)


@router.post("/cures/{id}/revert")
def revert_cure(controls: Acting, id: str) -> Incident:
    """End a cure, named by its lease's id or its incident's."""
    return controls.revert(id)


@router.post("/silences", status_code=204)
def silence_mode(controls: Acting, body: SilenceRequest) -> None:
    """Open no incident for a failure mode, for a time."""
    controls.silence(body.failure, body.lasting or 0.0, service=body.service, environment=body.environment)


@router.post("/pause", status_code=204)
def pause(controls: Acting) -> None:
    """No new cure is applied until `resume`. Those in force are still judged, renewed and reverted."""
    controls.pause(True)


@router.post("/resume", status_code=204)
def resume(controls: Acting) -> None:
    """End a pause."""
    controls.pause(False)


@router.post("/test-page")
def send_test_page(controls: Acting) -> list[str | None]:
    """Page every channel, and resolve the page. Gives each channel's error, or null, in the configuration's order."""
    return controls.test_page()
