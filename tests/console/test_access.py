import os
import pty
import subprocess

import httpx2
import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from reknit.config.tokens import load_tokens
from reknit.server.auth import Caller
from reknit.server.console import PARTS
from reknit.server.console.sessions import LINK_SECONDS, SESSION_SECONDS, ConsoleSessions
from reknit.store.console_sessions import ConsoleSessionStore
from reknit.store.database import Database
from testkit.serving import in_process, own_process, serve_command


def paths(method):
    routes = [route for part in PARTS for route in part.router.routes if method in route.methods]
    found = [route.path.format(id="x", name="x") for route in routes]
    return [path for path in found if path != "/sign-in" and not path.startswith("/assets/")]


def code(served, role):
    return served.http.post("/api/v1/console/links", headers=served.bearer(role)).json()["path"].partition("#")[2]


def test_every_page_and_action_needs_a_session(served):
    assert len(paths("GET")) > 10
    for method in ("GET", "POST"):
        for path in paths(method):
            reply = served.http.request(method, path)
            assert (reply.status_code, reply.headers["location"][:8]) == (303, "/sign-in"), path


def test_every_action_needs_its_own_sessions_form_token(sign_in):
    operator, other = sign_in(), sign_in()
    for path in paths("POST"):
        for data in ({}, {"csrf": other.csrf}, {"csrf": "é"}):
            assert operator.post(path, data=data).status_code == 403, path
    assert operator.post("/pause", data={"csrf": operator.csrf, "paused": "true"}).status_code == 303


def test_a_viewer_may_only_ask_and_sign_out(sign_in):
    viewer = sign_in("viewer")
    for path in set(paths("POST")) - {"/ask", "/sign-out"}:
        reply = viewer.post(path, data={"csrf": viewer.csrf})
        assert reply.status_code == 403 and "only an operator" in reply.text, path


def test_an_action_is_recorded_under_the_persons_name(served, sign_in):
    operator = sign_in()
    operator.post("/pause", data={"csrf": operator.csrf, "paused": "true"})
    assert served.get("cures")["paused_by"] == "ada"


def test_a_form_from_another_site_is_refused(served, sign_in):
    operator = sign_in()
    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1"):
        data = {"csrf": operator.csrf, "paused": "true", "token": served.tokens["viewer"]}
        for path in ("/pause", "/sign-in"):
            assert operator.post(path, data=data, headers={"Origin": origin}).status_code == 403
    assert served.get("cures")["paused_by"] is None


def test_it_answers_only_to_addresses_and_listed_names(tmp_path):
    with in_process(tmp_path, Config.model_validate({"console": {"hosts": ["Reknit.Example"]}})) as served:
        hosts = {"localhost:1": 200, "[::1]:1": 200, "reknit.example": 200, "other.example": 400, "[": 400}
        assert {host: served.http.get("/sign-in", headers={"Host": host}).status_code for host in hosts} == hosts
        proxied = served.http.post(
            "/sign-in", data={"token": served.tokens["viewer"]}, headers={"Origin": "https://reknit.example"}
        )
        assert "Secure" in proxied.headers["set-cookie"]


def test_a_link_works_once_and_gives_a_cookie_that_scripts_cannot_read(served):
    secret = code(served, "viewer")
    cookie = served.http.post("/sign-in", data={"code": secret}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert served.tokens["viewer"] not in secret + cookie
    page = served.http.get("/")
    assert "Viewer, read only" in page.text
    assert "script-src 'self';" in page.headers["content-security-policy"]
    assert served.http.get("/api/v1/status").status_code == 401  # the API takes no cookie, so no form can reach it
    served.http.cookies.clear()
    assert served.http.post("/sign-in", data={"code": secret}).status_code == 403


def test_links_and_sessions_run_out():
    now = 0.0
    tokens = load_tokens()
    sessions = ConsoleSessions(ConsoleSessionStore(Database("sqlite://")), tokens, lambda: now)
    caller = Caller("operator", "ada", tokens.fingerprint(tokens["operator"]))
    link, cookie = sessions.links.issue(caller), sessions.cookies.issue(caller)
    now = LINK_SECONDS + 1
    assert sessions.links.take(link) is None and sessions.cookies.find(cookie).caller == caller
    now = SESSION_SECONDS + 1
    assert sessions.cookies.find(cookie) is None


def test_other_roles_cannot_sign_in(served):
    for role in ("agent", "webhook"):
        assert served.http.post("/sign-in", data={"token": served.tokens[role]}).status_code == 403
        assert served.http.post("/api/v1/console/links", headers=served.bearer(role)).status_code == 403


def test_signing_out_ends_the_session_on_the_server(sign_in):
    operator = sign_in()
    cookies = dict(operator.cookies)
    operator.post("/sign-out", data={"csrf": operator.csrf})
    operator.cookies.update(cookies)
    assert operator.get("/").status_code == 303


def test_signing_in_leads_on_within_the_console_only(served):
    wanted = served.http.get("/runs?q=a+b").headers["location"]
    assert wanted == "/sign-in?next=%2Fruns%3Fq%3Da%2Bb"
    places = {"/runs?q=a+b": "/runs?q=a+b", "//other.example": "/", "/\\other.example": "/", "https://x.example": "/"}
    for asked, given in places.items():
        reply = served.http.post("/sign-in", data={"token": served.tokens["viewer"], "next": asked})
        assert reply.headers["location"] == given


def test_the_command_prints_a_link(served):
    result = CliRunner().invoke(app, ["console", "--viewer", "--url", served.url], catch_exceptions=False)
    address, _, secret = result.stdout.strip().partition("#")
    assert "Viewer, read only" in served.http.post(address, data={"code": secret}, follow_redirects=True).text


def test_an_operators_link_for_a_viewer_rests_on_the_viewer_token_and_names_nobody(served, monkeypatch):
    issued = []
    monkeypatch.setattr("reknit.server.console.sessions.SessionSecrets.issue", lambda _, caller: issued.append(caller))
    headers = {**served.bearer("operator"), "Reknit-User": "on-call"}
    served.http.post("/api/v1/console/links?as_viewer=true", headers=headers).raise_for_status()
    assert issued == [Caller("viewer", "viewer", served.tokens.fingerprint(served.tokens["viewer"]))]


def test_mcp_refuses_another_sites_page(served):
    def status(**headers):
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        accept = {"Accept": "application/json, text/event-stream"}
        return served.http.post("/mcp", json=ping, headers=served.bearer("viewer") | accept | headers).status_code

    assert (status(), status(Origin=served.url)) == (200, 200)
    assert status(Origin="http://other.invalid") == status(Origin="http://other.invalid", Host="other.invalid") == 403


def test_with_the_console_off_the_api_remains(tmp_path):
    with in_process(tmp_path, Config.model_validate({"console": {"enabled": False}})) as served:
        assert [served.http.get(path).status_code for path in ("/", "/sign-in")] == [404, 404]
        assert served.http.post("/api/v1/console/links", headers=served.bearer("operator")).status_code == 409
        assert served.get("search")["runs"] == []


@pytest.mark.parametrize("host", ["https://a.example", "a.example:443", "*", ""])
def test_a_listed_host_is_a_bare_name(host):
    with pytest.raises(ValueError, match="whole name alone"):
        Config.model_validate({"console": {"hosts": [host]}})


def test_serve_prints_a_link_to_a_terminal(tmp_path):
    ours, its = pty.openpty()
    with open(ours) as terminal, subprocess.Popen(serve_command(tmp_path), cwd=tmp_path, stdout=its) as process:
        try:
            os.close(its)
            address, _, secret = next(line for line in terminal if "Console" in line).split()[1].partition("#")
            with httpx2.Client(trust_env=False, timeout=120, follow_redirects=True) as http:
                assert "Can read and act" in http.post(address, data={"code": secret}).text
        finally:
            process.kill()


def test_serve_prints_no_link_to_a_log(tmp_path):
    with own_process(tmp_path) as served:
        line = next(line for line in served.process.stdout if "Console" in line)
        assert "reknit console" in line and "#" not in line
