"""Ingest into a full store, so that retention must delete as fast as spans arrive."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.speed.ingest import SENDERS, Row, of_phoenix
from benchmarks.speed.processes import cpu_seconds, scratch, wait_until
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp.decoding import decode_traces
from reknit.store import space
from reknit.store.database import Database
from testkit.batches import BATCH, batches
from testkit.exporting import megabytes
from testkit.serving import Served, own_process

FULL = 0.9  # of the limit, at which deletion begins
_AGE = 3600.0  # of what the store is filled with


def fill(url: str, limit: int) -> int:
    """Store spans that arrived an hour ago, until deletion is due. Gives the bytes that each takes."""
    stored = 0

    def clock() -> float:
        return time.time() - _AGE

    with closing(Database(url)) as database:
        evidence = EmbeddedEvidence(database, clock)
        bodies = batches(clock=clock)
        while space.in_use(database) < FULL * limit:
            evidence.add([span for _ in range(4) for span in decode_traces(next(bodies), "protobuf").records])
            stored += 4 * BATCH
        return space.in_use(database) // stored


def _send_for(server: Served, seconds: float, files: Path) -> tuple[int, int]:
    """The spans that were stored, and the most that the store's files took meanwhile."""
    until = time.monotonic() + seconds
    bodies = batches()
    one_at_a_time = threading.Lock()

    def send() -> int:
        sent = 0
        while time.monotonic() < until:
            with one_at_a_time:
                body = next(bodies)
            server.export("traces", body).raise_for_status().close()
            sent += BATCH
        return sent

    largest = 0
    with ThreadPoolExecutor(SENDERS) as pool:
        senders = [pool.submit(send) for _ in range(SENDERS)]
        while not all(sender.done() for sender in senders):
            largest = max(largest, sum(file.stat().st_size for file in files.glob("reknit.db*")))
            time.sleep(0.2)
    return sum(sender.result() for sender in senders), largest


def measure(python: str | None, peer_spans: int, seconds: float, limit: int) -> Iterator[Row]:
    """The last five minutes are never deleted, so a run that is longer needs a limit with room for them."""
    yield (
        *("Ingest under retention", "Spans", "A second", "By processor time", "Deleted, of those stored"),
        *("Largest size, of the limit", "Peak memory", "Times Phoenix"),
    )
    yield "Target", "", "", "", "", "120%", "", "100"
    peer_rate = None
    if python:
        (name, spans, rate, _, _, by_processor, memory), peer_rate = of_phoenix(python, peer_spans)
        yield name, spans, rate, by_processor, "", "", memory, ""
    with scratch() as folder:
        (folder / "reknit.yaml").write_text(f"max_store_size: {limit // 10**6}MB\n")
        (folder / "data").mkdir(mode=0o700)
        url = f"sqlite:///{folder}/data/reknit.db"
        span_bytes = fill(url, limit)
        with own_process(folder) as server:
            used = _used_bytes(server)
            began = time.perf_counter()
            cpu = cpu_seconds(server.process)
            spans, largest = _send_for(server, seconds, folder / "data")
            server.export("traces", next(batches(service="marker", failing=True))).raise_for_status()
            wait_until(lambda: any(one["service"] == "marker" for one in server.get("incidents")), "the last fault")
            rate = spans / (time.perf_counter() - began)
            cpu = cpu_seconds(server.process) - cpu
            deleted = 1 - (_used_bytes(server) - used) / (spans * span_bytes)
            yield (
                *("Reknit", f"{spans:,}", f"{rate:,.0f}", f"{spans / cpu:,.0f}", f"{deleted:.0%}"),
                *(f"{largest / limit:.0%}", f"{megabytes(server.process, peak=True):.0f} MB"),
                f"{rate / peer_rate:.0f}" if peer_rate else "not measured",
            )


def _used_bytes(server: Served) -> float:
    lines = server.http.get("/metrics", headers=server.bearer("viewer")).raise_for_status().text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("reknit_store_used_bytes "))
