"""The memory of a real server on the embedded store with many busy services, and how soon it finds an outage in one.

python -m benchmarks.services [--services 1000] [--runs 200]
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from testkit.exporting import megabytes
from testkit.serving import Served, own_process
from testkit.telemetry import guarded_run, traces_request

_RUNS_A_BATCH = 50
_FAILING_RATE = 5  # runs a second
_PATIENCE = 120.0  # seconds


def healthy_batches(services: int) -> Iterator[bytes]:
    """A batch from each service in turn, without end."""
    draw = random.Random(0)
    while True:
        runs = [guarded_run(service="@@@@", start=time.time()) for _ in range(_RUNS_A_BATCH)]
        body = traces_request([span for run in runs for span in run]).SerializeToString()
        ids = [bytes.fromhex(run[-1].span_id) for run in runs]
        for service in range(services):
            batch = body.replace(b"@@@@", b"%04d" % service)
            for old in ids:
                new = draw.randbytes(len(old))
                batch = batch.replace(old.hex().encode(), new.hex().encode()).replace(old, new)
            yield batch


def time_outage(server: Served, batches: Iterator[bytes]) -> str:
    """Fail the new runs of one service while the others go on, and say when its incident opened."""
    began = time.monotonic()
    sent = 0
    while (elapsed := time.monotonic() - began) < _PATIENCE:
        server.export("traces", next(batches)).raise_for_status()
        if sent < elapsed * _FAILING_RATE:
            server.send(guarded_run(service="0000", tool_fails=True, start=time.time()))
            sent += 1
            if incidents := server.get("incidents"):
                (incident,) = incidents
                return f"Found after {elapsed:.0f} s: {incident['summary']}"
    raise SystemExit(f"The outage was not found in {_PATIENCE:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=200, help="of three spans, for each service")
    options = parser.parse_args()
    batches = healthy_batches(options.services)
    with tempfile.TemporaryDirectory() as folder, own_process(Path(folder)) as server:
        print(f"Idle: {megabytes(server.process):.0f} MB")
        for turn in range(options.runs // _RUNS_A_BATCH):
            for batch in itertools.islice(batches, options.services):
                server.export("traces", batch).raise_for_status()
            print(f"{(turn + 1) * _RUNS_A_BATCH} runs each: {megabytes(server.process):.0f} MB", flush=True)
        print(time_outage(server, batches))
        print(f"At its peak: {megabytes(server.process, peak=True):.0f} MB")


if __name__ == "__main__":
    main()
