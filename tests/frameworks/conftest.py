import ssl
from unittest import mock

import pytest

from reknit import integrations
from reknit.guard.state import declared
from tests.frameworks.drivers import ADAPTERS, DRIVERS
from tests.frameworks.scripted import Model
from tests.guard.conftest import guarded, python, supervisor  # noqa: F401

collect_ignore = ["separate"]  # `make frameworks` runs them


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    """Every new client would load them, which is slow, and nothing here speaks TLS."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)


@pytest.fixture(autouse=True)
def own_tool_options():
    """`@reknit.tool` declares options by name for the whole process, and many tests have a tool named `search`."""
    with mock.patch.dict(declared):
        yield


@pytest.fixture
def model(monkeypatch):
    import agents  # not in the separate environment, which has a `model` of its own

    server = Model()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    # The frameworks' own tracing would leave this machine.
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    agents.set_trace_processors([])
    yield server
    server.close()


@pytest.fixture
def switch_off(monkeypatch):
    """Switches patches off, in a guard that has started and in those that will."""

    def switch(*names):
        monkeypatch.setenv("REKNIT_DISABLE_PATCHES", ",".join(names))
        integrations.install(disabled=frozenset(names))

    yield switch
    integrations.install(disabled=frozenset())


@pytest.fixture(params=DRIVERS | ADAPTERS)
def framework(request, model, switch_off):
    """Each framework under its patches, and under its explicit adapter with those patches off."""
    driver = (DRIVERS | ADAPTERS)[request.param]
    if driver.patches_off:
        switch_off(*driver.patches_off)
    return driver
