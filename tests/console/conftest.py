import re

import httpx2
import pytest

from testkit.serving import in_process
from tests.console.stage import staged


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """One demo and one browser. It ends with its module, since Playwright holds the thread's event loop."""
    with staged(tmp_path_factory.mktemp("console")) as stage:
        yield stage


@pytest.fixture
def served(tmp_path):
    with in_process(tmp_path) as served:
        yield served


@pytest.fixture
def sign_in(served):
    """A client with a session, and that session's CSRF token as `csrf`."""
    clients = []

    def client(role="operator"):
        clients.append(http := httpx2.Client(base_url=served.url, trust_env=False, verify=False, timeout=120))
        page = http.post("/sign-in", data={"token": served.tokens[role], "name": "ada"}, follow_redirects=True)
        http.csrf = re.search(r'name="csrf" value="(.*?)"', page.text)[1]
        return http

    yield client
    for http in clients:
        http.close()
