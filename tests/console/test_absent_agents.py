"""Work whose process has gone is not shown as under way."""

import time
from contextlib import closing
from dataclasses import replace

from reknit.presentation.approval_status import approval_status
from reknit.protocol.approvals import Approval
from reknit.rewind import service
from reknit.rewind.jobs import Job, Jobs
from reknit.store.approvals import ApprovalStore
from reknit.store.database import Database
from testkit.helpers import eventually
from testkit.telemetry import guarded_run

ASKED = Approval(
    id="a", service="shop", tool="pay", explanation="", if_approved="", if_rejected="", asked_at=0, expires_at=900
)


def test_an_approval_is_good_news_only_once_its_agent_has_taken_it():
    for changes, expected in [
        ({"heard_at": 95}, ("warn", "Pending", False)),
        ({"heard_at": 50}, ("warn", "Agent not waiting", True)),
        ({"heard_at": 95, "state": "approved"}, ("busy", "Approved, not used yet", False)),
        ({"heard_at": 50, "state": "approved"}, ("warn", "Approved, not used", True)),
        ({"heard_at": 50, "state": "approved", "used_at": 51}, ("good", "Approved", False)),
    ]:
        status = approval_status(replace(ASKED, **changes), now=100)
        assert (status.tone, status.text, bool(status.caveat)) == expected


def test_a_quiet_run_is_lost_only_once_nothing_speaks_for_it(served):
    now = time.time()
    quiet = {
        name: guarded_run(name=name, start=now - ago)[0] for name, ago in [("new", 60), ("old", 400), ("held", 5000)]
    }
    served.send(list(quiet.values()))
    question = {"id": "q1", "service": "shop", "tool": "pay", "explanation": "", "run_id": quiet["held"].run_id}

    def lost():
        return {run["name"] for run in served.get("runs") if run["lost"]}

    def ask():
        served.http.post("/api/v1/approvals", json=question, headers=served.bearer("agent")).raise_for_status()

    ask()
    assert lost() == {"old"}
    ApprovalStore(served.services.database).change("q1", lambda approval: replace(approval, heard_at=now - 30))
    assert lost() == {"old", "held"}
    ask()  # it was only cut off
    assert lost() == {"old"}


def test_another_replicas_fork_runs_for_as_long_as_it_is_heard_of(postgres_url, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_SECONDS", 0.01)
    now = 0.0
    with closing(Database(postgres_url)) as database:
        own, other = Jobs(database, lambda: now), Jobs(database, lambda: now)
        job = Job(id="a", kind="fork", graph="g", of="t", started_by="me", started_at=0, ends_by=1200, heard_at=1)
        own.save(job)
        with service.RewindService(dict, None, own)._heartbeat(job):
            now = 100.0
            eventually(lambda: other.get("a").state == "running")
        now = 120.0
        assert (other.get("a").state, other.get("a").stopped) == ("failed", True)


def test_every_waiting_approval_is_counted_and_a_cut_list_says_so(served, sign_in, monkeypatch):
    monkeypatch.setattr("reknit.server.console.pages.approvals._MOST_PENDING", 2)
    approvals = ApprovalStore(served.services.database)
    with approvals.transaction():
        approvals.add(replace(ASKED, id="overdue"))
        for number in range(101):
            approvals.add(replace(ASKED, id=f"a{number}", expires_at=time.time() + 900))
    http = sign_in()
    assert "101 calls" in http.get("/").text
    assert "the newest 2 of 101" in http.get("/approvals").text
