import pytest

import reknit
from reknit.guard import state
from reknit.protocol.roles import token_variable
from testkit import serving
from tests.plans.travel import Desk, Travel


@pytest.fixture
def spans(monkeypatch):
    """A guard with no supervisor, and the spans that it emits."""
    from reknit import integrations

    guard, emitted = state.GuardState(state.Settings()), []
    guard.emit = emitted.append
    monkeypatch.setattr(state, "guard", guard)
    integrations.install()
    return emitted


@pytest.fixture
def travel():
    return Travel()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REKNIT_HOME", str(tmp_path_factory.mktemp("server-home")))
        with serving.in_process(tmp_path_factory.mktemp("server")) as served:
            yield served


@pytest.fixture
def desk(server, monkeypatch):
    """A person at a real supervisor, to which agents and commands are pointed."""
    monkeypatch.setenv("REKNIT_URL", server.url)
    for role in ("agent", "viewer", "operator"):
        monkeypatch.setenv(token_variable(role), server.tokens[role])
    person = Desk(server)
    yield person
    for left in person.pending():
        person.answer("reject", left)


@pytest.fixture
def connected(desk):
    reknit.init(service="travel")
    yield desk
    reknit.shutdown()
