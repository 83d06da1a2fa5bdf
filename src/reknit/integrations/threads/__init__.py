"""Threads, thread pools, tasks, greenlets, and the queues that feed them."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "threads",
    (
        PatchTarget("threading", "threads.patches"),
        PatchTarget("concurrent.futures.thread", "threads.patches"),
        PatchTarget("multiprocessing.pool", "threads.patches"),
        PatchTarget("gevent.greenlet", "threads.patches"),
        PatchTarget("gevent.threadpool", "threads.patches"),
        PatchTarget("contextvars", "threads.task_patches"),
        PatchTarget("asyncio.base_events", "threads.task_patches"),
        PatchTarget("uvloop", "threads.task_patches"),
        PatchTarget("anyio._backends._asyncio", "threads.task_patches"),
        PatchTarget("queue", "threads.queue_patches"),
        PatchTarget("asyncio.queues", "threads.queue_patches"),
    ),
    when_off="a run's budget and plan miss the calls of any thread that it starts without copying its context",
)
PATCHES: Final = (PATCH,)
