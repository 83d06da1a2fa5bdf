"""OTLP over gRPC, into the same intake as over HTTP."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, NoReturn

import grpc
from fastapi import HTTPException
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from reknit.evidence.otlp.errors import Malformed, TooLarge
from reknit.server.auth import authorise
from reknit.server.ingest.intake import MAX_BODY, RETRY_AFTER, IntakeUnavailable, Signal, in_time
from reknit.server.services import Services

_METHODS: Final[dict[str, Signal]] = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
    "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export": "metrics",
}
_OPTIONS: Final = (
    ("grpc.max_receive_message_length", MAX_BODY),  # it stops unpacking there too
    ("grpc.so_reuseport", 0),  # or a second supervisor would silently take half the traffic
)


def grpc_server(services: Services) -> grpc.aio.Server:
    """Call on the event loop. Other services can be added to it before it starts."""
    return grpc.aio.server(handlers=[_Otlp(services)], options=_OPTIONS)


class _Otlp(grpc.GenericRpcHandler):
    def __init__(self, services: Services) -> None:
        self._services = services

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        signal = _METHODS.get(handler_call_details.method)
        # The same on the wire as a unary call, but nothing is read until the token and the queue allow it.
        return grpc.stream_unary_rpc_method_handler(self._exporter(signal)) if signal else None

    def _exporter(self, signal: Signal) -> Callable[[Any, Any], Awaitable[bytes]]:
        intake = self._services.intake

        async def export(_: Any, context: Any) -> bytes:
            async def refuse(code: grpc.StatusCode, reason: str, *trailers: tuple[str, bytes]) -> NoReturn:
                intake.refused(f"{signal} over gRPC got {code.name}: {reason}")
                await context.abort(code, reason, trailers)
                raise AssertionError("abort() raises")

            try:
                authorise(self._services.tokens, dict(context.invocation_metadata()).get("authorization"), "agent")
                with intake.admission() as reserve:
                    body = await in_time(context.read())
                    if not isinstance(body, bytes):
                        raise TooLarge(f"no message of at most {MAX_BODY // 2**20} MiB came; send smaller batches")
                    reserve(len(body))
                    return (await intake.store(signal, body, "protobuf", "identity")).SerializeToString()
            except HTTPException as error:
                codes = {401: grpc.StatusCode.UNAUTHENTICATED, 403: grpc.StatusCode.PERMISSION_DENIED}
                await refuse(codes[error.status_code], error.detail)
            except TooLarge as error:  # without RetryInfo, this code says not to retry
                await refuse(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            except Malformed as error:
                await refuse(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except IntakeUnavailable as error:
                await refuse(grpc.StatusCode.UNAVAILABLE, str(error), *_retry_later(str(error)))

        return export


def _retry_later(reason: str) -> list[tuple[str, bytes]]:
    retry = RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER))
    status = Status(code=grpc.StatusCode.UNAVAILABLE.value[0], message=reason)
    status.details.add().Pack(retry)
    # The first is gRPC's standard place, and the second is where Python's exporter looks.
    return [
        ("grpc-status-details-bin", status.SerializeToString()),
        ("google.rpc.retryinfo-bin", retry.SerializeToString()),
    ]
