import pytest

from tests.guard.conftest import guarded, supervisor  # noqa: F401
from tests.providers.fakes import Cloud

pytest.register_assert_rewrite("tests.providers.contract")


@pytest.fixture
def cloud(monkeypatch):
    """No client looks for credentials or for a metadata server."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "none")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "none")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    server = Cloud()
    yield server
    server.close()
