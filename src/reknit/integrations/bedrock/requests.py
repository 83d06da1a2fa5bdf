"""Drive the guard's model calls from botocore and aiobotocore. Calls to every other service pass straight through.

`_make_api_call` is above the signing and the client's own retries, and covers clients made earlier.
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, Final

import msgspec

from reknit.formats import WireRequest, bedrock
from reknit.formats.converse import CONVERSE
from reknit.formats.invoke import INVOKE, with_counts
from reknit.formats.members import members_of, without
from reknit.guard.active import active_guard
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.guard.model_calls.unseen import note_unseen_call
from reknit.integrations.bedrock import PATCH, bodies
from reknit.integrations.clients.backups import client_at
from reknit.integrations.clients.exchanges import ClientExchange, Unanswered, exchange_under_way

_ACTIONS: Final = {
    "Converse": "converse",
    "ConverseStream": "converse-stream",
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
}
# The operations that run models and cannot be counted, each with its service.
_UNCOUNTED: Final = {
    **dict.fromkeys(
        (
            *("InvokeAgent", "InvokeInlineAgent", "InvokeFlow", "StartFlowExecution", "OptimizePrompt", "Rerank"),
            *("RetrieveAndGenerate", "RetrieveAndGenerateStream", "AgenticRetrieveStream", "GenerateQuery"),
        ),
        "bedrock-agent-runtime",
    ),
    "StartAsyncInvoke": "bedrock-runtime",
    "CreateModelInvocationJob": "bedrock",
}
_EVENTS: Final = "application/vnd.amazon.eventstream"
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def patch(module: ModuleType) -> None:
    """Patch `botocore.client` or `aiobotocore.client`."""
    endpoints = import_module(f"{module.__package__}.endpoint")
    if module.__package__ == "botocore":
        module.BaseClient._make_api_call = _sync(module.BaseClient._make_api_call)
        endpoints.Endpoint._needs_retry = _sync_retry(endpoints.Endpoint._needs_retry)
    else:
        module.AioBaseClient._make_api_call = _async(module.AioBaseClient._make_api_call)
        endpoints.AioEndpoint._needs_retry = _async_retry(endpoints.AioEndpoint._needs_retry)


def _sync(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def make_api_call(client: Any, operation_name: str, api_params: Any) -> Any:
        if not _is_guarded(client, operation_name, api_params):
            _note_if_uncounted(client, operation_name, api_params)
            return send(client, operation_name, api_params)
        return _BedrockExchange(client, operation_name, api_params, send).run()

    return make_api_call


def _async(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    async def make_api_call(client: Any, operation_name: str, api_params: Any) -> Any:
        if not _is_guarded(client, operation_name, api_params):
            _note_if_uncounted(client, operation_name, api_params)
            return await send(client, operation_name, api_params)
        return await _BedrockExchange(client, operation_name, api_params, send).run_async()

    return make_api_call


def _is_guarded(client: Any, operation: str, params: Any) -> bool:
    if operation not in _ACTIONS or not PATCH.active() or exchange_under_way() is not None:
        return False
    return client.meta.service_model.service_name == "bedrock-runtime" and isinstance(params.get("modelId"), str)


def _note_if_uncounted(client: Any, operation: str, params: Any) -> None:
    """Raises BudgetExceeded if a budget would have to count the call."""
    service = _UNCOUNTED.get(operation)
    if service is not None and PATCH.active() and client.meta.service_model.service_name == service:
        note_unseen_call(active_guard(), f"Bedrock's {operation} calls", params.get("modelId"))


def _sync_retry(needs_retry: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(needs_retry)
    def decide(endpoint: Any, attempts: int, *args: Any, **kwargs: Any) -> bool:
        exchange = exchange_under_way()
        if not isinstance(exchange, _BedrockExchange):
            return needs_retry(endpoint, attempts, *args, **kwargs)
        if exchange.exchange.has_backup:  # which is a better try than the client's own next one
            return False
        retries = needs_retry(endpoint, exchange.tries + attempts, *args, **kwargs)
        return retries and exchange.allows_retry(attempts, *args, **kwargs)

    return decide


def _async_retry(needs_retry: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(needs_retry)
    async def decide(endpoint: Any, attempts: int, *args: Any, **kwargs: Any) -> Any:
        exchange = exchange_under_way()
        if not isinstance(exchange, _BedrockExchange):
            return await needs_retry(endpoint, attempts, *args, **kwargs)
        if exchange.exchange.has_backup:
            return False
        retries = await needs_retry(endpoint, exchange.tries + attempts, *args, **kwargs)
        return retries and exchange.allows_retry(attempts, *args, **kwargs)

    return decide


class _BedrockExchange(ClientExchange):
    _content: bytes | None = None  # of InvokeModel's whole response

    def __init__(self, client: Any, operation: str, params: dict[str, Any], send: Callable[..., Any]) -> None:
        self._operation = operation
        self._invokes = operation.startswith("Invoke")
        if self._invokes and hasattr(params.get("body"), "read"):
            params = {**params, "body": params["body"].read()}
        self._params = params
        self._client = client
        self._make_call = send
        body = _decoded(params.get("body")) if self._invokes else without(params, "modelId")
        endpoint, path = _route(client.meta.endpoint_url, params["modelId"], operation)
        self._endpoint = endpoint
        has_retries = (client.meta.config.retries or {}).get("total_max_attempts") != 1
        super().__init__(endpoint, WireRequest(path, body), self._reach, has_retries=has_retries)

    def _reach(self, provider: DeclaredProvider, model: str) -> Endpoint | str:
        backup = client_at(provider, self._client)
        if isinstance(backup, str):
            return backup
        return self._endpoint if backup is self._client else self._endpoint._replace(url=backup.meta.endpoint_url)

    def _send(self, params: dict[str, Any]) -> Any:
        provider = self.call.request.provider
        client = self._client if provider is None else client_at(provider, self._client)
        return self._make_call(client, self._operation, params)

    def send(self, wire: WireRequest) -> Any:
        result = self._send(self._params_of(wire))
        if self._operation == "InvokeModel":
            self._content = bodies.read_ahead(result["body"])
        elif self._operation != "Converse" and (start := self.stream_start(_EVENTS)):
            bodies.read_start(self._events_in(result), start)
        return result

    async def send_async(self, wire: WireRequest) -> Any:
        result = await self._send(self._params_of(wire))
        if self._operation == "InvokeModel":
            self._content = await bodies.read_ahead_async(result["body"])
        elif self._operation != "Converse" and (start := self.stream_start(_EVENTS)):
            await bodies.read_start_async(self._events_in(result), start)
        return result

    def _events_in(self, result: Any) -> Any:
        return result["body" if self._invokes else "stream"]

    def _params_of(self, wire: WireRequest) -> dict[str, Any]:
        if wire is self.request:
            return self._params
        model = bedrock.model_in(wire.path)
        if not self._invokes:
            return {**wire.body, "modelId": model}
        if wire.body is self.request.body:  # which may not be JSON
            return {**self._params, "modelId": model}
        return {**self._params, "modelId": model, "body": msgspec.json.encode(wire.body)}

    def accepts(self, result: Any) -> bool:
        if self._operation == "Converse":
            return not self.exchange.answered(result)
        if self._operation == "InvokeModel":
            headers = members_of(result.get("ResponseMetadata")).get("HTTPHeaders", {})
            return not self.exchange.answered(with_counts(_decoded(self._content), headers))
        stream = self.opened(_EVENTS)
        if stream is not None:
            bodies.follow(self._events_in(result), stream)
        return stream is not None

    def allows_retry(
        self, attempts: int, operation_model: Any, request_dict: Any, response: Any = None, caught_exception: Any = None
    ) -> bool:
        """Count a retry that the client has decided on, or raise if it must first be admitted as a new call."""
        status = response[0].status_code if response else None
        if self.call.is_charged_unanswered(caught_exception, status):
            raise Unanswered(caught_exception, status, attempts)
        self.call.note_client_retry()
        return True

    def resends_after(self, error: BaseException) -> bool:
        if type(error).__name__ == "ParamValidationError":  # botocore has refused it, as Bedrock would
            return self.exchange.failed(error, 400)
        response = members_of(getattr(error, "response", None))
        status = members_of(response.get("ResponseMetadata")).get("HTTPStatusCode")
        return self.exchange.failed(error, status, response.get("Error"))


@lru_cache(maxsize=256)
def _route(url: str, model: str, operation: str) -> tuple[Endpoint, str]:
    format = INVOKE if operation.startswith("Invoke") else CONVERSE
    return Endpoint(format, "aws.bedrock", url), bedrock.path_for(model, _ACTIONS[operation])


def _decoded(content: Any) -> dict[str, Any]:
    """The members of a JSON object. InvokeModel may carry any other bytes, which have none."""
    try:
        return _decode_object(content)
    except (TypeError, ValueError, RecursionError):
        return {}
