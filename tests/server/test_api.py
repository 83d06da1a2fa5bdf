import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import APIRouter

from reknit.client.api import Api, ApiError
from reknit.protocol.leases import Lease, PullReply
from reknit.protocol.roles import ROLES
from reknit.server import app
from reknit.server.auth import Operator
from reknit.server.ingest.bodies import MAX_API_BODY
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import START, guarded_run

PULL = {"agent": "a1", "service": "shop", "environment": "default"}


def pull(server, **fields):
    return server.http.post("/api/v1/leases/pull", json=PULL | fields, headers=server.bearer("agent"))


def posters(path):
    if re.fullmatch(r"/v1/.*|/api/v1/(leases/pull|plans/.*|approvals|approvals/{id}/(use|withdraw))", path):
        return {"agent"}
    if re.fullmatch(r"/mcp|/api/v1/(ask|ask/stream|history|tools/{name}|console/links)", path):  # they only read
        return {"viewer", "operator"}
    return {"webhook"} if path == "/webhooks/signoz" else {"operator"}


def test_every_route_but_the_health_check_refuses_a_missing_token_and_other_roles(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert server.http.get("/healthz").status_code == 200
    del paths["/healthz"], paths["/readyz"]
    assert len(paths) >= 10
    for path, methods in paths.items():
        for method in methods:
            allowed = {"viewer", "operator"} if method == "get" else posters(path)
            url = re.sub(r"{\w+}", "x", path)
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
                assert server.http.request(method, url, headers=headers).status_code == 401, path
            for role in ROLES:
                status = server.http.request(method, url, headers=server.bearer(role)).status_code
                assert (status == 403) == (role not in allowed), (path, role)


def test_the_openapi_page_loads_nothing_from_elsewhere(server):
    page = server.http.get("/docs").text
    assert "http" not in "".join(links := re.findall(r'(?:src|href)="([^"]+)"', page))
    assert [server.http.get(link).status_code for link in links] == [200, 200, 200]
    schema = server.http.get("/openapi.json")
    assert set(re.findall(r'"\$ref":"[^"]*/([^"/]+)"', schema.text)) <= schema.json()["components"]["schemas"].keys()
    assert schema.json()["components"]["schemas"]["Incident"]["properties"]["opened_at"]["type"] == "string"


def test_runs_are_listed_newest_first_with_rfc_3339_times(server):
    server.send([*guarded_run(start=START), *guarded_run(start=START + 1.5, service="desk", cost=None)])
    assert [(run["started_at"], run["cost_usd"]) for run in server.get("runs")] == [
        ("2027-01-15T08:00:01.500Z", None),
        ("2027-01-15T08:00:00.000Z", 0.01),
    ]
    assert [run["service"] for run in server.get("runs", limit=1)] == ["desk"]
    assert [run["service"] for run in server.get("runs", service="shop")] == ["shop"]
    assert server.get("spend", since="2027-01-15T09:00:00Z") == []


def test_the_client_finds_the_token_and_explains_each_refusal(server):
    assert Api(server.url).get("/api/v1/runs", service=None) == []
    for api, path, params, message in [
        (Api(server.url), "/api/v1/runs/nope", {}, "no run 'nope'"),
        (Api(server.url), "/api/v1/incidents/nope", {}, "no incident 'nope'"),
        (Api(server.url), "/api/v1/runs", {"limit": 0}, "limit: .* greater than or equal to 1"),
        (Api(server.url, server.tokens["agent"]), "/api/v1/runs", {}, "agent token was sent. Set REKNIT_VIEWER_TOKEN"),
        (Api(server.url, "two\nlines"), "/api/v1/runs", {}, "^The token holds a character"),
        (Api(server.url), "/docs", {}, "not with JSON"),
        (Api("localhost:7318"), "/api/v1/runs", {}, "not an address"),
    ]:
        with pytest.raises(ApiError, match=message):
            api.get(path, **params)


def test_a_route_learns_who_the_operator_is(tmp_path, monkeypatch):
    router = APIRouter()

    @router.post("/who")
    def who(caller: Operator) -> str:
        return caller.name

    monkeypatch.setattr(app, "ROUTERS", (router,))
    monkeypatch.setenv("LOGNAME", "zoë\x1b")
    with in_process(tmp_path) as server:
        assert Api(server.url).post("/who") == "zoë"
        assert server.http.post("/who", headers=server.bearer("operator")).json() == "operator"


def test_a_pull_is_held_until_its_own_leases_change(server, monkeypatch):
    supervisor, changed = server.services.supervisor, server.services.leases_changed
    grants, asked = [PullReply(revision="1")], []
    monkeypatch.setattr(supervisor, "reply_to", lambda pull: asked.append(pull) or grants[-1])
    monkeypatch.setattr(supervisor, "hold_seconds", lambda pull: 600)
    assert pull(server, revision="stale").json()["revision"] == "1"
    assert pull(server, revision="1", wait=False).json()["revision"] == "1"
    asked.clear()
    with ThreadPoolExecutor(40) as pool:
        held = [pool.submit(pull, server, revision="1", agent=f"a{number}") for number in range(40)]
        eventually(lambda: len(asked) == 40)
        changed.notify()  # another service's
        eventually(lambda: len(asked) == 80)
        assert not any(reply.done() for reply in held)
        grants.append(PullReply(revision="2", leases=(Lease(id="l1", cure="break_circuit", seconds_left=9),)))
        changed.notify()
        assert {reply.result().json()["leases"][0]["id"] for reply in held} == {"l1"}


def test_a_held_pull_ends_on_time_and_at_shutdown(server, monkeypatch):
    revision = pull(server).json()["revision"]
    monkeypatch.setattr(server.services.supervisor, "hold_seconds", lambda pull: 0.05)
    assert pull(server, revision=revision).json()["revision"] == revision
    monkeypatch.setattr(server.services.supervisor, "hold_seconds", lambda pull: 600)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(pull, server, revision=revision, agent="late")
        eventually(lambda: "late" in [agent["id"] for agent in server.get("status")["agents"]])
        server.services.leases_changed.close()
        assert held.result().status_code == 200


def test_status_lists_agents_with_what_they_have_applied(server):
    pull(server, applied=["l1"], runs_started=4, version="2.0", warnings=["groq 9 is not guarded"])
    status = server.get("status")
    (agent,) = status["agents"]
    assert (agent["applied"], agent["version"], agent["warnings"]) == (["l1"], "2.0", ["groq 9 is not guarded"])
    assert "none of its traces" in status["warnings"][0]


def test_a_bad_pull_is_refused(server):
    assert "$.runs_started" in pull(server, runs_started="many").json()["detail"]
    assert pull(server, version="x" * MAX_API_BODY).status_code == 413
