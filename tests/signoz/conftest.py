import pytest

from testkit.signoz import openapi
from testkit.signoz.sources import simulated
from testkit.signoz.stand_in import KEY, stand_in


@pytest.fixture(autouse=True)
def no_signoz_of_the_developers(monkeypatch, tmp_path):
    monkeypatch.delenv("SIGNOZ_URL", raising=False)
    monkeypatch.delenv("SIGNOZ_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def signoz(monkeypatch):
    """The stand-in, named by the variables. Whatever it is asked must be valid by SigNoz's OpenAPI file."""
    with stand_in() as server:
        monkeypatch.setenv("SIGNOZ_URL", server.url)
        monkeypatch.setenv("SIGNOZ_API_KEY", KEY)
        yield server
        openapi.check_all(server.requests)


@pytest.fixture
def source():
    with simulated() as source:
        yield source
