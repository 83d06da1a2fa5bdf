import pytest

from tests.fuzz.supervised import supervised


@pytest.fixture(params=["sqlite", "postgresql"])
def server(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    with supervised(tmp_path, url) as served:
        yield served
