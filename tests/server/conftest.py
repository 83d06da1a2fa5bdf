import pytest

from testkit.serving import in_process


@pytest.fixture
def server(tmp_path):
    with in_process(tmp_path) as served:
        yield served
