"""Python's threads and thread pools."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "threads",
    (PatchTarget("threading", "threads.patches"), PatchTarget("concurrent.futures.thread", "threads.patches")),
    when_off="a run's budget and plan miss the calls of any thread that it starts without copying its context",
)
PATCHES: Final = (PATCH,)
