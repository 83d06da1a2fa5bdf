"""Drive the guard's model calls from LiteLLM, in the OpenAI formats that it takes and gives for every provider.

Its public functions all go through `PublicDispatch`, so those that were imported before `init` are covered too.
"""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any, Final

from reknit.formats import WireFormat, WireRequest
from reknit.formats.chat import CHAT
from reknit.formats.embeddings import EMBEDDINGS
from reknit.formats.members import members_of, without
from reknit.formats.prices import listed_price
from reknit.formats.responses import RESPONSES
from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.guard.model_calls.unanswered import is_connection_error
from reknit.guard.model_calls.unseen import note_unseen_call
from reknit.integrations.clients.exchanges import ClientExchange, exchange_under_way
from reknit.integrations.litellm import PATCH, backups, retries, streams
from reknit.integrations.litellm.routes import ModelRoute, route_of

Dispatch = Callable[[tuple[Any, ...], Mapping[str, Any]], Any]

# For each of its routes: the format, its path, and the names of the first positional arguments.
_ROUTES: Final = {
    "chat_completions": (CHAT, "/chat/completions", ("model", "messages")),
    "responses": (RESPONSES, "/responses", ("input", "model")),
    "embeddings": (EMBEDDINGS, "/embeddings", ("model", "input")),
}
_FREE_ROUTES: Final = ("token_counter", "tokenizer")
# With these a call only makes other calls, each of which is guarded, or it makes none.
_INDIRECT: Final = ("fallbacks", "model_list", "mock_response", "mock_tool_calls")
_EVENTS: Final = "text/event-stream"
_CONNECTION: Final = ("client", "api_key", "litellm_logging_obj", "metadata", "litellm_metadata", "shared_session")


def patch(module: ModuleType) -> None:
    """Patch `litellm`."""
    dispatch = import_module("litellm.rust_bridge.dispatch").PublicDispatch
    dispatch.run = _sync(dispatch.run)
    dispatch.arun = _async(dispatch.arun)
    runtime: Any = import_module("litellm.rust_bridge.runtime")
    runtime.run = _noting_native(runtime.run)
    runtime.arun = _noting_native(runtime.arun)
    retries.patch(module)
    listed_price("")  # load the price list now, rather than during the first call


def _sync(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def dispatch(self: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: Any) -> Any:
        exchange = _exchange_for(self, args, kwargs, lambda *call: run(self, *call, **how))
        return run(self, args, kwargs, **how) if exchange is None else exchange.run()

    return dispatch


def _async(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    async def dispatch(self: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], **how: Any) -> Any:
        exchange = _exchange_for(self, args, kwargs, lambda *call: run(self, *call, **how))
        return await (run(self, args, kwargs, **how) if exchange is None else exchange.run_async())

    return dispatch


def _noting_native(run: Callable[..., Any]) -> Callable[..., Any]:
    """What LiteLLM sends from Rust passes no HTTP library, so it is noticed here or not at all."""

    @wraps(run)
    def run_either(context: Any, *, native: Callable[[Any], Any], **how: Any) -> Any:
        def noted(hook: Any) -> Any:
            route = context.route.value
            if route not in _FREE_ROUTES and PATCH.active() and exchange_under_way() is None:
                model = route_of(context.model, context.provider).model if context.model else None
                note_unseen_call(active_guard(), f"LiteLLM's {route} calls", model)
            return native(hook)

        return run(context, native=noted, **how)

    return run_either


def _exchange_for(
    dispatcher: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], dispatch: Dispatch
) -> ClientExchange | None:
    """None if the call is to pass by the guard."""
    route = _ROUTES.get(dispatcher.route.value)
    if route is None or not PATCH.active() or exchange_under_way() is not None or any(map(kwargs.get, _INDIRECT)):
        return None
    format, path, names = route
    options = dict(zip(names, args, strict=False), **kwargs)
    if not isinstance(options.get("model"), str):
        return None
    return _LiteLlmExchange(format, path, names, args, options, dispatch)


class _LiteLlmExchange(ClientExchange):
    """The guard sees the provider's own name for the model, so a switch stays at that provider, with its key."""

    _follower: streams.Follower | None = None  # of the latest call's stream

    def __init__(
        self,
        format: WireFormat,
        path: str,
        names: tuple[str, ...],
        args: tuple[Any, ...],
        options: dict[str, Any],
        dispatch: Dispatch,
    ) -> None:
        route = route_of(options["model"], options.get("custom_llm_provider"))
        url = str(options.get("api_base") or options.get("base_url") or "")
        body = without(options, *_CONNECTION)
        body["model"] = route.model
        self._endpoint = Endpoint(format, route.provider_name(), url, route.full_prefix())
        has_retries = bool(active_guard().settings.failover) and _has_retries(route, options)
        super().__init__(self._endpoint, WireRequest(path, body), self._reach, has_retries=has_retries)
        if self.guard.settings.failover:
            self._check_backup(route)
        self._route = route
        self._positional = names[: len(args)]
        self._other_args = args[len(names) :]
        self._options = options
        self._dispatch = dispatch

    def __enter__(self) -> None:
        try:
            super().__enter__()
        except ReknitError as refusal:
            vars(refusal)["status_code"] = 400  # by which a router knows not to retry it
            raise

    def _check_backup(self, route: ModelRoute) -> None:
        """A model with another provider's prefix is a mistake, except at one that names its models by their makers."""
        declared = self.guard.settings.failover
        backup = declared.get(route.full_prefix() + route.model) or declared.get(route.model)
        if backup is None or backup.provider is not None or "/" in route.model or self._endpoint.url:
            return
        other = route_of(backup.model, None)
        if other.prefix and other.provider != route.provider:
            self.guard.warn(
                f"calls to {route.model} cannot fail over: {backup.model} is at another provider; write "
                f"('spare', {backup.model!r}), with providers={{'spare': litellm.LiteLLM(api_key=...)}}"
            )

    def _reach(self, provider: DeclaredProvider, model: str) -> Endpoint | str:
        return backups.endpoint_at(provider, model, self._endpoint)

    def run(self) -> Any:
        try:
            return super().run()
        except retries.RetriesDue as due:
            left = due
        return left.make(*self._arguments_of(self._options))

    async def run_async(self) -> Any:
        try:
            return await super().run_async()
        except retries.RetriesDue as due:
            left = due
        return await left.make(*self._arguments_of(self._options))

    def send(self, wire: WireRequest) -> Any:
        result = self._dispatch(*self._arguments(wire))
        if streams.is_unopened(result):
            result.fetch_sync_stream()
        if (follower := self._follow(result)) and (start := self.stream_start(_EVENTS)):
            follower.read_start(start)
        return result

    async def send_async(self, wire: WireRequest) -> Any:
        result = await self._dispatch(*self._arguments(wire))
        if streams.is_unopened(result):
            await result.fetch_stream()
        if (follower := self._follow(result)) and (start := self.stream_start(_EVENTS)):
            await follower.read_start_async(start)
        return result

    def _follow(self, result: Any) -> streams.Follower | None:
        """None unless the result is a stream from a provider."""
        self._follower = None
        if (hasattr(result, "__next__") or hasattr(result, "__anext__")) and not streams.is_cached(result):
            if self.call.request.asks_for_usage:
                streams.hide_usage(result, self._options.get("stream_options"))
            self._follower = streams.Follower(result, self.call.request.endpoint.prefix)
        return self._follower

    def _arguments(self, wire: WireRequest) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if wire is self.request and self.call.request.provider is None:
            return self._arguments_of(self._options)
        request = self.call.request
        route = self._route
        options: dict[str, Any] = {key: self._options[key] for key in _CONNECTION if key in self._options}
        options.update(wire.body)
        if request.provider is not None:
            options = backups.backup_options(options, request.provider)
            options["model"] = request.endpoint.prefix + request.model
            return self._arguments_of(options)
        options["model"] = route.prefix + wire.body["model"].removeprefix(route.prefix)
        if wire.body["model"] != route.model and not route.prefix and route.provider is not None:
            options["custom_llm_provider"] = route.provider
        return self._arguments_of(options)

    def _arguments_of(self, options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        positional = (*(options[name] for name in self._positional), *self._other_args)
        return positional, without(options, *self._positional)

    def accepts(self, result: Any) -> bool:
        if self._follower is not None:
            stream = self.opened(_EVENTS)
            if stream is not None:
                self._follower.follow(stream)
            return stream is not None
        if streams.is_cached(result):
            self.call.settle(None, None)
            return True
        members = members_of(result)
        model = str(members.get("model") or "").removeprefix(self.call.request.endpoint.prefix)
        return not self.exchange.answered({**members, "model": model or None})

    def resends_after(self, error: BaseException) -> bool:
        if isinstance(error, retries.RetriesDue):
            if self.resends_after(error.error):
                return True
            self.call.return_step()  # LiteLLM's next try takes it
            return False
        if (broken := _broken_connection(error)) is not None:
            return self.exchange.failed(broken)
        return self.exchange.failed(error, getattr(error, "status_code", None))


def _has_retries(route: ModelRoute, options: Mapping[str, Any]) -> bool:
    """Whether LiteLLM would send the call again, as its openai client does by default."""
    if options.get("num_retries") or sys.modules["litellm"].num_retries:
        return True
    return bool(options.get("max_retries", route.provider in ("openai", "azure")))


def _broken_connection(error: BaseException) -> BaseException | None:
    """The failure of a connection that LiteLLM reports as a 500, by which the call would count as never billed."""
    cause = error.__context__ if getattr(error, "status_code", None) in (500, 503) else None
    while cause is not None and (hasattr(cause, "status_code") or not is_connection_error(cause)):
        cause = cause.__context__
    return cause
