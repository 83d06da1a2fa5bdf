from contextlib import ExitStack

import pytest

from testkit.gateway.serving import KEYS, served_gateway


@pytest.fixture
def start(monkeypatch):
    """Starts a gateway with these keys of its `gateway` section."""
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    with ExitStack() as stack:
        yield lambda options=None, **settings: stack.enter_context(served_gateway(settings, **(options or {})))


@pytest.fixture
def gateway(start):
    return start()
