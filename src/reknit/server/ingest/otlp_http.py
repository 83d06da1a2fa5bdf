"""OTLP over HTTP, with the statuses and bodies that its specification prescribes."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Final, get_args

from fastapi import APIRouter, HTTPException, Request, Response
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from reknit.evidence.otlp.decoding import Encoding
from reknit.evidence.otlp.errors import Malformed, TooLarge
from reknit.server.auth import SECURITY, authorise
from reknit.server.ingest.bodies import read_body
from reknit.server.ingest.intake import COMPRESSIONS, RETRY_AFTER, IntakeUnavailable, Signal, in_time
from reknit.server.services import Services

router = APIRouter(tags=["OTLP"])

_ENCODINGS: Final[dict[str, Encoding]] = {"application/x-protobuf": "protobuf", "application/json": "json"}
_CODES: Final = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


def _exporter(signal: Signal) -> Callable[[Request], Awaitable[Response]]:
    async def export(request: Request) -> Response:
        services: Services = request.app.state.services
        encoding = _ENCODINGS.get(request.headers.get("content-type", "").partition(";")[0].strip().lower())
        try:
            return _reply(await _receive(services, request, signal, encoding), encoding)
        except HTTPException as refusal:
            services.intake.refused(f"{signal} over HTTP got {refusal.status_code}: {refusal.detail}")
            status = Status(code=_CODES.get(refusal.status_code, code_pb2.INVALID_ARGUMENT), message=refusal.detail)
            return _reply(status, encoding, refusal.status_code, refusal.headers)

    return export


async def _receive(services: Services, request: Request, signal: Signal, encoding: Encoding | None) -> Message:
    authorise(services.tokens, request.headers.get("authorization"), "agent")
    compression = request.headers.get("content-encoding", "").strip().lower() or "identity"
    if encoding is None:
        raise HTTPException(415, f"Content-Type must be {' or '.join(_ENCODINGS)}.")
    if compression not in COMPRESSIONS:
        raise HTTPException(415, "Content-Encoding must be gzip or deflate, if any.")
    try:
        with services.intake.admission() as reserve:
            body = await in_time(read_body(request, reserve))
            return await services.intake.store(signal, body, encoding, compression)
    except Malformed as error:
        raise HTTPException(413 if isinstance(error, TooLarge) else 400, str(error)) from None
    except IntakeUnavailable as error:
        raise HTTPException(503, str(error), headers={"Retry-After": str(RETRY_AFTER)}) from None


def _reply(
    message: Message, encoding: Encoding | None, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    if encoding == "protobuf":
        return Response(message.SerializeToString(), status, headers, "application/x-protobuf")
    return Response(json_format.MessageToJson(message, indent=None), status, headers, "application/json")


for _signal in get_args(Signal):
    router.add_api_route(
        f"/v1/{_signal}",
        _exporter(_signal),
        methods=["POST"],
        name=f"export_{_signal}",
        description="Answers once the request is on disk. Sending it again changes nothing. Needs the agent token.",
        responses={
            200: {"description": "Stored, but for any records that `partialSuccess` counts"},
            400: {"description": "Not OTLP"},
            401: {"description": "No token, or an unknown one"},
            403: {"description": "Another role's token"},
            413: {"description": "Too large"},
            415: {"description": "An unknown content type or compression"},
            503: {"description": "Nothing was stored; try again after `Retry-After`"},
        },
        openapi_extra={
            "security": SECURITY,
            "requestBody": {
                "required": True,
                "content": {
                    "application/json": {"schema": {"type": "object"}},
                    "application/x-protobuf": {"schema": {"type": "string", "format": "binary"}},
                },
            },
        },
    )
