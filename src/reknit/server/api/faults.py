"""The demo's switches. Only a supervisor that `reknit demo` started knows where they are."""

import os
from dataclasses import dataclass
from typing import Final
from urllib.parse import quote

import httpx2
import msgspec
from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from reknit.server.auth import OPERATOR, VIEWER

URL_VARIABLE: Final = "REKNIT_DEMO_URL"
TOKEN_VARIABLE: Final = "REKNIT_DEMO_TOKEN"

router = APIRouter(prefix="/api/v1/demo/faults", include_in_schema=False)


@dataclass(frozen=True, slots=True)
class FaultSwitch:
    """One of the demo's faults, and whether it is on."""

    name: str
    story: str
    cure: str
    on: bool


class SwitchRequest(BaseModel):
    """Whether a fault is to be on."""

    on: bool


def in_demo() -> bool:
    """Whether the demo started this supervisor."""
    return bool(os.environ.get(URL_VARIABLE))


@router.get("", dependencies=[VIEWER])
def list_faults() -> list[FaultSwitch]:
    """The demo's faults."""
    return _ask("GET", "/faults")


@router.post("/{name}", dependencies=[OPERATOR])
def switch_fault(name: str, body: SwitchRequest) -> list[FaultSwitch]:
    """Turn a fault on or off."""
    return _ask("POST", f"/faults/{quote(name, safe='')}", body)


def _ask(method: str, path: str, body: SwitchRequest | None = None) -> list[FaultSwitch]:
    if not in_demo():
        raise HTTPException(404, "Only the demo has faults to switch. Start it with `reknit demo --watch`.")
    try:
        reply = httpx2.request(
            method,
            os.environ[URL_VARIABLE] + path,
            json=body and body.model_dump(),
            headers={"Authorization": f"Bearer {os.environ.get(TOKEN_VARIABLE)}"},
            trust_env=False,
        )
    except httpx2.TransportError:
        raise HTTPException(503, "The demo's switches do not answer.") from None
    if reply.status_code == 404:
        raise HTTPException(404, "The demo has no such fault.")
    return msgspec.json.decode(reply.raise_for_status().content, type=list[FaultSwitch])
