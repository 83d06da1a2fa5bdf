"""A simulated person, who answers the crew's requests for approval through the API."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

from reknit.common.background import Worker
from reknit.demo.harness.processes import Sandbox

_REAL_COLLECTIONS: Final = ("surveys", "soundings")
_POLL_SECONDS: Final = 0.3


@contextmanager
def reviewing(sandbox: Sandbox, on_duty: Callable[[], bool]) -> Iterator[None]:
    """Answer requests for approval during the block, whenever `on_duty` says so."""
    busy = False  # requests were waiting at the last look

    def review() -> None:
        nonlocal busy
        if not (busy or on_duty()):
            return
        waiting = api.get("/approvals", params={"state": "pending"}).raise_for_status().json()
        for asked in waiting:
            fine = asked["arguments"].get("collection") in _REAL_COLLECTIONS
            api.post(f"/approvals/{asked['id']}/{'approve' if fine else 'reject'}")
        busy = bool(waiting)

    with sandbox.reviewer_client() as api:
        worker = Worker("reviewer", review, _POLL_SECONDS, last_step=False)  # it outlasts a supervisor's restart
        worker.start()
        try:
            yield
        finally:
            worker.stop()
