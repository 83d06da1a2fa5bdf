import os
import socket
import time

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=60):
    """Wait for another thread or process, and give back what the condition found."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found


def missing(what):
    """A developer may lack it; CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)
