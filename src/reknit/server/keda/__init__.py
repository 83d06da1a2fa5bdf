"""KEDA's external scaler, on the gRPC port. What it needs is loaded when KEDA first calls."""

from typing import Any, Final

import grpc

from reknit.server.services import Services

_SERVICE: Final = "/externalscaler.ExternalScaler/"


class Scaler(grpc.GenericRpcHandler):
    """The gRPC service that KEDA calls."""

    def __init__(self, services: Services) -> None:
        self._services = services

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """The handler of a call, or None if it is another service's."""
        if not handler_call_details.method.startswith(_SERVICE):
            return None
        from reknit.server.keda.calls import ScalerMethods

        return ScalerMethods(self._services).handler(handler_call_details.method.removeprefix(_SERVICE))
