"""One event loop for all of a graph's async parts, since its clients and its checkpointer stay bound to the first."""

import asyncio
import inspect
import threading
from typing import Any

from reknit.common.background import THREAD_PREFIX


class EventLoopThread:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def result(self, value: Any) -> Any:
        """The value, awaited if it needs to be, in the caller's context."""
        if not inspect.iscoroutine(value):
            return value
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name=f"{THREAD_PREFIX}rewind", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(value, self._loop).result()

    def close(self) -> None:
        loop = self._loop
        self._loop = None
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
