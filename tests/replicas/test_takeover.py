"""Real replicas and a real agent, whose requests go to each replica in turn."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2

from testkit.cluster import Cluster
from testkit.helpers import eventually
from testkit.postgres import Postgres
from testkit.signoz.stand_in import VIEWER_KEY, stand_in
from testkit.telemetry import guarded_run, traces_request

ROOT = str(Path(__file__).parents[2])
LIVE = {"policy": {"mode": "live", "max_cures_per_hour": 1}, "failures": {"tool_errors": {"cures": ["break_circuit"]}}}


def start(cluster, *replicas, **variables):
    for name in replicas:
        cluster.start_replica(name)
    agent = cluster.start_agent("agent", ["tests.end_to_end.agent"], {"PYTHONPATH": ROOT, **variables})
    eventually(lambda: len(cluster.api.get("/api/v1/runs", limit=120)) == 120)
    return agent


def incident_with(cluster, key, target="search"):
    def find():
        cluster.check()
        return next((one for one in cluster.api.get("/api/v1/incidents") if one[key] and one["target"] == target), None)

    return eventually(find, seconds=150)


def still_cured(agent):
    first = len(agent.output())
    eventually(lambda: agent.output()[first:].count("\n") > 100)
    return agent.output()[first:].count("fallback") > 60


def break_another_tool(cluster):
    spans = [span for _ in range(60) for span in guarded_run(tool_fails=True, service="support", start=time.time() - 1)]
    for span in spans[::3]:
        span.attributes["gen_ai.tool.name"] = "fetch"
    headers = {**cluster.bearer("agent"), "Content-Type": "application/x-protobuf"}
    body = traces_request(spans).SerializeToString()
    httpx2.post(f"{cluster.url}/v1/traces", content=body, headers=headers, timeout=60).raise_for_status()


@contextmanager
def one_lease_throughout(cluster, incident):
    """Of whichever replica answers, as often as an agent would ask."""
    done, pull = threading.Event(), {"agent": "onlooker", "wait": False}
    pull |= {key: incident[key] for key in ("service", "environment")}

    def look():
        seen = set()
        with httpx2.Client(headers=cluster.bearer("agent"), timeout=60) as http:
            while not done.wait(0.2):
                if (reply := http.post(f"{cluster.url}/api/v1/leases/pull", json=pull)).is_success:
                    seen.add(tuple(lease["id"] for lease in reply.json()["leases"]))
        return seen

    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(look)
        try:
            yield
        finally:
            done.set()
    assert looking.result() == {(incident["treatments"][0]["id"],)}


def test_one_cure_and_one_budget_through_a_killed_leader_and_a_frozen_one(postgres_url):
    with Cluster(LIVE, postgres_url) as cluster:
        agent = start(cluster, "a", "b", "c")
        (cluster.folder / "broken").touch()
        cured = incident_with(cluster, "cure")

        with one_lease_throughout(cluster, cured):
            cluster.kill(eventually(cluster.leader))
            second = eventually(cluster.leader)
            assert incident_with(cluster, "verdict")["verdict"] == "healed"
            cluster.freeze(second)
            third = eventually(cluster.leader)
        break_another_tool(cluster)
        refused = incident_with(cluster, "refusal", "fetch")
        assert "hour" in refused["refusal"]

        cluster.thaw(second)
        assert still_cured(agent)
        cluster.kill(third)
        assert eventually(cluster.leader) == second
        assert still_cured(agent)
        treatments = {one["id"]: [it["id"] for it in one["treatments"]] for one in cluster.api.get("/api/v1/incidents")}
        assert treatments == {cured["id"]: [cured["treatments"][0]["id"]], refused["id"]: []}


def test_a_cure_outlasts_a_crash_of_the_database_and_is_then_judged():
    with Postgres(durable=False) as postgres, Cluster(LIVE, postgres.new_database()) as cluster:
        agent = start(cluster, "a", "b")
        (cluster.folder / "broken").touch()
        cured = incident_with(cluster, "cure")
        eventually(lambda: "fallback" in agent.output())

        postgres.crash()
        for url in cluster.urls.values():
            reply = httpx2.get(f"{url}/api/v1/incidents", headers=cluster.bearer("viewer"), timeout=60)
            assert (reply.status_code, "retry-after" in reply.headers) == (503, True)
            assert httpx2.get(f"{url}/readyz", timeout=60).status_code == 503
        assert still_cured(agent)

        postgres.start()
        eventually(cluster.leader)
        judged = incident_with(cluster, "verdict")
        assert (judged["id"], judged["verdict"], len(judged["treatments"])) == (cured["id"], "healed", 1)
        assert len(cluster.api.get("/api/v1/incidents")) == 1


def test_a_cure_that_is_measured_in_signoz_outlasts_a_rolling_restart(postgres_url):
    with stand_in(with_grpc=True) as signoz:
        settings = {**LIVE, "signoz": {"url": signoz.url, "otlp": signoz.url}}
        with Cluster(settings, postgres_url, {"SIGNOZ_API_KEY": VIEWER_KEY}) as cluster:
            start(cluster, "a", "b", OTEL_EXPORTER_OTLP_ENDPOINT=signoz.grpc, OTEL_EXPORTER_OTLP_PROTOCOL="grpc")
            (cluster.folder / "broken").touch()
            with one_lease_throughout(cluster, incident_with(cluster, "cure")):
                logs = [cluster.stop("a")]
                cluster.start_replica("c")
                logs.append(cluster.stop("b"))
                assert incident_with(cluster, "verdict")["verdict"] == "healed"
            assert (eventually(cluster.leader), len(cluster.api.get("/api/v1/incidents"))) == ("c", 1)
            assert all("has stopped" in log and "Traceback" not in log and "PAGE" not in log for log in logs), logs
