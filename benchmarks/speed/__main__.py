"""The supervisor's speed, with Arize Phoenix measured in the same run. The telemetry is made up.

    PHOENIX_PYTHON=<an interpreter with arize-phoenix and 'opentelemetry-sdk<1.46'> python -m benchmarks.speed

Without PHOENIX_PYTHON, Reknit is measured alone. Five million spans take 9 GB and some minutes to store, so name a
--folder to keep them for the next run. `--only retention` first fills a store of 8 GB, and takes about 20 minutes.
"""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

from benchmarks.speed import cure, fleet, idle, ingest, retention
from benchmarks.speed.processes import scratch

PARTS = ("idle", "ingest", "others", "cure", "fleet")


def table(rows: Iterable[tuple[str, ...]]) -> None:
    for number, row in enumerate(rows):
        print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (number == 0), flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--only", nargs="+", choices=(*PARTS, "retention", "fill"), default=PARTS, help="`fill` readies --folder")
    add("--idle-seconds", type=float, default=10)
    add("--spans", type=int, default=512_000, help="for Reknit to ingest")
    add("--phoenix-spans", type=int, default=5120)
    add("--other-spans", type=int, default=102_400, help="for each other dialect, encoding, transport and database")
    add("--stored", type=int, default=5_000_000, help="spans in the store while cures are timed")
    add("--rate", type=int, default=5000, help="spans a second that arrive meanwhile")
    add("--trials", type=int, default=21)
    add("--folder", type=Path, help="where to keep the filled store; its incidents are deleted")
    add("--retention-seconds", type=float, default=600)
    add("--retention-mb", type=int, default=8000, help="the limit of the store, which is filled first")
    add("--agents", type=int, default=1000)
    options = parser.parse_args()
    python = os.environ.get("PHOENIX_PYTHON")
    if "fill" in options.only and not options.folder:
        parser.error("fill needs a --folder")
    with scratch() as home:
        for name in [name for name in os.environ if name.startswith(("REKNIT_", "OTEL_"))]:
            del os.environ[name]
        os.environ["REKNIT_HOME"] = str(home)
        if "fill" in options.only:
            cure.fill(options.folder, options.stored)
        if "idle" in options.only:
            table(idle.measure(python, options.idle_seconds))
        if "ingest" in options.only:
            queries: list[ingest.Row] = []
            table(ingest.measure(python, options.spans, options.phoenix_spans, queries))
            table(queries)
        if "others" in options.only:
            table(ingest.measure_others(options.other_spans))
        if "retention" in options.only:
            limit = options.retention_mb * 10**6
            table(retention.measure(python, options.phoenix_spans, options.retention_seconds, limit))
        if "cure" in options.only:
            table(cure.measure(options.folder or home / "filled", options.stored, options.rate, options.trials))
        if "fleet" in options.only:
            table(fleet.measure(options.agents, options.idle_seconds))


if __name__ == "__main__":
    main()
