"""`@reknit.tool`: put a plain function through the gate."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast, overload

from reknit.guard import gate
from reknit.guard.adapted import passed
from reknit.guard.state import ToolOptions
from reknit.guard.telemetry.spans import text

F = TypeVar("F", bound=Callable[..., Any])


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    read_only: bool = False,
    fallback: Callable[..., Any] | None = None,
    failed_if: Callable[[Any], object] | None = None,
    compensate: Callable[..., Any] | None = None,
    poller: bool = False,
) -> Callable[[F], F]: ...
def tool(function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Trace a tool, and let limits and cures reach it.

    read_only: it changes nothing; a tool counts as writing unless marked.
    fallback: called with the same arguments while the tool's circuit is open.
    failed_if: given the result, says whether the call failed though it raised nothing.
    compensate: undoes a call in a rollback. It gets the arguments that it names, and the result.
    poller: repeating it is how it is used, and never a loop.
    """
    chosen = ToolOptions(**options)
    return functools.partial(_guard, name=name, options=chosen) if function is None else _guard(function, name, chosen)


def _guard(function: F, name: str | None, options: ToolOptions) -> F:
    if not callable(function):
        raise TypeError('@reknit.tool goes on a function; to name the tool, write @reknit.tool(name="...")')
    label = text(name or getattr(getattr(function, "func", function), "__name__", type(function).__name__))
    waits = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    if inspect.iscoroutinefunction(options.fallback) and not waits:
        raise TypeError(f"{label} is not async, so its fallback cannot be")
    gate.declared[label] = options
    named = _namer(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        guarded = None if passed(label) else gate.begin(label, named(args, kwargs), options)
        if guarded is None:
            return function(*args, **kwargs)
        with guarded:
            result = guarded.result if guarded.answered else (guarded.fallback or function)(*args, **kwargs)
        guarded.end(result)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        guarded = None if passed(label) else await gate.begin_async(label, named(args, kwargs), options)
        if guarded is None:
            return await function(*args, **kwargs)
        with guarded:
            result = guarded.result if guarded.answered else (guarded.fallback or function)(*args, **kwargs)
            if inspect.isawaitable(result):
                result = await result
        guarded.end(result)
        return result

    wrapper = functools.wraps(function)(call_async if waits else call)
    vars(wrapper)["reknit_tool"] = label, options  # for an adapter whose framework names the tool differently
    return cast(F, wrapper)


def _namer(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """Names a call's arguments, defaults included, at a tenth of the cost of `Signature.bind`."""
    parameters: list[inspect.Parameter] = []
    with suppress(ValueError):  # a built-in may have no signature
        parameters = list(inspect.signature(function).parameters.values())
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}

    def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        if len(args) > len(positional):
            arguments["args"] = args[len(positional) :]
        if positional[:1] in (["self"], ["cls"]):
            arguments.pop(positional[0], None)
        return arguments

    return named
