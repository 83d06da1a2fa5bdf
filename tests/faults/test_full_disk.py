"""The full disk is simulated: the system refuses every write to a file by a real supervisor's process."""

import resource
import time

import pytest

from testkit.helpers import eventually
from testkit.serving import own_process
from testkit.telemetry import guarded_run, traces_request

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can limit another process")

CONFIG = "{policy: {mode: live}, failures: {tool_errors: {cures: [break_circuit]}}}"


def failing_runs(service):
    return [span for _ in range(60) for span in guarded_run(tool_fails=True, service=service, start=time.time() - 1)]


def leases(served, service):
    pull = {"agent": service, "service": service, "environment": "default", "wait": False}
    return served.http.post("/api/v1/leases/pull", json=pull, headers=served.bearer("agent")).json()["leases"]


def test_nothing_is_acknowledged_that_is_not_stored_and_all_resumes_when_there_is_room(tmp_path):
    (tmp_path / "reknit.yaml").write_text(CONFIG)
    with own_process(tmp_path) as served:
        served.send(failing_runs("first"))
        [lease] = eventually(lambda: leases(served, "first"))

        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        later, question = failing_runs("second"), {"id": "q", "service": "first", "tool": "pay", "explanation": "Why."}
        for reply in (
            served.export("traces", traces_request(later)),
            served.http.post("/api/v1/approvals", json=question, headers=served.bearer("agent")),
            served.http.post(f"/api/v1/cures/{lease['id']}/revert", headers=served.bearer("operator")),
        ):
            assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
        assert len(served.get("runs", limit=1000)) == 60
        assert [one["id"] for one in leases(served, "first")] == [lease["id"]]
        eventually(lambda: any("The store failed" in problem for problem in served.get("status")["problems"]))

        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        served.send(later)
        eventually(lambda: leases(served, "second"))
        assert len(served.get("runs", limit=1000)) == 120
        assert [one["id"] for one in leases(served, "first")] == [lease["id"]]  # the refused revert is not done late
        assert [len(one["treatments"]) for one in served.get("incidents")] == [1, 1]
