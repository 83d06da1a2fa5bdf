import pytest

from tests.evidence.sources import FEEDS, SOURCES, STORES


def _marked(sources):
    return [pytest.param(name, marks=[pytest.mark.live] if name == "live" else []) for name in sources]


@pytest.fixture(params=_marked(FEEDS))
def followed(request):
    """Each source that has a feed in turn, empty."""
    with FEEDS[request.param](request) as source:
        yield source


@pytest.fixture(params=_marked(SOURCES))
def source(request):
    """Each source of evidence in turn, empty."""
    with SOURCES[request.param](request) as source:
        yield source


@pytest.fixture(params=STORES)
def store(request):
    """The embedded source alone, on each database, with a clock that the test moves."""
    with STORES[request.param](request) as source:
        yield source
