"""Child processes, process pools and Celery."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "processes",
    (
        PatchTarget("multiprocessing.process", "processes.patches"),
        PatchTarget("multiprocessing.pool", "processes.patches"),
        PatchTarget("multiprocessing.queues", "processes.patches"),
        PatchTarget("multiprocessing.connection", "processes.patches"),
        PatchTarget("multiprocessing.managers", "processes.patches"),
        PatchTarget("concurrent.futures.process", "processes.patches"),
        PatchTarget("celery.signals", "processes.celery_signals"),
    ),
    when_off="work that a run hands to another process makes its calls outside the run's budget and plan",
)
PATCHES: Final = (PATCH,)
