import ipaddress
import socket

import pytest

from testkit import offline  # noqa: F401
from tests.frameworks.separate.drivers import ADAPTERS, DRIVERS
from tests.frameworks.separate.scripted import AnyAgentModel
from tests.providers.conftest import cloud  # noqa: F401


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """A new release that calls home is stopped before it looks the name up, and fails the test."""
    resolve = socket.getaddrinfo
    elsewhere = []

    def checked(host, *args, **kwargs):
        name = host.decode() if isinstance(host, bytes) else host
        if name not in (None, "localhost") and not _is_loopback(name):
            elsewhere.append(name)
            raise OSError(f"the tests reach no other host: {name}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", checked)
    yield
    assert elsewhere == []


def _is_loopback(name):
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


@pytest.fixture
def model(monkeypatch):
    server = AnyAgentModel()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_BASE", server.url)  # LlamaIndex's name for it
    yield server
    server.close()


@pytest.fixture(params=DRIVERS | ADAPTERS)
def framework(request, model, switch_off, monkeypatch):
    """Each framework under its patch, and under its explicit adapter with that patch off."""
    driver = (DRIVERS | ADAPTERS)[request.param]
    if reason := driver.cannot.get(request.node.originalname):
        pytest.skip(reason)
    if request.param == "crewai":  # it would end five identical calls itself, before the guard's turn comes
        monkeypatch.setattr("crewai.utilities.agent_utils.MAX_REPEATED_TOOL_CALLS", 100)
    if driver.patches_off:
        switch_off(*driver.patches_off)
    return driver
