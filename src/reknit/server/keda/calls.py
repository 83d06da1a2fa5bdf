"""The scaler's four calls, and the status that each refusal gets."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from math import ceil
from typing import Any, Final

import grpc
from google.protobuf.message import DecodeError
from sqlalchemy.exc import SQLAlchemyError

from reknit.evidence.protocol import EvidenceError
from reknit.protocol.roles import listed_tokens
from reknit.server.keda import messages
from reknit.server.keda.demand import Demand, ScalingHeld, UnknownService, demand
from reknit.server.keda.trigger import BadTrigger, Trigger, read_trigger
from reknit.server.services import Services
from reknit.store.database import explain

PUSH_EVERY: Final = 5.0  # seconds between looks, on a stream
_LARGEST: Final = 64 * 1024  # bytes of a request


class _NoToken(Exception):
    pass


class _OtherToken(Exception):
    pass


_CODES: Final[dict[type[Exception], grpc.StatusCode]] = {
    _NoToken: grpc.StatusCode.UNAUTHENTICATED,
    _OtherToken: grpc.StatusCode.PERMISSION_DENIED,
    DecodeError: grpc.StatusCode.INVALID_ARGUMENT,
    BadTrigger: grpc.StatusCode.INVALID_ARGUMENT,
    UnknownService: grpc.StatusCode.NOT_FOUND,
    ScalingHeld: grpc.StatusCode.FAILED_PRECONDITION,
    EvidenceError: grpc.StatusCode.UNAVAILABLE,
}


class ScalerMethods:
    """The scaler's methods."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def handler(self, method: str) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """The handler of a method. None for StreamMetricSpec, which KEDA then stops calling."""
        if method == "StreamIsActive":
            return grpc.unary_stream_rpc_method_handler(self._stream_is_active)
        answers = {"IsActive": self._is_active, "GetMetricSpec": self._spec, "GetMetrics": self._metrics}
        return grpc.unary_unary_rpc_method_handler(_refusing(answers[method])) if method in answers else None

    async def _spec(self, body: bytes) -> bytes:
        """Needs no evidence: without a spec, KEDA would make no autoscaler at all."""
        trigger = self._trigger(_parse(messages.Ref, body))
        return _figure(_name(trigger), trigger.target)

    async def _metrics(self, body: bytes) -> bytes:
        trigger = self._trigger(_parse(messages.MetricsRequest, body).ref)
        return _figure(_name(trigger), (await self._demand(trigger)).value)

    async def _is_active(self, body: bytes) -> bytes:
        found = await self._demand(self._trigger(_parse(messages.Ref, body)))
        return bytes(messages.Activity(active=found.active).SerializeToString())

    async def _stream_is_active(self, body: bytes, context: Any) -> None:
        """Sends each change. An error ends the stream, and KEDA opens another."""
        sent = None
        async with _as_status(context):
            while True:
                answer = await self._is_active(body)
                if answer != sent:
                    await context.write(answer)
                    sent = answer
                await asyncio.sleep(PUSH_EVERY)

    def _trigger(self, ref: Any) -> Trigger:
        # KEDA sends no header and passes on nothing from a TriggerAuthentication, so the token is in the metadata.
        # For a key that ends in FromEnv, it sends the value of that variable in the workers' pod.
        metadata = {pair.key.removesuffix("FromEnv"): pair.value.strip() for pair in ref.metadata}
        tokens = listed_tokens(metadata.get("token", ""))
        if not tokens:
            raise _NoToken(
                "No token was sent. Set the trigger's tokenFromEnv to a variable of the workers' pod "
                "that holds the viewer token; KEDA leaves the key out if it cannot read that variable."
            )
        role = self._services.tokens.role_of(tokens[0])  # a secret holds NEW,OLD during a rotation
        if role is None:
            raise _NoToken("The token is not one of this supervisor's; the scaler needs the viewer token.")
        if role != "viewer":  # not even the operator's, which has no place in a worker's pod
            raise _OtherToken(f"The scaler needs the viewer token, and the {role} token was sent.")
        return read_trigger(metadata, self._services.supervisor.config)

    async def _demand(self, trigger: Trigger) -> Demand:
        try:
            return await asyncio.to_thread(demand, self._services, trigger)
        except SQLAlchemyError as error:
            raise EvidenceError(explain(error)) from error


def _refusing(answer: Callable[[bytes], Awaitable[bytes]]) -> Callable[[bytes, Any], Awaitable[bytes]]:
    async def call(body: bytes, context: Any) -> bytes:
        async with _as_status(context):
            return await answer(body)

    return call


@asynccontextmanager
async def _as_status(context: Any) -> AsyncIterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        await context.abort(next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))


def _parse(message: Any, body: bytes) -> Any:
    if len(body) > _LARGEST:
        raise BadTrigger(f"A request to the scaler is at most {_LARGEST // 1024} KiB.")
    return message.FromString(body)


def _name(trigger: Trigger) -> str:
    """It becomes part of a path in Kubernetes' API."""
    return re.sub("[^a-z0-9]+", "-", f"reknit-{trigger.measure}".lower()).rstrip("-")


def _figure(name: str, value: float) -> bytes:
    # KEDA reads the exact figure if it is above zero; older versions know only the whole one.
    figures = messages.Figures(figures=[{"name": name, "whole": ceil(value), "exact": value}])
    return bytes(figures.SerializeToString())
