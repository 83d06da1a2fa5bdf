"""Cures in force, an incident's report, and what an operator can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Final

import msgspec
from fastapi import APIRouter, Depends, HTTPException
from pydantic import BaseModel, ConfigDict, Field, model_validator

from reknit.config.cures import CureEntry
from reknit.config.units import Duration
from reknit.replies import CureOverview, IncidentReport
from reknit.server.api.reports import get_incident
from reknit.server.auth import VIEWER, Operator
from reknit.server.services import Running
from reknit.store.incidents import Incident
from reknit.supervisor.controls import Controls
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.incidents.report import markdown
from reknit.supervisor.incidents.switches import stored_switches

_REFUSALS: Final[dict[int | str, dict[str, Any]]] = {
    404: {"description": "What it names is not known; the reply lists what is"},
    409: {"description": "Refused, with the reason"},
}
router = APIRouter(prefix="/api/v1", tags=["Cures"], responses=_REFUSALS)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _can_be_stored(cls, value: object) -> object:
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise HTTPException(422, "The request holds text that is not valid Unicode.") from None
        return value


class Application(_Body):
    cure: Annotated[str | CureEntry, Field(union_mode="left_to_right")]  # a name, or a name with its options
    service: str
    environment: str | None = None
    failure: str  # the mode whose measure judges the cure
    target: str | None = None


class Extension(_Body):
    by: Duration


class Silencing(_Body):
    failure: str
    service: str | None = None
    environment: str | None = None
    lasting: Duration | None  # null ends the silence


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (Refused, UnknownTarget) as error:
        raise HTTPException(409 if isinstance(error, Refused) else 404, f"{error}.") from None


def _controls(services: Running, caller: Operator) -> Iterator[Controls]:
    with refusals():
        yield Controls(services.supervisor, caller.name)


Acting = Annotated[Controls, Depends(_controls, scope="function")]


@router.get("/cures", dependencies=[VIEWER])
def list_cures(services: Running) -> CureOverview:
    switches = stored_switches(services.state_store)
    now = services.supervisor.clock()
    return CureOverview(
        paused_by=switches.paused_by,
        silences=[silence for silence in switches.silences if silence.until > now],
        incidents=[one for one in services.state_store.open_incidents() if one.in_force or one.proposal],
        actions=services.state_store.actions(limit=20),
    )


@router.get("/incidents/{id}/report", dependencies=[VIEWER])
def get_report(services: Running, id: str) -> IncidentReport:
    incident = get_incident(services, id)
    return IncidentReport(markdown=markdown(incident), incident=incident)


@router.post("/cures")
def apply_cure(controls: Acting, body: Application) -> Incident:
    """It is verified like any other."""
    return controls.apply(
        body.cure, service=body.service, environment=body.environment, failure=body.failure, target=body.target
    )


@router.post("/incidents/{id}/approve")
def approve_proposal(controls: Acting, id: str) -> Incident:
    return controls.approve(id)


@router.post("/cures/{id}/extend")
def extend_cure(controls: Acting, id: str, body: Extension) -> Incident:
    """By the lease's id, or the incident's."""
    return controls.extend(id, body.by)


@router.post("/cures/{id}/revert")
def revert_cure(controls: Acting, id: str) -> Incident:
    """By the lease's id, or the incident's."""
    return controls.revert(id)


@router.post("/silences", status_code=204)
def silence_mode(controls: Acting, body: Silencing) -> None:
    controls.silence(body.failure, body.lasting or 0.0, service=body.service, environment=body.environment)


@router.post("/pause", status_code=204)
def pause(controls: Acting) -> None:
    """No new cure is applied until `resume`. Those in force are still judged, renewed and reverted."""
    controls.pause(True)


@router.post("/resume", status_code=204)
def resume(controls: Acting) -> None:
    controls.pause(False)


@router.post("/test-page")
def send_test_page(controls: Acting) -> list[str | None]:
    """Page every channel, and resolve the page. Gives each channel's error, or null, in the configuration's order."""
    return controls.test_page()
