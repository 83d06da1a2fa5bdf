"""How long `reknit scan` takes on 10 MB and 100 MB of each format. The files are made up.

Run as `python -m benchmarks.scan [FORMAT...]`.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testkit.files import WRITERS, agent_run


def write(path: Path, format: str, size: int) -> None:
    """Small spans, which cost the most for their bytes. One run is written again and again under new ids."""
    spans = agent_run(turns=10)
    one = WRITERS[format](spans)
    trace_id = spans[0].trace_id
    with path.open("wb") as file:
        for number in range(size // len(one) + 1):
            fresh = f"{number + 1:032x}"
            file.write(one.replace(trace_id.encode(), fresh.encode()).replace(*map(bytes.fromhex, (trace_id, fresh))))


def timed(path: Path) -> tuple[float, int]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "reknit", "scan", "--json", str(path)]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - start, sum(run["spans"] for run in json.loads(output)["runs"])


def main() -> None:
    print("| Format | Spans in 100 MB | 10 MB | 100 MB | Ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for format in sys.argv[1:] or WRITERS:
            results = []
            for size in (10**7, 10**8):
                write(Path(folder, "input"), format, size)
                results.append(timed(Path(folder, "input")))
            (small, _), (large, spans) = results
            print(f"| {format} | {spans:,} | {small:.1f} s | {large:.1f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
