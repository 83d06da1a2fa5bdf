"""The memory of a real server on the embedded store, with many busy services.

python -m benchmarks.services [--services 1000] [--runs 200]
"""

import argparse
import tempfile
import time
from pathlib import Path

from testkit.exporting import megabytes
from testkit.helpers import eventually
from testkit.serving import own_process
from testkit.telemetry import guarded_run, traces_request

_RUNS_A_BATCH = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=200, help="of three spans, for each service")
    options = parser.parse_args()
    runs = [guarded_run(service="@@@@", start=time.time()) for _ in range(_RUNS_A_BATCH)]
    body = traces_request([span for run in runs for span in run]).SerializeToString()
    ids = [bytes.fromhex(run[-1].span_id) for run in runs]
    with tempfile.TemporaryDirectory() as folder, own_process(Path(folder)) as server:
        print(f"Idle: {megabytes(server.process):.0f} MB")
        for turn in range(options.runs // _RUNS_A_BATCH):
            for service in range(options.services):
                batch = body.replace(b"@@@@", b"%04d" % service)
                for number, old in enumerate(ids):
                    new = b"\xf0" + (turn * 10**8 + service * 10**3 + number).to_bytes(7)
                    batch = batch.replace(old.hex().encode(), new.hex().encode()).replace(old, new)
                server.export("traces", batch).raise_for_status()
            print(f"{(turn + 1) * _RUNS_A_BATCH} runs each: {megabytes(server.process):.0f} MB", flush=True)
        server.send(
            [span for _ in range(30) for span in guarded_run(service="0000", tool_fails=True, start=time.time())]
        )
        (incident,) = eventually(lambda: server.get("incidents"), 120)
        print(f"At its peak: {megabytes(server.process, peak=True):.0f} MB. Then found: {incident['summary']}")


if __name__ == "__main__":
    main()
