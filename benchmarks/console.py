"""How long each page of the console takes to answer, from a real `reknit serve` on a full store.

    python -m benchmarks.console [--spans 1000000] [--hours 2]

The telemetry is made up: runs of five spans in four services, four runs to a session, spread over the last hours, and
one run of 5,000 spans. Half of it falls under an incident's cure, so that the chart has to count a side of each.
Rewind is left out: it reads checkpoints, not spans. Processor time, the server's mean, needs Linux.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.protocol import names
from reknit.protocol.records import Span
from reknit.store.database import Database
from reknit.store.incidents import AppliedCure, Incident, Judgement
from reknit.store.state import StateChanges, StateStore
from testkit.serving import own_process
from testkit.telemetry import guarded_run, span

SERVICES = ("support", "search", "billing", "triage")
LONG_RUN = 5000
ASKED = 9


def made_up(count: int, start: float, end: float) -> Iterator[Span]:
    rng = random.Random(1)
    runs = count // 5
    for number in range(runs):
        side = None if number < runs // 2 else names.HOLDOUT if rng.random() < 0.2 else names.TREATED
        stamp = {names.SESSION: f"chat-{number // 16}-{number % 4}", "notes": "n" * 600}
        tool, model, root = guarded_run(
            name=f"flow-{number % 7}",
            service=SERVICES[number % 4],
            start=start + (end - start) * number / runs,
            tool_fails=side != names.TREATED and rng.random() < 0.5,
            cost=rng.random() / 100,
            stamp=stamp | ({side: "lease"} if side else {}),
        )
        yield from (tool, model, *(span(one.name, dict(one.attributes), parent=root) for one in (tool, model)), root)


def made_up_incident(start: float, cured: float, now: float) -> Incident:
    treatment = AppliedCure(
        id="lease",
        incident_id="incident",
        cure="break_circuit",
        holdout=0.2,
        started_at=cured,
        deadline=now,
        expires_at=now,
        seconds=now - cured,
        judgement=Judgement(design="holdout"),
        ended_at=now,
        ended_because="ran out",
    )
    return Incident(
        id="incident",
        service=SERVICES[0],
        environment=names.DEFAULT_ENVIRONMENT,
        failure="tool_errors",
        target_kind="tool",
        target="search",
        state="closed",
        summary="Half of the calls failed.",
        onset=start,
        opened_at=cured,
        closed_at=now,
        limit=0.3,
        trace_id="f" * 32,
        treatments=(treatment,),
    )


def fill(folder: Path, count: int, hours: float) -> tuple[str, str]:
    """Gives the ids of a usual run and of the long one."""
    folder.mkdir()
    now = time.time()
    start = now - 3600 * hours
    cured = now - 1800 * hours
    database = Database(f"sqlite:///{folder}/reknit.db")
    # As if it had arrived long ago, so that the supervisor is not busy catching up with it.
    evidence = EmbeddedEvidence(database, lambda: now - 86400)
    spans = made_up(count - LONG_RUN, start, now)
    while batch := list(islice(spans, 5000)):
        evidence.add(batch)
    usual = evidence.runs(limit=1)[0].id
    tool, model, root = guarded_run(service=SERVICES[0], start=now)
    calls = [span(one.name, dict(one.attributes), parent=root) for one in (tool, model) * (LONG_RUN // 2)]
    evidence.add([*calls[1:], root])
    incident = made_up_incident(start, cured, now)
    StateStore(database).commit(StateChanges(incidents={incident.id: incident}))
    database.close()
    return usual, root.span_id


def processor_seconds(pid: int) -> float:
    """Unlike the wall clock, it means something on a busy machine."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--hours", type=float, default=2.0)
    options = parser.parse_args()
    if options.spans < 2 * LONG_RUN:
        parser.error(f"give at least {2 * LONG_RUN} spans")
    with tempfile.TemporaryDirectory() as name:
        os.environ["REKNIT_HOME"] = name
        usual, long = fill(Path(name) / "data", options.spans, options.hours)
        pages = {
            "Overview": "/",
            "Incidents": "/incidents",
            "An incident, over all of the time": "/incidents/incident",
            "Runs": "/runs",
            "Runs, a search that finds nothing": "/runs?q=absent",
            "Runs, a whole session": "/runs?q=chat-1-1",
            "A run": f"/runs/{usual}",
            f"A run of {LONG_RUN:,} spans": f"/runs/{long}",
            **{f"Costs by {by}": f"/costs?by={by}&period=30d" for by in ("service", "model", "run_name", "session")},
            "Costs by session, the last hour": "/costs?by=session&period=1h",
            "Approvals": "/approvals",
            "Ask": "/ask",
        }
        stored = f"{options.spans:,} spans over {options.hours:g} h"
        print(f"| Page, with {stored} | First | Median of {ASKED} | Processor | Size |")
        print("|---|---|---|---|---|")
        with own_process(Path(name)) as served:
            served.http.post("/sign-in", data={"token": served.tokens["viewer"]})
            for title, path in pages.items():
                before = processor_seconds(served.process.pid)
                replies = [served.http.get(path).raise_for_status() for _ in range(ASKED)]
                times = [reply.elapsed.total_seconds() * 1000 for reply in replies]
                used = (processor_seconds(served.process.pid) - before) * 1000 / ASKED
                figures = " | ".join(f"{one:.0f} ms" for one in (times[0], statistics.median(times), used))
                print(f"| {title} | {figures} | {len(replies[0].content) / 1000:.0f} kB |", flush=True)


if __name__ == "__main__":
    main()
