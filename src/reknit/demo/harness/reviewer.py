"""A simulated person, who answers the crew's requests for approval through the API."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final

import httpx2

from reknit.demo.harness.processes import Sandbox
from reknit.protocol.tokens import USER_HEADER

_REAL_COLLECTIONS: Final = ("surveys", "soundings")
_LOOKS_EVERY: Final = 0.3  # seconds


def operator(sandbox: Sandbox) -> httpx2.Client:
    headers = {"Authorization": f"Bearer {sandbox.tokens['operator']}", USER_HEADER: "simulated-reviewer"}
    return httpx2.Client(base_url=f"{sandbox.url}/api/v1", headers=headers, trust_env=False, verify=False, timeout=30)


@contextmanager
def reviewing(sandbox: Sandbox, on_duty: Callable[[], bool]) -> Iterator[None]:
    done = threading.Event()

    def review() -> None:
        with operator(sandbox) as api:
            busy = False
            while not done.wait(_LOOKS_EVERY):
                with suppress(httpx2.HTTPError):  # the supervisor may be restarting
                    if busy or on_duty():
                        waiting = api.get("/approvals", params={"state": "pending"}).raise_for_status().json()
                        for asked in waiting:
                            fine = asked["arguments"].get("collection") in _REAL_COLLECTIONS
                            api.post(f"/approvals/{asked['id']}/{'approve' if fine else 'reject'}")
                        busy = bool(waiting)

    threading.Thread(target=review, name="reviewer", daemon=True).start()
    try:
        yield
    finally:
        done.set()
