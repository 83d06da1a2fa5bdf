import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test reads the developer's tokens, or reaches their supervisor or collector."""
    for name in list(os.environ):
        if name.startswith(("REKNIT_", "OTEL_")) and name != "REKNIT_SHARED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, which is not part of this repository."""
    folder = os.environ.get("REKNIT_SHARED")
    if folder and Path(folder).is_dir():
        return Path(folder)
    if os.environ.get("CI"):
        pytest.fail("REKNIT_SHARED must name the folder of public data in CI")
    pytest.skip("set REKNIT_SHARED to the folder of public data")
