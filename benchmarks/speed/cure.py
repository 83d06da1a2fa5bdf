"""Time to a cure with a full store and spans pouring in, against an idle supervisor, on the same faults."""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median

import httpx2
from sqlalchemy import Table, func, select

from benchmarks import loop
from benchmarks.speed.ingest import SENDERS
from reknit.demo.harness.processes import Sandbox
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp.decoding import decode_traces
from reknit.store.database import Database
from reknit.store.tables import telemetry as telemetry_tables
from reknit.store.tables.metadata import metadata
from reknit.supervisor.detection.look_back import LOOK_BACK
from testkit.batches import BATCH, batches, spread_over
from testkit.serving import PROTOBUF

RUNS_A_SECOND = 20  # the quickest cure that is benchmarked, and so the one in which a delay shows most
AT_ONCE = 11
_CONFIG = {**loop.CONFIG, "max_store_size": "1TB"}
_HISTORY = 86400.0
# Seconds of lateness that a sender makes up. The agents take both cores while they start, and making all of that up
# would send more than the rate asked for while they are timed.
_MADE_UP = 0.5
_A_TURN = 32  # batches in one transaction


def fill(folder: Path, wanted: int) -> int:
    """Bring a data folder up to so many spans, through the real writer, and forget its incidents. Gives its count."""
    folder.mkdir(parents=True, exist_ok=True)
    spans = telemetry_tables.spans.c
    with closing(Database(f"sqlite:///{folder}/reknit.db")) as database, ThreadPoolExecutor(1) as writer:
        with database.write() as connection:
            telemetry = {table for table in vars(telemetry_tables).values() if isinstance(table, Table)}
            metadata.drop_all(connection, [table for table in metadata.sorted_tables if table not in telemetry])
            metadata.create_all(connection)
            stored = connection.scalar(select(func.count()).select_from(telemetry_tables.spans))
            latest = connection.scalar(select(func.max(spans.received))) or 0.0
            connection.exec_driver_sql("PRAGMA cache_size = -1000000")
        ending = time.time() - LOOK_BACK
        evidence = EmbeddedEvidence(database, lambda: max(latest, ending))
        bodies = batches(clock=spread_over(_HISTORY, max(1, wanted - stored), ending=ending))
        writing = writer.submit(int)
        while stored < wanted:
            records = [span for body in islice(bodies, _A_TURN) for span in decode_traces(body, "protobuf").records]
            writing.result()
            writing = writer.submit(evidence.add, records)
            stored = stored + len(records)
            print(f"Filling {folder}: {stored:,} spans", end="\n" if stored >= wanted else "\r", file=sys.stderr)
        writing.result()
    time.sleep(max(0, latest + LOOK_BACK - time.time()))  # or the supervisor would find the last trials' faults again
    return stored


def _pour(sandbox: Sandbox, rate: int, stop: threading.Event) -> list[float]:
    """Gives the time at which each batch was acknowledged."""
    headers = {"Authorization": f"Bearer {sandbox.tokens['agent']}", "Content-Type": PROTOBUF}
    began = time.monotonic()
    acknowledged = []

    def send(number: int) -> None:
        bodies = batches()
        due = began + number * BATCH / rate
        with httpx2.Client(base_url=sandbox.url, headers=headers, timeout=60, trust_env=False) as http:
            while not stop.wait(due - time.monotonic()):
                http.post("/v1/traces", content=next(bodies)).raise_for_status().close()
                acknowledged.append(time.time())
                due = max(due + SENDERS * BATCH / rate, time.monotonic() - _MADE_UP)

    with ThreadPoolExecutor(SENDERS) as pool:
        list(pool.map(send, range(SENDERS)))
    return acknowledged


def _trials(seeds: range, folder: Path | None, rate: int) -> tuple[list[loop.Trial], float]:
    """With the spans that were acknowledged a second, between the trials' faults and their verdicts."""
    stop = threading.Event()
    with Sandbox(_CONFIG) as sandbox, ThreadPoolExecutor(1) as pool:
        if folder:
            (sandbox.folder / "data").symlink_to(folder.resolve())
        sandbox.start_supervisor()
        pouring = pool.submit(_pour, sandbox, rate, stop) if rate else pool.submit(list)
        try:
            groups = (seeds[first : first + AT_ONCE] for first in seeds[::AT_ONCE])
            trials = [trial for group in groups for trial in loop.trials_in(sandbox, group, RUNS_A_SECOND)]
        finally:
            stop.set()
        during = sum(0 <= at - one.fault_at < one.cure + one.verdict for one in trials for at in pouring.result())
        return trials, during * BATCH / sum(one.cure + one.verdict for one in trials)


def measure(folder: Path, stored: int, rate: int, trials: int) -> Iterator[tuple[str, ...]]:
    stored = fill(folder, stored)
    yield "Spans stored", "Arriving a second", "Healed", "Fault to cure in the agent", "Cure to verdict", "Times idle"
    yield "Target", *[""] * 4, "1.5"
    idle = None
    for held, data, wanted in ((0, None, 0), (stored, folder, rate)):
        found, reached = _trials(range(trials), data, wanted)
        cures = [trial.cure for trial in found]
        verdicts = [trial.verdict for trial in found]
        healed = f"{sum(trial.healed for trial in found)} of {trials}"
        idle = idle or median(cures)
        short = ", but at less than the rate asked for" if reached < 0.97 * wanted else ""
        times = loop.spread(cures), loop.spread(verdicts), f"{median(cures) / idle:.2f}{short}"
        yield f"{held:,}", f"{reached:,.0f}", healed, *times
