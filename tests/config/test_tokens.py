from concurrent.futures import ThreadPoolExecutor

import pytest

from reknit.config.tokens import TokenError, load_tokens
from reknit.protocol.roles import ROLES, token_file
from reknit.protocol.tokens import find_token


def test_supervisors_that_start_together_agree_on_four_different_tokens():
    with ThreadPoolExecutor(8) as pool:
        loaded = list(pool.map(lambda _: load_tokens(), range(8)))
    assert len({tokens[role] for tokens in loaded for role in ROLES}) == 4
    assert [loaded[0].role_of(loaded[-1][role]) for role in ROLES] == list(ROLES)
    assert loaded[0].role_of("") is None
    assert sorted(path.name for path in token_file("agent").parent.iterdir()) == sorted(ROLES)


def test_a_variable_wins_and_is_not_written_down(monkeypatch):
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", " chosen\n")
    assert load_tokens()["agent"] == find_token("agent", "https://reknit.example") == "chosen"
    assert not token_file("agent").exists()


def test_one_token_for_two_roles_is_refused(monkeypatch):
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "secret")
    monkeypatch.setenv("REKNIT_OPERATOR_TOKEN", "secret")
    with pytest.raises(TokenError, match="REKNIT_OPERATOR_TOKEN is also the agent token") as raised:
        load_tokens()
    assert "secret" not in str(raised.value)


def test_an_emptied_file_opens_nothing():
    load_tokens()
    token_file("viewer").write_text("\n")
    with pytest.raises(TokenError, match="is empty"):
        load_tokens()


def test_a_token_from_a_file_is_only_for_this_machine():
    assert find_token("agent", "http://127.0.0.1:7318") is None
    token = load_tokens()["agent"]
    for url in ("http://127.0.0.1:7318", "http://localhost", "http://[::1]:7318/"):
        assert find_token("agent", url) == token
    for url in ("http://localhost.example", "http://127.0.0.1@reknit.example", "http://192.0.2.1", "http://[", ""):
        assert find_token("agent", url) is None
