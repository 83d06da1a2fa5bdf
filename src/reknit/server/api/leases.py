"""The long poll by which agents pull their leases. A held request costs one future and one timer."""

import asyncio
from dataclasses import replace
from typing import Any, Final

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from reknit.protocol.leases import Pull, PullReply
from reknit.server.auth import SECURITY, authorise
from reknit.server.ingest.bodies import read_body
from reknit.server.services import Services

router = APIRouter(tags=["Agents"])

_PULL: Final = msgspec.json.Decoder(Pull)


def _pull_schema() -> dict[str, Any]:
    _, parts = msgspec.json.schema_components([Pull])
    parts["Pull"]["properties"]["starts"]["items"] = parts["Start"]
    parts["Pull"]["properties"]["open_calls"]["items"] = parts["OpenCall"]
    parts["Pull"]["properties"]["spent_today"]["anyOf"] = [parts["DaySpend"], {"type": "null"}]
    return {"required": True, "content": {"application/json": {"schema": parts["Pull"]}}}


# It takes the bare request, since a thousand agents may each call it twice a second.
@router.post(
    "/api/v1/leases/pull", response_model=PullReply, openapi_extra={"security": SECURITY, "requestBody": _pull_schema()}
)
async def pull_leases(request: Request) -> Response:
    """Every lease in force for the agent. While `revision` is current, the answer waits for a change."""
    services: Services = request.app.state.services
    authorise(services.tokens, request.headers.get("authorization"), "agent")
    try:
        pull = _PULL.decode(await read_body(request))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"The body is not a pull: {error}") from None

    supervisor = services.supervisor
    changed = services.leases_changed
    if pull.starts:  # only then does it wait for the disk
        await run_in_threadpool(supervisor.report, pull)
    else:
        supervisor.report(pull)

    spend = None
    if pull.spent or pull.spent_today:
        spend = await run_in_threadpool(supervisor.share_spend, pull)

    if supervisor.may_be_behind(pull):
        await run_in_threadpool(supervisor.read_snapshot)

    changed.attach()
    reply = supervisor.reply_to(pull)
    if pull.wait and not pull.leaving:
        clock = asyncio.get_running_loop().time
        deadline = clock() + supervisor.hold_seconds(pull)
        while reply.revision == pull.revision and not changed.closed:
            left = deadline - clock()
            if left <= 0.002:
                break
            await changed.wait(left)
            reply = supervisor.reply_to(pull)
    if spend is not None:
        reply = replace(spend, revision=reply.revision, leases=reply.leases)
    return Response(msgspec.json.encode(reply), media_type="application/json")
