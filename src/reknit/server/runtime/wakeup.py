"""Lets any thread wake the requests that wait on the event loop."""

import asyncio
from contextlib import suppress


class Wakeup:
    """A notice that any thread can give to the coroutines that wait for it."""

    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: set[asyncio.Future[None]] = set()

    def attach(self) -> None:
        """Call on the loop before looking at what may change, so that no change falls between looking and waiting."""
        self._loop = asyncio.get_running_loop()

    def notify(self) -> None:
        """Wake all that wait."""
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._wake_all)

    def close(self) -> None:
        """At shutdown, so that no held request delays it."""
        self.closed = True
        self.notify()

    async def wait(self, seconds: float) -> None:
        """Wait until the next notice, or for so long."""
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(seconds, _wake, waiter)
        self._waiters.add(waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            self._waiters.discard(waiter)

    def _wake_all(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
