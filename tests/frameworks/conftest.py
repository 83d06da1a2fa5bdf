import ssl

import agents
import pytest

from tests.frameworks.drivers import DRIVERS
from tests.frameworks.scripted import Model
from tests.guard.conftest import guarded, python, supervisor  # noqa: F401


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    """Every new client would load them, which is slow, and nothing here speaks TLS."""
    monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)


@pytest.fixture
def model(monkeypatch):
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


@pytest.fixture(params=DRIVERS)
def framework(request, model):
    return DRIVERS[request.param]
