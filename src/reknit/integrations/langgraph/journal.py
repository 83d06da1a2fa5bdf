"""A plan's journal kept by a graph's own checkpointer, in a namespace of the thread, so the two stay together."""

import asyncio
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Final

from reknit.common.coroutines import wait_for
from reknit.guard.active import active_guard
from reknit.guard.plans.entries import Write
from reknit.guard.plans.journal import Journal

NAMESPACE: Final = "reknit"
_PLAN: Final = "reknit_plan"  # in a journal's metadata: a digest of its plan


class MethodCaller:
    """Calls a method of a graph or a checkpointer; under `astream`, its async twin, from another thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self.loop = loop

    def __call__(self, owner: Any, method: str, *args: Any) -> Any:
        """Call `method` of `owner`, and wait for its result."""
        if self.loop is None:
            return getattr(owner, method)(*args)
        return wait_for(getattr(owner, f"a{method}")(*args), self.loop)

    def on_the_loop(self) -> bool:
        """Whether this thread is running the graph's event loop."""
        with suppress(RuntimeError):
            return asyncio.get_running_loop() is self.loop
        return False


class ThreadStore:
    """A journal's store in a LangGraph thread: one empty checkpoint, whose writes are the entries."""

    name = "langgraph"

    def __init__(self, saver: Any, thread: str, call: MethodCaller, plan: str, *, resuming: bool) -> None:
        """New input under another plan begins another journal."""
        from langgraph.checkpoint.base import empty_checkpoint

        self._saver = saver
        self._call = call
        self._sending: deque[Future[None]] = deque()
        self._in_order = asyncio.Lock()
        self._failed = False
        found = call(saver, "get_tuple", _address(thread))
        if found is not None and (resuming or found.metadata.get(_PLAN) == plan):
            self._config = found.config
            self._rows = _rows(found)
        else:
            metadata = {"source": "update", "step": -1, "parents": {}, _PLAN: plan}
            self._config = call(saver, "put", _address(thread), empty_checkpoint(), metadata, {})
            self._rows = []

    @property
    def behind(self) -> bool:
        """Whether entries are still on their way to the checkpointer."""
        return bool(self._sending)

    def load(self) -> list[bytes]:
        """The entries that were stored before, in order."""
        return self._rows

    def append(self, number: int, entry: bytes) -> None:
        """Store an entry; under `astream`, start to."""
        write = self._config, [(NAMESPACE, entry.decode())], f"{number:09}"
        if self._call.loop is None:
            self._saver.put_writes(*write)
        else:
            self._sending.append(asyncio.run_coroutine_threadsafe(self._send(write), self._call.loop))

    async def _send(self, write: tuple[Any, ...]) -> None:
        async with self._in_order:
            if self._failed:
                raise OSError("an earlier entry was not stored")
            self._failed = True
            await self._saver.aput_writes(*write)
            self._failed = False

    def flush(self) -> None:
        """Wait until every entry is stored."""
        if self._call.on_the_loop():  # waiting here would block the very loop that stores the entry
            active_guard().warn(
                "a plain tool called on an async graph's loop runs before it is journalled; make it async"
            )
            return
        for sent in list(self._sending):
            sent.result()
            with suppress(ValueError):
                self._sending.remove(sent)

    def close(self) -> None:
        """Do nothing: the checkpointer is the application's."""


def _address(thread: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": NAMESPACE}}


def _rows(found: Any) -> list[bytes]:
    return [entry.encode() for _, _, entry in sorted(found.pending_writes or ())]


def thread_writes(saver: Any, thread: str) -> list[Write]:
    """The writes made in a thread under its latest plan, in order."""
    journal = Journal(dict)
    found = saver.get_tuple(_address(thread))
    journal.read(_rows(found) if found else ())
    return [call for call in journal.calls if not call.began.read_only]
