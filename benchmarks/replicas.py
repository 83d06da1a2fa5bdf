"""How soon another replica takes over from a leader that is killed or frozen, with a real agent and a cure in force.

The takeover has happened when an operator's request, sent as the leader goes, has been carried out. Detection has
resumed when a fault that is sent straight afterwards has its incident.
"""

import argparse
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx2

from benchmarks.loop import CONFIG, spread
from reknit.client.api import Api
from testkit.batches import BATCH, batches
from testkit.cluster import Cluster
from testkit.postgres import Postgres
from testkit.serving import PROTOBUF
from testkit.telemetry import guarded_run, traces_request


def export(cluster: Cluster, body: bytes) -> bool:
    headers = {**cluster.bearer("agent"), "Content-Type": PROTOBUF}
    with suppress(httpx2.TransportError):
        return httpx2.post(f"{cluster.url}/v1/traces", content=body, headers=headers, timeout=30).is_success
    return False


def pour(cluster: Cluster, rate: int, stop: threading.Event, acknowledged: list[bool]) -> None:
    began = time.monotonic()
    bodies = batches()
    while rate and not stop.wait(began + len(acknowledged) * BATCH / rate - time.monotonic()):
        acknowledged.append(export(cluster, next(bodies)))


def wait_for(cluster: Cluster, key: str, service: str = "") -> None:
    while not any(one[key] and one["service"].startswith(service) for one in cluster.api.get("/api/v1/incidents")):
        cluster.check()
        time.sleep(0.2)


def takeover(cluster: Cluster, operator: Api, service: str, *, frozen: bool) -> tuple[float, float]:
    while (leader := cluster.leader()) is None:
        time.sleep(0.2)
    failing = [span for _ in range(60) for span in guarded_run(tool_fails=True, service=service, start=time.time() - 1)]
    (cluster.freeze if frozen else cluster.kill)(leader)
    began = time.monotonic()
    operator.post("/api/v1/resume")
    acted = time.monotonic() - began
    while not export(cluster, traces_request(failing).SerializeToString()):
        time.sleep(0.2)
    wait_for(cluster, "id", service)
    detected = time.monotonic() - began
    (cluster.thaw if frozen else cluster.start_replica)(leader)
    time.sleep(1)
    return acted, detected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--rate", type=int, default=1000, help="spans a second, from other services")
    options = parser.parse_args()
    stop = threading.Event()
    acknowledged = list[bool]()
    with Postgres() as postgres, Cluster(CONFIG, postgres.new_database()) as cluster:
        for name in "abc":
            cluster.start_replica(name)
        cluster.start_agent("agent", ["benchmarks.loop", "--agent", "0", "20"], {"PYTHONPATH": str(Path.cwd())})
        threading.Thread(target=pour, args=(cluster, options.rate, stop, acknowledged), daemon=True).start()
        began = time.monotonic()
        operator = Api(cluster.url, cluster.tokens["operator"])
        wait_for(cluster, "cure")
        print("| The leader is | Taken over in | Detecting again in |\n|---|---|---|")
        for how, frozen in (("killed", False), ("frozen", True)):
            found = [takeover(cluster, operator, f"{how}-{n}.", frozen=frozen) for n in range(options.trials)]
            acted, detected = (spread(list(times)) for times in zip(*found, strict=True))
            print(f"| {how} | {acted} | {detected} |", flush=True)
        stop.set()
        rate = sum(acknowledged) * BATCH / (time.monotonic() - began)
        incidents = cluster.api.get("/api/v1/incidents")
        print(
            f"\nMedians, with the fastest and the slowest trial, while {rate:,.0f} spans a second were stored. "
            f"{1 + 2 * options.trials} faults gave {len(incidents)} incidents and "
            f"{sum(len(one['treatments']) for one in incidents)} cures."
        )


if __name__ == "__main__":
    main()
