"""Put a framework's tool call through the gate. Each adapter says only how its framework words things."""

import asyncio
import inspect
from collections.abc import Callable, Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, TypeVar

from reknit.guard import gate, outcomes
from reknit.guard.active import active_guard
from reknit.guard.adapted import adapted
from reknit.guard.errors import CircuitOpen, ReknitError
from reknit.guard.gate import ToolCall
from reknit.guard.telemetry.spans import text
from reknit.protocol import names

CALL_ID: Final = "gen_ai.tool.call.id"


U = TypeVar("U", bound="FrameworkToolCall")


class FrameworkToolCall:
    """One call of a tool, as a framework makes it."""

    name: str
    arguments: Mapping[str, Any]  # as the model gave them
    function: object = None  # the user's own, which may carry `@reknit.tool`
    id: str | None = None
    agent: str | None = None  # if it may not be the one whose step this is

    def invoke(self) -> Any:
        """Have the framework run the tool."""
        raise NotImplementedError

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        return (), self.arguments

    def output(self, result: Any) -> Any:
        """What the framework expects, for a result that did not come from the tool."""
        return result

    def refused(self, error: ReknitError) -> Any:
        """What tells the model. Even a stop is told, so that no call in the history is left without a result."""
        return self.output(told(error))

    def end(self, call: ToolCall, output: Any) -> None:
        call.end(output)


def read(kind: Callable[..., U], *args: Any) -> U | None:
    """None if the guard is off, or the framework's objects are not as expected: the tool then runs unguarded."""
    try:
        return kind(*args) if active_guard().on else None
    except Exception as error:
        active_guard().fault("reading a tool call of a framework", error)
        return None


def told(error: ReknitError) -> str:
    return str(error) if str(error).endswith(".") else f"The call was refused: {error}."


def context_for(fallback: Callable[..., Any], context: object, known: Container[str]) -> tuple[Any, ...]:
    """A fallback asks for the framework's context as a tool does: by a first parameter that the model does not fill."""
    first = next(iter(inspect.signature(fallback).parameters.values()), None)
    wants = first is not None and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    return (context,) if first is not None and wants and first.name not in known else ()


def end_failed(call: ToolCall, result: Any) -> None:
    """For a failure that the framework has already turned into a message for the model."""
    outcomes.mark_failed(call.span, "failed_result", "the tool's result says that it failed")
    call.end(result)


def guarded(use: FrameworkToolCall) -> Any:
    label, options = getattr(use.function, "reknit_tool", (use.name, None))
    try:
        call = gate.begin(use.name, use.arguments, options)
        if call is None:
            return use.invoke()
        with _Within(use, call, label):
            if call.answered or call.fallback:
                try:
                    result = call.result if call.fallback is None else _waited(_bound(use, call, call.fallback)())
                except Exception as error:
                    return _fallback_failed(use, call, error)
                call.end(result)
                return use.output(result)
            output = use.invoke()
            use.end(call, output)
            return output
    except ReknitError as error:
        return use.refused(error)


async def guarded_async(use: FrameworkToolCall) -> Any:
    label, options = getattr(use.function, "reknit_tool", (use.name, None))
    try:
        call = await gate.begin_async(use.name, use.arguments, options)
        if call is None:
            return await use.invoke()
        with _Within(use, call, label):
            if call.answered or call.fallback:
                try:
                    result = call.result
                    if call.fallback is not None:  # in a thread, where the frameworks run plain tools too
                        result = await asyncio.to_thread(_bound(use, call, call.fallback))
                    result = await result if inspect.isawaitable(result) else result
                except Exception as error:
                    return _fallback_failed(use, call, error)
                call.end(result)
                return use.output(result)
            output = await use.invoke()
            use.end(call, output)
            return output
    except ReknitError as error:
        return use.refused(error)


class _Within:
    def __init__(self, use: FrameworkToolCall, call: ToolCall, label: str) -> None:
        self._call = call
        self._token = adapted.set((label, call))
        if use.id is not None:
            call.span.attributes[CALL_ID] = text(use.id)
        if use.agent is not None:
            call.span.attributes[names.AGENT] = text(use.agent)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._call.fail(error)
        if kind is not GeneratorExit:  # a dropped coroutine is closed in some other context
            adapted.reset(self._token)


def _bound(use: FrameworkToolCall, call: ToolCall, fallback: Callable[..., Any]) -> Callable[[], Any]:
    args, kwargs = use.fallback_arguments(fallback)
    try:
        inspect.signature(fallback).bind(*args, **kwargs)
    except TypeError:
        call.guard.warn(f"the fallback of {use.name} does not take the arguments of a call, which come by name")
        raise
    return lambda: fallback(*args, **kwargs)


def _fallback_failed(use: FrameworkToolCall, call: ToolCall, error: Exception) -> Any:
    """A cure must not crash an agent whose framework would have told the model of the tool's own error."""
    if isinstance(error, ReknitError) or outcomes.control_flow(error):
        raise error
    call.fail(error)
    why = f"The tool {use.name} is unavailable for now, and its fallback failed with {type(error).__name__}."
    raise CircuitOpen(why) from error


def _waited(result: Any) -> Any:
    """An async fallback of a plain tool needs a loop of its own, as this thread may be running one."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, result).result()


def require(owner: object, *names: str) -> None:
    """Raises while patching, where it is reported, if a private name that calls will need has gone."""
    for name in names:
        getattr(owner, name)
