import subprocess
import sys
import textwrap

import openai
import pytest

import reknit
from reknit.guard import state
from reknit.guard.runs import current
from testkit.helpers import eventually
from tests.guard.fakes import Provider, Supervisor


class Harness(Supervisor):
    def grant(self, *leases):
        self.leases = leases
        self.changed.set()
        eventually(lambda: state.guard.leases.current() == leases)

    def flushed(self, kind=None):
        reknit.shutdown()
        return self.spans(kind)


@pytest.fixture
def supervisor(monkeypatch):
    server = Harness()
    monkeypatch.setenv("REKNIT_URL", server.url)
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "agent-secret")
    yield server
    reknit.shutdown()
    server.close()
    assert current.get() is None


@pytest.fixture
def guarded(supervisor):
    reknit.init(service="support")
    return supervisor


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.close()


@pytest.fixture
def client(provider):
    with openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def ask(client):
    def ask(content="Hi", **options):
        options = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], **options}
        return client.chat.completions.create(**options)

    return ask


@pytest.fixture
def python():
    """Run a script as an agent's own process."""

    def run(script):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
