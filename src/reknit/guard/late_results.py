"""Keep a run open for a result whose code runs after the run's block has ended, such as a streamed response."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Generator, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from opentelemetry import context

from reknit.guard.generators import bracket_async_generator, bracket_generator
from reknit.guard.runs import Frame, current, open_frame


class _Hold:
    """Keeps a frame's run and blocks open, and makes the frame current while the result's own code runs."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._blocks = frame.blocks
        self._spans = context.get_current()
        self._started = False
        with frame.run.guard.lock:
            frame.run.open_blocks += not self._blocks  # a framework's step has no block to keep its run open
            for block in self._blocks:
                block.holds += 1

    def resume(self) -> None:
        self._outer = current.get()
        self._outer_spans = context.get_current()
        current.set(self._frame)
        context.attach(self._spans)

    def suspend(self) -> None:
        if current.get() is self._frame:  # not so for a result that was dropped, and is closed in another context
            self._spans = context.get_current()
            current.set(self._outer)
            context.attach(self._outer_spans)

    def drop(self) -> None:
        """Let go for a result that nobody began to read."""
        if not self._started:
            with suppress(Exception):  # the run's stop, which there is nobody to tell of
                self._release(GeneratorExit())

    def _release(self, error: BaseException | None) -> None:
        with ExitStack() as releases:
            if not self._blocks:
                releases.callback(self._frame.run.leave)
            for block in self._blocks:
                releases.callback(block.release, error)

    def __enter__(self) -> None:
        self._started = True
        self.resume()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.suspend()
        self._release(error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def keep_in_run(result: Any) -> Any:
    """A function's result. A generator or a coroutine, also at the head of a Flask view's tuple, stays in the run."""
    kind = type(result)
    if kind is tuple and result and type(result[0]) is GeneratorType:
        return (stream_in_run(result[0]), *result[1:])
    if kind is GeneratorType or kind is AsyncGeneratorType:
        return stream_in_run(result)
    frame = open_frame() if kind is CoroutineType else None
    if frame is None or not frame.run.guard.on:
        return result
    hold = _Hold(frame)
    awaited = _await(hold, result)
    weakref.finalize(awaited, hold.drop).atexit = False
    return awaited


def stream_in_run(items: Any) -> Any:
    """A generator of the same items, sync or async, that produces them in the run under way. Without one, `items`."""
    frame = open_frame()
    if frame is None or not frame.run.guard.on:
        return items
    hold = _Hold(frame)
    if isinstance(items, AsyncIterable):
        inner = items if isinstance(items, AsyncGenerator) else _generate_async(items)
        stream = bracket_async_generator(lambda: hold, lambda: inner)()
    else:
        stream = bracket_generator(lambda: hold, partial(_generate, items))()
    weakref.finalize(stream, hold.drop).atexit = False
    return stream


def _generate(items: Iterable[Any]) -> Generator[Any, Any, Any]:
    return (yield from items)


async def _generate_async(items: AsyncIterable[Any]) -> AsyncGenerator[Any, Any]:
    async for item in items:
        yield item


async def _await(hold: _Hold, coroutine: Coroutine[Any, Any, Any]) -> Any:
    with hold:
        return await coroutine
