"""Put a framework's tool call through the gate. A patch or an adapter says only how its framework words things."""

import asyncio
import inspect
from collections.abc import Callable, Container, Mapping
from typing import Any, Final, Self, TypeVar

from reknit.common.coroutines import wait_for
from reknit.guard import outcomes, state
from reknit.guard.active import active_guard
from reknit.guard.errors import CircuitOpen, ReknitError
from reknit.guard.telemetry.spans import text
from reknit.guard.tool_calls import gate
from reknit.guard.tool_calls.gate import ToolCall, adapted
from reknit.protocol import names

CALL_ID: Final = "gen_ai.tool.call.id"

R = TypeVar("R", bound="FrameworkToolCall")


class FrameworkToolCall:
    """One call of a tool, as a framework makes it. Each framework has a subclass."""

    name: str
    arguments: Mapping[str, Any]  # as the model gave them
    function: object = None  # the user's own, which may carry `@reknit.tool`
    id: str | None = None
    agent: str | None = None  # if it may not be the one whose step this is

    def invoke(self) -> Any:
        """Have the framework run the tool."""
        raise NotImplementedError

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """The positional and the named arguments for the tool's fallback."""
        return (), self.arguments

    def output(self, result: Any) -> Any:
        """What the framework expects, for a result that did not come from the tool."""
        return result

    def refused(self, error: ReknitError) -> Any:
        """What tells the model. Even a stop is told, so that no call in the history is left without a result."""
        return self.output(refusal_text(error))

    def end(self, call: ToolCall, output: Any) -> None:
        """Record what `invoke` gave."""
        call.end(output)


def read(kind: Callable[..., R], *args: Any) -> R | None:
    """Make a `kind` from the framework's objects. None if the guard is off or they are not as expected."""
    if not (state.guard.on or active_guard().on):
        return None
    try:
        return kind(*args)
    except Exception as error:
        active_guard().fault("reading a tool call of a framework", error)
        return None


def refusal_text(error: ReknitError) -> str:
    """A refusal, as a sentence for the model."""
    return str(error) if str(error).endswith(".") else f"The call was refused: {error}."


def context_for(fallback: Callable[..., Any], context: object, known: Container[str]) -> tuple[Any, ...]:
    """The framework's context, if a fallback asks for it as a tool does: by a first parameter the model leaves out."""
    first = next(iter(inspect.signature(fallback).parameters.values()), None)
    if first is None or first.name in known:
        return ()
    return (context,) if first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD) else ()


def end_failed(call: ToolCall, result: Any) -> None:
    """End a call whose failure the framework has already turned into a message for the model."""
    outcomes.mark_failed(call.span, "failed_result", "the tool's result says that it failed")
    call.end(result)


def note_raised(error: BaseException) -> None:
    """Tell the call under way what its tool raised, where the framework is about to make a message of that."""
    under_way = adapted.get()
    if under_way is not None:
        under_way[1].raised = error


def guarded(request: FrameworkToolCall) -> Any:
    """Make the call if the gate admits it, and give the framework its result or its refusal."""
    label, options = _declaration(request)
    try:
        call = gate.begin(request.name, request.arguments, options)
        if call is None:
            return request.invoke()
        with _AdmittedCall(request, call, label) as admitted:
            if not admitted.replaced:
                return admitted.finish(request.invoke())
            result = admitted.replacement()
            return admitted.finish(wait_for(result) if inspect.iscoroutine(result) else result)
    except ReknitError as error:
        return request.refused(error)


async def guarded_async(request: FrameworkToolCall) -> Any:
    """`guarded`, for a call whose `invoke` is awaited."""
    label, options = _declaration(request)
    try:
        call = await gate.begin_async(request.name, request.arguments, options)
        if call is None:
            return await request.invoke()
        with _AdmittedCall(request, call, label) as admitted:
            if not admitted.replaced:
                return admitted.finish(await request.invoke())
            # A fallback runs in a thread, where the frameworks run plain tools too.
            result = await asyncio.to_thread(admitted.replacement) if call.fallback else admitted.replacement()
            return admitted.finish(await result if inspect.isawaitable(result) else result)
    except ReknitError as error:
        return request.refused(error)


def _declaration(request: FrameworkToolCall) -> tuple[str, Any]:
    """The name and the options that `@reknit.tool` gave the function, if it is there."""
    return getattr(request.function, "reknit_tool", (request.name, None))


class _AdmittedCall:
    """A call from its admission to its end: all of it that is the same with and without `await`."""

    def __init__(self, request: FrameworkToolCall, call: ToolCall, label: str) -> None:
        self._request = request
        self._call = call
        self._token = adapted.set((label, call))
        self.replaced = call.answered or call.fallback is not None
        if request.id is not None:
            call.span.attributes[CALL_ID] = text(request.id)
        if request.agent is not None:
            call.span.attributes[names.AGENT] = text(request.agent)

    def replacement(self) -> Any:
        """The result that stands in for the tool's: an interceptor's, or the fallback's."""
        fallback = self._call.fallback
        if fallback is None:
            return self._call.result
        args, kwargs = self._request.fallback_arguments(fallback)
        try:
            inspect.signature(fallback).bind(*args, **kwargs)
        except TypeError:
            name = self._request.name
            self._call.guard.warn(f"the fallback of {name} does not take the arguments of a call, which come by name")
            raise
        return fallback(*args, **kwargs)

    def finish(self, result: Any) -> Any:
        """End the call, and give what the framework expects."""
        if self.replaced:
            self._call.end(result)
            return self._request.output(result)
        self._request.end(self._call, result)
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        fallback_failed = self.replaced and not self._call.ended and _is_failure(error)
        if error is not None:
            self._call.fail(error)
        if kind is not GeneratorExit:  # a dropped coroutine is closed in some other context
            adapted.reset(self._token)
        if fallback_failed:
            # A cure must not crash an agent whose framework would have told the model of the tool's own error.
            unavailable = f"The tool {self._request.name} is unavailable for now"
            raise CircuitOpen(f"{unavailable}, and its fallback failed with {type(error).__name__}.") from error


def _is_failure(error: BaseException | None) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ReknitError) and not outcomes.control_flow(error)
