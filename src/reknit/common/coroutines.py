"""Crossing between sync and async code: waiting for a coroutine, and writing a procedure once for both.

`asyncio` and `anyio` are imported late, since `import reknit` must stay quick.
"""

import threading
from collections.abc import Awaitable, Callable, Generator
from contextvars import copy_context
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from reknit.common.background import THREAD_PREFIX

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

T = TypeVar("T")

# A procedure that yields each function which may block, and is sent its result or thrown its exception.
Steps: TypeAlias = Generator[Callable[[], Any], Any, T]


class _ThreadOrigin(threading.local):
    has_loop = False  # `in_thread` is running its work here, and the caller's loop is free


_origin = _ThreadOrigin()


def run_steps(steps: Steps[T]) -> T:
    """Run a procedure in sync code, calling each function that it yields."""
    advance: Callable[[Any], Callable[[], Any]] = steps.send
    outcome = None
    while True:
        try:
            work = advance(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            outcome = work()
            advance = steps.send
        except BaseException as error:
            outcome = error
            advance = steps.throw


async def run_steps_async(steps: Steps[T]) -> T:
    """Run a procedure in async code, calling each function that it yields in another thread."""
    advance: Callable[[Any], Callable[[], Any]] = steps.send
    outcome = None
    while True:
        try:
            work = advance(outcome)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            outcome = await in_thread(work)
            advance = steps.send
        except BaseException as error:
            outcome = error
            advance = steps.throw


async def in_thread(work: Callable[[], T]) -> T:
    """Call a blocking function in another thread, which is left to finish if the caller is cancelled.

    It takes no place in the application's pool, which runs that wait for people would use up.
    """
    from anyio import CapacityLimiter, to_thread

    def call() -> T:
        _origin.has_loop = True
        try:
            return work()
        finally:
            _origin.has_loop = False

    return await to_thread.run_sync(call, abandon_on_cancel=True, limiter=CapacityLimiter(1))


def wait_for(awaitable: Awaitable[T], loop: "AbstractEventLoop | None" = None) -> T:
    """Wait in sync code for an awaitable's result.

    It runs on `loop`, which must be running in another thread. Without one, it runs on the loop that called
    `in_thread` if this is that thread, and otherwise on a new loop.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    if loop is not None:
        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), loop).result()
    if _origin.has_loop:
        from anyio import from_thread

        return from_thread.run(_awaited, awaitable)
    context = copy_context()
    with ThreadPoolExecutor(1) as pool:  # this thread may be running a loop already
        return pool.submit(lambda: context.run(asyncio.run, _awaited(awaitable))).result()


class LoopThread:
    """An event loop in a thread of its own, for clients that stay bound to the first loop that uses them.

    It starts when it is first used, and again if it is used after `close`.
    """

    def __init__(self, name: str) -> None:
        self._name = THREAD_PREFIX + name
        self._lock = threading.Lock()
        self._running: tuple[AbstractEventLoop, threading.Thread] | None = None

    def submit(self, awaitable: Awaitable[T]) -> "Future[T]":
        """Start an awaitable on the loop, in the caller's context."""
        import asyncio

        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop())

    def result(self, value: Any) -> Any:
        """The value, awaited on the loop if it is awaitable."""
        return wait_for(value, self._loop()) if isinstance(value, Awaitable) else value

    def close(self, timeout: float | None = None) -> None:
        """Cancel what is still running, and wait up to `timeout` seconds for it to end."""
        with self._lock:
            running = self._running
            self._running = None
        if running is not None:
            loop, thread = running
            loop.call_soon_threadsafe(loop.stop)
            thread.join(timeout)

    def _loop(self) -> "AbstractEventLoop":
        import asyncio

        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=_serve, args=[loop], name=self._name, daemon=True)
                thread.start()
                self._running = (loop, thread)
            return self._running[0]


def _serve(loop: "AbstractEventLoop") -> None:
    import asyncio

    with asyncio.Runner(loop_factory=lambda: loop):  # which cancels the tasks that are left, and closes the loop
        loop.run_forever()


async def _awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable
