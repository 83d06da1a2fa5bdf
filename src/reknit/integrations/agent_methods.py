"""Wrappers that make each call of a framework's method an invocation: a run or, inside one, a step."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from functools import wraps
from typing import Any, TypeAlias, TypeVar

from opentelemetry import context

from reknit.guard import outcomes
from reknit.guard.active import active_guard
from reknit.guard.generators import bracket_async_generator
from reknit.guard.runs import open_frame
from reknit.guard.telemetry.spans import text
from reknit.integrations.overrides import Method
from reknit.integrations.patching import Patch
from reknit.integrations.steps import Invocation

B = TypeVar("B", bound=Invocation)

# Given the method's arguments, the call's block, or None if this call is no invocation.
Describe: TypeAlias = Callable[..., B | None]


class StreamedInvocation(Invocation):
    """An invocation that is a generator of events. Each framework's subclass knows which event is the answer."""

    last_event: Any = None
    _spans_inside: context.Context | None = None
    _spans_outside: context.Context | None = None

    def is_answer(self, event: Any) -> bool:
        """Whether a caller that stops reading after this event has had what it asked for."""
        raise NotImplementedError

    def resume(self) -> None:
        """Become current again, below any span that the framework held open over its `yield`."""
        self._spans_outside = context.get_current()
        super().resume()
        if self._spans_inside is not None:
            context.attach(self._spans_inside)

    def suspend(self) -> None:
        """Give the caller its own span back, whatever the framework holds open."""
        outside = self._spans_outside
        if outside is None:
            return
        self._spans_outside = None
        self._spans_inside = context.get_current()
        super().suspend()
        context.attach(outside)

    def close(self, error: BaseException | None = None) -> None:
        """End the block. It was not cancelled if its caller left once the answer had come."""
        assert self.frame is not None
        left = error is not None and outcomes.control_flow(error) == "cancelled" and self.frame.refusal() is None
        answered = left and self.last_event is not None and self.is_answer(self.last_event)
        super().close(None if answered else error)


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
        return bracket_async_generator(lambda: block, _noting_last)(block, events)

    return stream


async def _noting_last(block: StreamedInvocation, events: Any) -> AsyncIterator[Any]:
    async with aclosing(events):
        async for event in events:
            block.last_event = event
            yield event
