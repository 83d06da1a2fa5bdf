import pytest

from tests.evidence.sources import SOURCES, STORES


@pytest.fixture(params=SOURCES)
def source(request):
    """Each source of evidence in turn, empty."""
    with SOURCES[request.param](request) as source:
        yield source


@pytest.fixture(params=STORES)
def store(request):
    """The embedded source alone, on each database, with a clock that the test moves."""
    with STORES[request.param](request) as source:
        yield source
