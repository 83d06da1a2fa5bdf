"""How soon another replica takes over from a leader that is killed or frozen, with a real agent and a cure in force.

The takeover has happened when an operator's request, sent as the leader goes, has been carried out.
"""

import argparse
import time
from pathlib import Path

from benchmarks.cluster import Cluster
from benchmarks.loop import CONFIG, spread
from benchmarks.postgres import Postgres
from reknit.client.api import Api


def wait_for_cure(cluster: Cluster) -> None:
    cluster.start_agent("agent", ["benchmarks.loop", "--agent", "0", "20"], {"PYTHONPATH": str(Path.cwd())})
    while not any(incident["cure"] for incident in cluster.api.get("/api/v1/incidents")):
        cluster.check()
        time.sleep(0.5)


def takeover(cluster: Cluster, operator: Api, *, frozen: bool) -> float:
    leader = cluster.leader()
    assert leader is not None
    (cluster.freeze if frozen else cluster.kill)(leader)
    began = time.monotonic()
    operator.post("/api/v1/resume")
    seconds = time.monotonic() - began
    (cluster.thaw if frozen else cluster.start_replica)(leader)
    time.sleep(1)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    trials = range(parser.parse_args().trials)
    with Postgres() as postgres, Cluster(CONFIG, postgres.new_database()) as cluster:
        for name in "abc":
            cluster.start_replica(name)
        wait_for_cure(cluster)
        operator = Api(cluster.url, cluster.tokens["operator"])
        print("| The leader is | Taken over in |\n|---|---|")
        for how, frozen in (("killed", False), ("frozen", True)):
            print(f"| {how} | {spread([takeover(cluster, operator, frozen=frozen) for _ in trials])} |", flush=True)
        cures = [one for incident in cluster.api.get("/api/v1/incidents") for one in incident["treatments"]]
        print(f"\nMedians, with the fastest and the slowest trial. Cures applied in all: {len(cures)}.")


if __name__ == "__main__":
    main()
