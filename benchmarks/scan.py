"""How long `reknit scan` takes on 10 MB and 100 MB of each format. The files are made up.

Run as `python -m benchmarks.scan [FORMAT...]`. With `--quick` it reads 3 MB of each, and scales the time to 100 MB.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reknit.evidence.files import read_records
from reknit.explain.scan import scan
from testkit.files import WRITERS, agent_run
from testkit.program_files import PROGRAMS, lines, table

FORMATS = {
    **WRITERS,
    **{name: lambda spans, write=write: lines(write(spans)) for name, write in PROGRAMS.items()},
    "langfuse-csv": lambda spans: table(list(PROGRAMS["langfuse"](spans))),
}


def write(path: Path, format: str, size: int) -> None:
    """Small spans, which cost the most for their bytes. One run is written again and again under new ids."""
    spans = agent_run(turns=10)
    one = FORMATS[format](spans)
    trace_id = spans[0].trace_id
    with path.open("wb") as file:
        for number in range(size // len(one) + 1):
            fresh = f"{number + 1:032x}"
            file.write(one.replace(trace_id.encode(), fresh.encode()).replace(*map(bytes.fromhex, (trace_id, fresh))))


def measured(path: Path) -> tuple[float, int, int]:
    """The command's processor time, its most memory in MB, and the spans that it counted."""
    command = [sys.executable, "-m", "reknit", "scan", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the scan ended with the status {status}")
    return (
        used.ru_utime + used.ru_stime,
        used.ru_maxrss // 1024,
        sum(run["spans"] for run in json.loads(output)["runs"]),
    )


def estimate(path: Path) -> None:
    """Print each format's processor time for 100 MB, scaled from 3 MB in this process."""
    print("| Format | Spans in 100 MB | 100 MB, scaled |\n|---|---|---|")
    gc.disable()  # as the command does
    write(path, "langsmith", 1)
    scan(read_records([path]))  # loads the prices
    for format in FORMATS:
        write(path, format, 3 * 10**6)
        scale = 10**8 / path.stat().st_size
        start = time.process_time()
        spans = sum(run.spans for run in scan(read_records([path])).runs)
        print(f"| {format} | {round(spans * scale, -3):,.0f} | {(time.process_time() - start) * scale:.1f} s |")


def main() -> None:
    if sys.argv[1:] == ["--quick"]:
        with tempfile.TemporaryDirectory() as folder:
            estimate(Path(folder, "input"))
        return
    print("| Format | Spans in 100 MB | 10 MB | 100 MB | Ratio | Memory at 100 MB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for format in sys.argv[1:] or FORMATS:
            results = []
            for size in (10**7, 10**8):
                write(Path(folder, "input"), format, size)
                results.append(measured(Path(folder, "input")))
            (small, _, _), (large, memory, spans) = results
            times = f"{small:.1f} s | {large:.1f} s | {large / small:.1f}"
            print(f"| {format} | {spans:,} | {times} | {memory} MB |", flush=True)


if __name__ == "__main__":
    main()
