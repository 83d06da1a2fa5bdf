"""The processor time of each command that reports, of its API route and of its page, on a small and a large input.

    python -m benchmarks.commands [WORD...]

Words choose the rows that contain any of them. The inputs are made up. Each row adds the command's time to that of a
real `reknit serve`, which needs Linux; one that is quick is tried twice, for its first use may load code. Incidents are
stored behind the supervisor's back, so that it does no work on them.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import yaml

from benchmarks.console import made_up_incident, processor_seconds
from reknit.common.figures import counted
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.protocol import names
from reknit.protocol.approvals import Approval
from reknit.store.approvals import ApprovalStore
from reknit.store.database import Database
from reknit.store.incidents import Stage
from reknit.store.state import StateChanges, StateStore
from testkit.files import WRITERS, agent_run
from testkit.serving import Served, own_process
from testkit.telemetry import guarded_run, span


@dataclass(frozen=True)
class Size:
    services: int  # each with ten runs, an open incident and a waiting approval
    incidents: int
    spans: int  # of one run
    files: int


SIZES = {"Small": Size(2, 5, 30, 1), "Large": Size(300, 5000, 50_000, 2000)}
COMMANDS = (
    "--help",
    "status",
    "incidents",
    "incidents --limit 5000",
    "incidents --limit 5000 --json",
    "incidents i0",
    "runs --limit 3000",
    "runs {run}",
    "runs {run} --json",
    "cures",
    "approvals --limit 300",
    "explain {run}",
    "explain i0",
    "scan {files}",
    "signoz export --out exported --config services.yaml",
)
ROUTES = ("status", "incidents?limit=5000", "runs?limit=3000", "runs/{run}", "cures", "approvals", "explain/{run}")
PAGES = ("/", "/incidents?limit=2000", "/incidents/i0", "/runs", "/runs/{run}", "/approvals", "/costs?by=service")


def store_runs(database: Database, size: Size, now: float) -> str:
    """Gives the id of the long one, whose steps each hold a tool call and a model call."""
    evidence = EmbeddedEvidence(database, lambda: now - 86400)  # so that the supervisor has nothing to catch up with
    runs = (guarded_run(service=f"s{n % size.services}", start=now - n / 10) for n in range(10 * size.services))
    evidence.add([one for run in runs for one in run])
    tool, model, root = guarded_run(service="s0", start=now - size.spans, duration=float(size.spans))
    spans = []
    for number in range(size.spans // 3):
        attributes = {names.RUN_ID: root.span_id, names.KIND: names.STEP}
        spans.append(step := span(f"step {number % 40}", attributes, parent=root, start=root.start + 3 * number))
        spans += (span(one.name, dict(one.attributes), parent=step, error=number % 50 == 0) for one in (tool, model))
    evidence.add([*spans, root])
    return root.span_id


def store_records(database: Database, size: Size, now: float) -> None:
    changes = StateChanges()
    approvals = ApprovalStore(database)
    stages = tuple(Stage(name=name, at=now, summary="Half of them failed. " * 6) for name in ("detect", "heal") * 4)
    for number in range(size.incidents):
        one = made_up_incident(now - 600 - number, now - 300 - number, now + 3600)
        one = replace(one, id=f"i{number}", service=f"s{number % size.services}", stages=stages)
        if number < size.services:
            in_force = replace(one.treatments[0], id=f"lease{number}", ended_at=None, ended_because=None)
            one = replace(one, state="verifying", closed_at=None, treatments=(in_force,))
            call = {"id": f"a{number}", "service": one.service, "tool": "refund", "arguments": {"order": number}}
            words = dict.fromkeys(("explanation", "if_approved", "if_rejected"), "It is not in the plan.")
            approvals.add(Approval(**call, **words, asked_at=now, expires_at=now + 3600))
        changes.incidents[one.id] = one
    StateStore(database).commit(changes)


def write_files(folder: Path, size: Size) -> str:
    writers = list(WRITERS.values())
    for number in range(size.files):
        (folder / f"f{number}").write_bytes(writers[number % len(writers)](agent_run(turns=3)))
    own = {f"s{n}": {"failures": {"cost_spike": {"over_usd": 1 + n}}} for n in range(size.services)}
    (folder / "services.yaml").write_text(yaml.safe_dump({"services": own}))
    return " ".join(f"f{number}" for number in range(size.files))


def used(served: Served, work: Callable[[], object]) -> float:
    def so_far() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return children.ru_utime + children.ru_stime + processor_seconds(served.process.pid)

    before = so_far()
    work()
    return so_far() - before


def measure(size: Size, words: list[str]) -> Iterator[tuple[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        now = time.time()
        os.environ["REKNIT_HOME"] = name
        (folder / "data").mkdir()
        database = Database(f"sqlite:///{folder}/data/reknit.db")
        given = {"run": store_runs(database, size, now), "files": write_files(folder, size)}
        with own_process(folder) as served:
            store_records(database, size, now)
            database.close()
            os.environ["REKNIT_URL"] = served.url
            served.http.post("/sign-in", data={"token": served.tokens["viewer"]})

            def command(line: str) -> None:
                arguments = [sys.executable, "-m", "reknit", *line.format(**given).split()]
                subprocess.run(arguments, cwd=folder, stdout=subprocess.DEVNULL, check=True)

            def get(path: str) -> None:
                served.http.get(path.format(**given), headers=served.bearer("viewer")).raise_for_status()

            work = {f"reknit {line}": partial(command, line) for line in COMMANDS}
            work |= {f"GET {path}": partial(get, path) for path in (*(f"/api/v1/{one}" for one in ROUTES), *PAGES)}
            for title, one in work.items():
                if not words or any(word in title for word in words):
                    first = used(served, one)
                    yield title.format(run="RUN", files="FILE..."), first if first > 0.3 else used(served, one)


def main() -> None:
    columns = [dict(measure(size, sys.argv[1:])) for size in SIZES.values()]
    print(f"| | {' | '.join(SIZES)} |\n|---|---|---|")
    for title in columns[0]:
        print(f"| `{title}` | {' | '.join(f'{column[title]:.2f} s' for column in columns)} |")
    print()
    for title, size in SIZES.items():
        counts = f"{size.incidents:,} incidents, a run of {size.spans:,} spans, {counted(size.files, 'file')}"
        print(f"{title}: {size.services} services, each with an open incident and an approval; {counts}.")


if __name__ == "__main__":
    main()
