"""`@reknit.tool`: put a plain function through the gate."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, overload

from reknit.guard import state
from reknit.guard.state import GuardState, ToolOptions
from reknit.guard.telemetry.spans import text
from reknit.guard.tool_calls import gate
from reknit.guard.tool_calls.gate import passed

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
    not_done_on: type[BaseException] | Sequence[type[BaseException]] = (),
) -> Callable[[F], F]: ...
def tool(function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Trace a tool, and let limits and cures reach it.

    Args:
        function: The tool, where the decorator is used without options. It may be async.
        name: Its name, in place of the function's.
        read_only: It changes nothing. A tool counts as writing unless marked.
        fallback: Called with the same arguments while the tool's circuit is open.
        failed_if: Given the result, says whether the call failed though it raised nothing.
        compensate: Undoes a call in a rollback. It gets the arguments that it names, and the result.
        poller: Repeating it is how it is used, and never a loop.
        not_done_on: The exceptions that mean nothing was written. After any other, a plan counts the write as made.

    Example:
        @reknit.tool(read_only=True, fallback=search_cache)
        def search(query: str) -> list[str]: ...
    """
    return decorate(function, name, ToolOptions(**options), state.declared, None)


def decorate(
    function: Callable[..., Any] | None,
    name: str | None,
    options: ToolOptions,
    declared: dict[str, ToolOptions],
    owner: Callable[[], GuardState] | None,
) -> Any:
    """The guarded function or, without one, a decorator that gives it.

    Its options are noted in `declared`. `owner` gives the guard that takes its calls outside any run.
    """
    if function is None:
        return functools.partial(decorate, name=name, options=options, declared=declared, owner=owner)
    if not callable(function):
        raise TypeError('@reknit.tool goes on a function; to name the tool, write @reknit.tool(name="...")')
    inner = getattr(function, "func", function)  # a partial has no name of its own
    label = text(name or getattr(inner, "__name__", type(function).__name__))
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
    if inspect.iscoroutinefunction(options.fallback) and not is_async:
        raise TypeError(f"{label} is not async, so its fallback cannot be")
    declared[label] = options
    named = _namer(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        if passed(label):
            return function(*args, **kwargs)
        guarded = gate.begin(label, named(args, kwargs), options, None, owner() if owner else None)
        if guarded is None:
            return function(*args, **kwargs)
        try:
            result = _invoke(guarded, function, args, kwargs)
        except BaseException as error:
            guarded.fail(error)
            raise
        guarded.end(result)
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if passed(label):
            return await function(*args, **kwargs)
        guarded = await gate.begin_async(label, named(args, kwargs), options, None, owner() if owner else None)
        if guarded is None:
            return await function(*args, **kwargs)
        with guarded:
            result = _invoke(guarded, function, args, kwargs)
            if inspect.isawaitable(result):
                result = await result
        guarded.end(result)
        return result

    wrapper = functools.wraps(function)(call_async if is_async else call)
    vars(wrapper)["reknit_tool"] = label, options  # for an adapter whose framework names the tool differently
    return wrapper


def _invoke(call: gate.ToolCall, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if call.answered:
        return call.result
    function = call.fallback or function
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        # With no frame below this one, Python refused the arguments. A built-in has no frame in any case.
        has_run = error.__traceback__ is None or error.__traceback__.tb_next is not None
        call.entered = has_run or not inspect.isfunction(getattr(function, "__func__", function))
        raise


def _namer(function: Callable[..., Any]) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """Names a call's arguments, defaults included, at a tenth of the cost of `Signature.bind`."""
    parameters: list[inspect.Parameter] = []
    with suppress(ValueError):  # a built-in may have no signature
        parameters = list(inspect.signature(function).parameters.values())
    positional = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    is_method = positional[:1] in (["self"], ["cls"])

    def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = defaults.copy()
        arguments.update(zip(positional, args), **kwargs)  # noqa: B905 - naming `strict` doubles the cost
        if len(args) > len(positional):
            arguments["args"] = args[len(positional) :]
        if is_method:
            arguments.pop(positional[0], None)
        return arguments

    return named
