"""Alerts from SigNoz, in Alertmanager's form."""

import base64
from typing import Final, Literal

import msgspec
from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from reknit.server.auth import SECURITY, authorise
from reknit.server.ingest.bodies import read_body
from reknit.server.services import Running
from reknit.supervisor.alerts import Alert, Outcome

router = APIRouter(tags=["Webhooks"])

MAX_ALERTS: Final = 1000  # in one delivery


class _Alert(msgspec.Struct, rename="camel"):
    status: Literal["firing", "resolved"]
    labels: dict[str, str]
    annotations: dict[str, str] | None = None
    fingerprint: str = ""
    starts_at: str = ""
    url: str = msgspec.field(default="", name="generatorURL")


class _Delivery(msgspec.Struct):
    alerts: list[_Alert]


@router.post("/webhooks/signoz", openapi_extra={"security": SECURITY})
async def receive_alerts(request: Request, services: Running) -> dict[str, list[Outcome]]:
    """Takes the webhook token as a bearer token, or as the password of basic authentication.

    Says what each alert led to. An alert is a hint: Reknit measures for itself before it acts.
    """
    authorise(services.tokens, _as_bearer(request.headers.get("authorization", "")), "webhook")
    try:
        delivery = msgspec.json.decode(await read_body(request), type=_Delivery)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"The body is not an Alertmanager message: {error}") from None
    if len(delivery.alerts) > MAX_ALERTS:
        raise HTTPException(413, f"A delivery may hold {MAX_ALERTS:,} alerts; set max_alerts on the channel.")
    return {"outcomes": await run_in_threadpool(services.alerts.receive, [_read(alert) for alert in delivery.alerts])}


def _as_bearer(authorization: str) -> str:
    scheme, _, credentials = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization
    try:
        return "Bearer " + base64.b64decode(credentials).decode().partition(":")[2]
    except ValueError:
        return ""


def _read(alert: _Alert) -> Alert:
    notes = alert.annotations or {}
    return Alert(
        episode=f"{alert.fingerprint or sorted(alert.labels.items())} {alert.starts_at}",
        firing=alert.status == "firing",
        labels=alert.labels,
        summary=notes.get("summary") or notes.get("description") or "",
        url=alert.url,
    )
