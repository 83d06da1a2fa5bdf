"""The scaler on a real supervisor's port. No KEDA and no cluster take part."""

import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from reknit.protocol import names
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import guarded_run
from tests.keda.client import connected

ROOT = Path(__file__).resolve().parents[2]
WORKER = """
import sys, threading, reknit

reknit.init("shop")
done = threading.Event()

def work():
    with reknit.run("answer"):
        done.wait()

for _ in range(3):
    threading.Thread(target=work).start()
with reknit.run("warm up"):
    pass
sys.stdin.read()
done.set()
"""


def runs(count, **stamp):
    return [span for _ in range(count) for span in guarded_run(start=time.time() - 10, stamp=stamp)]


def test_it_counts_the_runs_that_a_real_guard_has_under_way(stubs, tmp_path):
    with in_process(tmp_path) as served, connected(stubs, served.grpc, served.tokens["viewer"]) as keda:
        variables = {**os.environ, "REKNIT_URL": served.url, "REKNIT_AGENT_TOKEN": served.tokens["agent"]}
        with subprocess.Popen([sys.executable, "-c", WORKER], env=variables, stdin=subprocess.PIPE):
            eventually(lambda: keda.answer() == 3)
            assert keda.active()


def test_a_loop_that_a_dry_run_leaves_uncured_holds_the_workers_across_a_restart(stubs, tmp_path):
    rate = {"measure": "runs_per_second"}
    with in_process(tmp_path) as served, connected(stubs, served.grpc, served.tokens["viewer"]) as keda:
        served.send(runs(60))
        assert keda.value(**rate) == 0.5
        served.send(runs(60, **{names.RUN_LOOPED: True}))
        (incident,) = eventually(lambda: served.get("incidents"))
        assert incident["id"] in keda.refusal(**rate)
    with in_process(tmp_path) as served, connected(stubs, served.grpc, served.tokens["viewer"]) as keda:
        assert keda.refusal(**rate).startswith("FAILED_PRECONDITION")
        eventually(lambda: served.send(runs(30)) or isinstance(keda.answer(**rate), float))
        assert served.get("incidents")[0]["recovered_at"]


def test_a_replica_that_does_not_lead_gives_the_same_answers(stubs, tmp_path, postgres_url):
    with in_process(tmp_path, url=postgres_url) as leader:
        eventually(lambda: leader.services.supervisor.leading)
        with (
            in_process(tmp_path, url=postgres_url) as other,
            connected(stubs, other.grpc, other.tokens["viewer"]) as keda,
        ):

            def counted():
                for agent, replica in (("a", leader), ("b", other)):
                    pull = {"agent": agent, "service": "shop", "environment": "default", "wait": False, "runs_open": 2}
                    replica.http.post("/api/v1/leases/pull", json=pull, headers=replica.bearer("agent"))
                return keda.answer()

            leader.send(runs(60))
            eventually(lambda: counted() == 4)
            leader.send(runs(60, **{names.RUN_LOOPED: True}))
            eventually(lambda: counted() == "FAILED_PRECONDITION")


def test_the_manifests_triggers_are_accepted_and_nothing_in_them_undoes_a_hold(stubs, tmp_path):
    documents = {path.name: yaml.safe_load(path.read_text()) for path in (ROOT / "deploy/keda").glob("*.yaml")}
    containers = {one["name"]: one for one in documents["workers.yaml"]["spec"]["template"]["spec"]["containers"]}
    specs = [one["spec"] for one in documents.values() if one["kind"] == "ScaledObject"]
    assert len(specs) == 2
    with in_process(tmp_path) as served, connected(stubs, served.grpc, served.tokens["viewer"]) as keda:
        for spec in specs:
            (metadata,) = (one["metadata"] for one in spec["triggers"] if one["type"] == "external")
            holders = [name for name, one in containers.items() if metadata["tokenFromEnv"] in str(one["env"])]
            assert holders == [spec["scaleTargetRef"]["envSourceContainerName"]] != ["agent"]
            keda.metadata = metadata | {"tokenFromEnv": served.tokens["viewer"]}
            assert keda.spec().targetSizeFloat == float(metadata["targetValue"])
            assert "fallback" not in spec
            assert "scalingModifiers" not in spec["advanced"]  # with them, our errors would stop a queue waking workers
            assert (spec["minReplicaCount"] == 0) == ("scaleToZero" in metadata)
