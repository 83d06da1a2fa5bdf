import stat
import time

import msgspec
import pytest

from reknit.config.tokens import TokenError, Tokens, load_tokens, rotate
from reknit.guard.client.connection import Connection
from reknit.guard.client.poller import pull_leases
from reknit.protocol.leases import Pull
from reknit.protocol.roles import token_file
from reknit.protocol.tokens import find_token
from testkit.helpers import eventually
from testkit.serving import in_process
from tests.operations.processes import reknit

PULL = Pull(agent="a", service="shop", environment="default", wait=False)


def test_a_rotation_drops_no_agent_and_a_revocation_ends_the_old_token(tmp_path):
    with in_process(tmp_path) as served:

        def status_with(token):
            headers = {"Authorization": f"Bearer {token}"}
            return served.http.post(
                "/api/v1/leases/pull", content=msgspec.json.encode(PULL), headers=headers
            ).status_code

        guard, copied = Connection(served.url), served.tokens["agent"]
        for _ in range(3):
            ended = reknit("tokens", "rotate", "agent")
            assert ended.exit_code == 0 and "rk_agent" not in ended.output
            assert pull_leases(guard, PULL).leases == ()
            assert status_with(copied) == 200
        assert reknit("tokens", "rotate", "agent", "--overlap", "0").exit_code == 0
        eventually(lambda: status_with(copied) == 401)
        assert pull_leases(guard, PULL).leases == ()
        assert {stat.S_IMODE(path.stat().st_mode) for path in token_file("agent").parent.iterdir()} == {0o600}


def test_console_sessions_end_with_their_token(tmp_path):
    with in_process(tmp_path) as served:
        served.http.post("/sign-in", data={"token": served.tokens["viewer"]})
        reknit("tokens", "rotate", "viewer")
        assert served.http.get("/incidents").status_code == 200
        reknit("tokens", "rotate", "viewer", "--overlap", "0")
        eventually(lambda: served.http.get("/incidents").status_code != 200)


def test_an_old_token_works_until_its_time_and_no_later_rotation_extends_it():
    now = [time.time()]
    tokens = Tokens(lambda: now[0])
    old = tokens["agent"]
    rotate("agent", 3600, now[0])
    rotate("agent", 86400, now[0])
    now[0] += 3599
    assert (tokens.role_of(old), tokens["agent"]) == ("agent", token_file("agent").read_text().strip())
    now[0] += 2
    assert tokens.role_of(old) is None


def test_a_variable_holds_several_and_the_first_is_sent(monkeypatch):
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "new, old,")
    assert [load_tokens().role_of(one) for one in ("new", "old", "", "new, old,")] == ["agent", "agent", None, None]
    assert find_token("agent", "https://reknit.example") == "new"
    assert "NEW,OLD" in reknit("tokens", "rotate", "agent").stderr


def test_a_mounted_file_is_followed_and_a_bad_one_changes_nothing(monkeypatch, tmp_path):
    mounted = tmp_path / "agent"
    monkeypatch.setenv("REKNIT_AGENT_TOKEN_FILE", str(mounted))
    with pytest.raises(TokenError, match="No such file"):
        load_tokens()
    mounted.write_text("old")
    tokens = load_tokens()
    mounted.write_bytes(b"\xef\xbb\xbfnew\r\nold\r\n")
    assert [tokens.role_of(one) for one in ("new", "old")] == ["agent", "agent"]
    assert find_token("agent", "https://reknit.example") == "new"
    mounted.write_text(tokens["operator"])
    assert (tokens.role_of("unknown"), tokens.role_of("new")) == (None, "agent")
    assert tokens.role_of(tokens["operator"]) == "operator"
    assert "is also the operator token" in tokens.problem


def test_one_roles_missing_file_holds_up_no_others_revocation():
    tokens = load_tokens()
    leaked, operator = tokens["agent"], tokens["operator"]
    token_file("operator").unlink()
    new = rotate("agent", 0, time.time()).read_text().strip()
    assert [tokens.role_of(one) for one in (new, leaked, operator)] == ["agent", None, "operator"]
    assert "No such file" in tokens.problem


def test_there_is_nothing_to_rotate_where_no_supervisor_has_run():
    assert "Run this where `reknit serve` runs" in reknit("tokens", "rotate", "agent").stderr
    assert not token_file("agent").exists()
