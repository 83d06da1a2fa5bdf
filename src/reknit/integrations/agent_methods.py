"""Wrappers that make each call of a framework's method an invocation: a run or, inside one, a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, TypeAlias, TypeVar

from reknit.guard.active import active_guard
from reknit.guard.runs import open_frame
from reknit.guard.telemetry.spans import text
from reknit.integrations.overrides import Method
from reknit.integrations.patching import Patch
from reknit.integrations.steps import Invocation
from reknit.integrations.streamed_steps import StreamedInvocation

B = TypeVar("B", bound=Invocation)

# Given the method's arguments, the call's block, or None if this call is no invocation.
Describe: TypeAlias = Callable[..., B | None]


def new_invocation(kind: type[B], name: object, session: object = None) -> B:
    """A block for the agent of this name. The session is used only if it opens a run, rather than a step."""
    return kind(text(name), session=text(session) if session and open_frame() is None else None)


def described(patch: Patch, describe: Describe[B], args: tuple[Any, ...], kwargs: dict[str, Any]) -> B | None:
    """A call's block. None if the patch is off, or the framework's objects are not as expected."""
    if not patch.active():
        return None
    try:
        return describe(*args, **kwargs)
    except Exception as error:
        active_guard().fault(f"opening a run of {patch.name}", error)
        return None


def invoked(patch: Patch, describe: Describe[Invocation], original: Method) -> Method:
    """Wrap a plain method."""

    @wraps(original)
    def invoke(*args: Any, **kwargs: Any) -> Any:
        block: AbstractContextManager[object] = described(patch, describe, args, kwargs) or nullcontext()
        with block:
            return original(*args, **kwargs)

    return invoke


def invoked_async(patch: Patch, describe: Describe[Invocation], original: Method) -> Method:
    """Wrap a method that is awaited."""

    @wraps(original)
    async def invoke(*args: Any, **kwargs: Any) -> Any:
        block = described(patch, describe, args, kwargs)
        if block is None:
            return await original(*args, **kwargs)
        async with block:
            return await original(*args, **kwargs)

    return invoke


def streamed(patch: Patch, describe: Describe[StreamedInvocation], original: Method) -> Method:
    """Wrap a method that is an async generator."""

    @wraps(original)
    def stream(*args: Any, **kwargs: Any) -> Any:
        events = original(*args, **kwargs)
        block = described(patch, describe, args, kwargs)
        if block is None:
            return events
        return block.around_async(events)

    return stream
