"""Two supervisors on one PostgreSQL. Whatever a user or an agent can do at the leader, they can do at the other."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest
from sqlalchemy.exc import OperationalError

from reknit.config.model import Config
from reknit.store.database import Database
from reknit.supervisor import replica
from reknit.supervisor.cluster import leader_calls
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.outbox import outage
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import guarded_run

FAILURES = {"tool_errors": {"cures": ["break_circuit"]}}
CONFIG = Config.model_validate({"failures": FAILURES})
PLACE = {"service": "shop", "failure": "tool_errors", "target": "search"}


@pytest.fixture
def pair(tmp_path, postgres_url):
    with ExitStack() as stack:
        leader, other = (stack.enter_context(in_process(tmp_path, CONFIG, postgres_url)) for _ in range(2))
        assert (leader.services.supervisor.leading, other.services.supervisor.leading) == (True, False)
        yield leader, other


def post(served, path, role="operator", **body):
    return served.http.post(f"/api/v1/{path}", json=body or None, headers=served.bearer(role))


def pull(served, agent="one", **more):
    pull = {"agent": agent, "service": "shop", "environment": "default", "wait": False, **more}
    return post(served, "leases/pull", "agent", **pull).raise_for_status().json()


def send_runs(served, runs, **options):
    served.send([span for _ in range(runs) for span in guarded_run(start=time.time() - 1, **options)])


def apply(served, cure="break_circuit"):
    """Once the leader has read the runs that name the tool."""
    send_runs(served, 5)
    replies = (post(served, "cures", cure=cure, **PLACE) for _ in iter(int, 1))
    return eventually(lambda: (reply := next(replies)).status_code != 404 and reply).raise_for_status().json()


def test_a_fault_that_reaches_only_the_other_is_proposed_approved_and_granted_there(pair):
    leader, other = pair
    send_runs(other, 60, tool_fails=True)
    [incident] = eventually(lambda: [one for one in other.get("incidents") if one["proposal"]])
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda served: post(served, f"incidents/{incident['id']}/approve"), pair))
    assert [reply.status_code for reply in replies] == [200, 200]
    assert [action["action"] for action in other.get("cures")["actions"]] == ["approve"]
    [treatment] = other.get(f"incidents/{incident['id']}")["treatments"]
    assert [[lease["id"] for lease in pull(served)["leases"]] for served in pair] == [[treatment["id"]]] * 2
    assert pull(leader)["revision"] == pull(other)["revision"]


def test_every_control_works_at_the_other_and_is_refused_there_in_the_same_words(pair):
    leader, other = pair
    incident = apply(other, {"set_knob": {"values": {"max_docs": 5, "mode": "1"}, "for": "90s"}})
    [treatment] = incident["treatments"]
    assert (treatment["params"], treatment["seconds"]) == ({"values": {"max_docs": 5, "mode": "1"}}, 90)
    assert post(other, f"cures/{incident['id']}/extend", by="1m").json()["id"] == incident["id"]
    assert pull(other)["leases"][0]["seconds_left"] > 90
    for path, body in [("pause", {}), ("silences", {"failure": "cost_spike", "lasting": "1h"})]:
        post(other, path, **body).raise_for_status()
    for served in (other, leader):  # the second changes nothing
        post(served, f"cures/{treatment['id']}/revert").raise_for_status()
    cures = other.get("cures")
    assert [action["action"] for action in cures["actions"]] == ["revert", "silence", "pause", "extend", "apply"]
    assert (cures["paused_by"], len(cures["silences"])) == ("operator", 1) and cures == leader.get("cures")
    for path, status in [("cures/nothing/revert", 404), (f"incidents/{incident['id']}/approve", 409)]:
        here, there = post(leader, path), post(other, path)
        assert (there.status_code, there.json()) == (status, here.json())


def test_an_agent_that_changes_replica_never_hears_older_news(pair):
    leader, other = pair
    incident = apply(leader)
    for _ in range(10):
        post(leader, f"cures/{incident['id']}/extend", by="1m").raise_for_status()
        revision = pull(leader)["revision"]
        assert pull(other, revision=revision)["revision"] == revision


def test_a_held_pull_at_the_other_is_answered_with_the_new_lease(pair):
    leader, other = pair
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(eventually, lambda: pull(other, revision="none", wait=True)["leases"])
        incident = apply(leader)
        assert held.result()[0]["id"] == incident["treatments"][0]["id"]


def test_both_know_every_agent_and_what_its_sessions_have_spent(pair):
    leader, other = pair
    pull(leader, "one", spent={"chat": {"usd": 0.25}})
    eventually(lambda: pull(other, "two", spent={"chat": {"usd": 0.5}})["spent_elsewhere"] == {"chat": {"usd": 0.25}})
    eventually(lambda: [agent["id"] for agent in leader.get("status")["agents"]] == ["one", "two"])
    pull(other, "one")
    pull(leader, "one", leaving=True)  # which the leader hears first
    pull(other, "three")
    for served in pair:
        eventually(lambda: [agent["id"] for agent in served.get("status")["agents"]] == ["three", "two"])  # noqa: B023


def test_an_alert_that_reaches_both_pages_once(pair):
    alert = {
        "status": "firing",
        "labels": {"alertname": "disk"},
        "fingerprint": "a",
        "startsAt": "2026-01-01T00:00:00Z",
    }
    outcomes = [
        served.http.post("/webhooks/signoz", json={"alerts": [alert]}, headers=served.bearer("webhook")).json()
        for served in reversed(pair)
    ]
    assert outcomes == [{"outcomes": ["paged"]}, {"outcomes": ["repeat"]}]


def test_a_question_asked_at_one_is_answered_at_the_other_and_used_once(pair, caplog):
    leader, other = pair
    question = {
        "id": "q1",
        "service": "shop",
        "environment": "default",
        "run_id": "r",
        "tool": "refund",
        "arguments": {"amount": 5},
        "explanation": "The plan asks for it.",
        "timeout": 600,
    }
    assert post(other, "approvals", "agent", **question).raise_for_status().json()["state"] == "pending"
    eventually(lambda: "needs a person" in caplog.text)
    post(leader, "approvals/q1/approve").raise_for_status()
    with ThreadPoolExecutor(2) as pool:
        used = pool.map(lambda served, claim: post(served, "approvals/q1/use", "agent", claim=claim), pair, "ab")
        assert sorted(reply.status_code for reply in used) == [200, 409]
    assert caplog.text.count("PAGE") == 1


def test_a_person_who_signs_in_at_one_is_signed_in_at_the_other(pair):
    leader, other = pair
    host = {"Host": "localhost:8080"}  # the load balancer's
    code = post(leader, "console/links").json()["path"].partition("#")[2]
    cookie = other.http.post("/sign-in", data={"code": code}, headers=host).headers["set-cookie"].partition(";")[0]
    assert leader.http.get("/incidents", headers={**host, "Cookie": cookie}).status_code == 200
    assert leader.http.post("/sign-in", data={"code": code}, headers=host).status_code == 403


def test_a_replica_says_when_its_configuration_is_not_the_one_in_force(pair):
    _, other = pair
    assert other.services.supervisor.warnings() == []
    other.services.supervisor.reconfigure(Config())
    [warning] = eventually(other.services.supervisor.warnings)
    assert "another configuration than the leader" in warning


def test_with_no_leader_a_control_is_refused_and_never_done_later(pair, monkeypatch):
    leader, other = pair
    monkeypatch.setattr(leader_calls, "LEADER_CALL_TIMEOUT_SECONDS", 0.3)
    with monkeypatch.context() as patch:
        patch.setattr(leader.services.supervisor, "_may_lead", lambda: False)
        reply = post(other, "pause")
    assert (reply.status_code, reply.headers["retry-after"].isdigit()) == (503, True)
    monkeypatch.undo()
    post(other, "silences", failure="cost_spike", lasting="1h").raise_for_status()
    assert other.get("cures")["paused_by"] is None


def test_a_reverted_lease_does_not_come_back_from_a_leader_that_stalls_after_storing_the_revert(pair):
    leader, other = pair
    incident, stored, go_on = apply(leader), threading.Event(), threading.Event()
    store = LeaderLoop.store

    def store_and_stall(loop):
        reverting = bool(loop.work.actions)
        snapshot = store(loop)
        if reverting:
            stored.set()
            go_on.wait(60)
        return snapshot

    with patch.object(LeaderLoop, "store", store_and_stall), ThreadPoolExecutor(1) as pool:
        pool.submit(post, leader, f"cures/{incident['id']}/revert")
        assert stored.wait(60)
        news = pull(other, revision="")
        again = pull(leader, revision=news["revision"])
        go_on.set()
    assert news["leases"] == again["leases"] == []


def test_a_control_whose_answer_is_hard_to_read_is_not_reported_as_failed(pair):
    _, other = pair
    replica_messages, failure = (
        other.services.supervisor.replica_messages,
        OperationalError("", None, OSError("The connection broke.")),
    )
    reply_to, failures = replica_messages.reply_to, [failure]

    def fail_once(id):
        if failures:
            raise failures.pop()
        return reply_to(id)

    with patch.object(replica_messages, "reply_to", fail_once):
        assert post(other, "pause").status_code == 204


def test_readers_that_use_up_the_connections_do_not_stop_the_cures(tmp_path, postgres_url):
    live = Config.model_validate({"failures": FAILURES, "policy": {"mode": "live"}})
    done, reading = threading.Event(), []
    with in_process(tmp_path, live, postgres_url) as served, ThreadPoolExecutor(30) as pool:

        def read_slowly():
            with served.services.database.read():
                reading.append(True)
                done.wait(120)

        try:
            for _ in range(30):
                pool.submit(read_slowly)
            eventually(lambda: len(reading) >= 20)
            send_runs(served, 60, tool_fails=True)
            eventually(lambda: pull(served, revision="none", wait=True)["leases"], seconds=20)
        finally:
            done.set()


def test_a_database_that_hangs_is_paged(tmp_path, postgres_url, monkeypatch, caplog):
    monkeypatch.setattr(outage, "_PAGE_AFTER", 0.3)
    monkeypatch.setattr(replica, "_HUNG", 0.5)
    with in_process(tmp_path, CONFIG, postgres_url), closing(Database(postgres_url)) as other, other.read() as db:
        db.exec_driver_sql("LOCK TABLE memory, spans, pulls")
        eventually(lambda: "PAGE 'Reknit cannot use its database" in caplog.text, seconds=20)
