"""schemathesis, against a real supervisor's own OpenAPI description, with each role's token."""

import re
import subprocess
import sys
import time

import pytest

from reknit.protocol.roles import ROLES
from testkit.helpers import eventually
from testkit.telemetry import guarded_run
from tests.fuzz.mutations import SCALE
from tests.fuzz.test_requests import QUESTION, still_detects

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"
AGENTS = r"^/v1/|/leases/|/plans/|/approvals(/\{id\}/(use|withdraw))?$"
# The paths that each token opens. The webhook's opens one, so it also tries the doors of the others.
OWN = {
    "agent": ["--include-path-regex", AGENTS],
    "webhook": ["--include-path-regex", "^/webhooks/|/pause|/status" if SCALE == 1 else "."],
    "viewer": ["--include-method", "GET"],
    "operator": ["--exclude-method", "GET", "--exclude-path-regex", AGENTS],
}


def with_things_to_ask_about(server):
    """Settings with which half of the requests name something real."""
    spans = [one for _ in range(60) for one in guarded_run(tool_fails=True, start=time.time())]
    server.send(spans)
    (incident,) = eventually(lambda: server.get("incidents"))
    server.http.post("/api/v1/approvals", json=QUESTION | {"id": "q1"}, headers=server.bearer("agent"))
    return f"""
        [dictionaries]
        ids.values = {[incident["id"], spans[0].run_id, "q1"]}
        services.values = ["shop"]
        failures.values = ["tool_errors", "cost_spike"]
        [parameters]
        "path.id" = {{dictionary = "ids", probability = 0.5}}
        "query.service" = {{dictionary = "services", probability = 0.5}}
        "body.service" = {{dictionary = "services", probability = 0.5}}
        "body.failure" = {{dictionary = "failures", probability = 0.5}}
        "query.wait" = 0
        [[operations]]
        include-path = "/api/v1/plans/insight"  # it waits two seconds for a run that it does not know
        parameters = {{"body.run_id" = "{spans[0].run_id}"}}
    """


@pytest.mark.timeout(240 * SCALE)
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("server", ["postgresql", "sqlite"][:SCALE], indirect=True)  # the first is the stricter
def test_no_request_is_a_server_error_or_gets_an_undescribed_reply(server, role, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(with_things_to_ask_about(server))
    scope = [*OWN[role], "--phases=fuzzing" if SCALE == 1 or role == "webhook" else "--phases=coverage,fuzzing"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *scope]
    command += [f"--checks={CHECKS}", "--seed=1", f"--max-examples={5 * SCALE}", "--generation-database=none"]
    command += ["--suppress-health-check=all", "--request-timeout=60", "--max-redirects=0", "--no-shrink", "--no-color"]
    command += [f"--header=Authorization: Bearer {server.tokens[role]}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and int(re.search(r"(\d+) generated", done.stdout)[1]) > 0
    server.http.post(
        "/api/v1/silences", json={"failure": "tool_errors", "lasting": None}, headers=server.bearer("operator")
    )
    still_detects(server)
