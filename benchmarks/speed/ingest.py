"""Spans a second, until they can be queried and the detectors have seen the last of them."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.processes import cpu_seconds, phoenix, scratch, wait_until
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.otlp.decoding import Encoding
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.database import Database
from testkit.batches import BATCH, RUN, Dialect, batches, spread_over
from testkit.exporting import megabytes, over_grpc
from testkit.postgres import Postgres
from testkit.serving import PROTOBUF, Served, own_process

SENDERS = 4
HISTORY = 3600.0  # the spans' own times are spread over the last hour

Row = tuple[str, ...]


class Way(NamedTuple):
    name: str
    dialect: Dialect = "guard"
    encoding: Encoding = "protobuf"
    grpc: bool = False
    postgres: bool = False


USUAL = Way("Reknit")
OTHERS = (
    Way("Over gRPC", grpc=True),
    Way("As JSON", encoding="json"),
    Way("OpenTelemetry's GenAI spans", "genai"),
    Way("OpenInference's spans", "openinference"),
    Way("On PostgreSQL", postgres=True),
)
_HEAD = ("Spans", "Stored, a second", "Detected after", "Both, a second", "By processor time", "Peak memory")


def _bodies(spans: int, way: Way) -> list[bytes]:
    """Made beforehand, so that the sender takes little of the machine while the clock runs."""
    clock = spread_over(HISTORY, spans, ending=time.time())
    return list(islice(batches(way.dialect, way.encoding, clock=clock), max(1, spans // BATCH)))


def _send_all(send: Callable[[bytes], object], bodies: list[bytes]) -> None:
    with ThreadPoolExecutor(SENDERS) as pool:
        list(pool.map(send, bodies))


@contextmanager
def _sender(server: Served, way: Way) -> Iterator[Callable[[bytes], object]]:
    if way.grpc:
        with over_grpc(server) as export:
            yield export
    else:
        content_type = "application/json" if way.encoding == "json" else PROTOBUF
        yield lambda body: server.export("traces", body, content_type).raise_for_status().close()


def _row(name: str, spans: int, stored: float, detected: float | None, cpu: float, peak: float) -> Row:
    both = ("", "") if detected is None else (f"{detected - stored:.1f} s", f"{spans / detected:,.0f}")
    return name, f"{spans:,}", f"{spans / stored:,.0f}", *both, f"{spans / cpu:,.0f}", f"{peak:.0f} MB"


def of_phoenix(python: str, spans: int) -> tuple[Row, float]:
    bodies = _bodies(spans, USUAL)
    spans = len(bodies) * BATCH
    with scratch() as folder, phoenix(python, folder) as server:
        began = time.perf_counter()
        cpu = cpu_seconds(server.process)
        _send_all(server.export, bodies)
        wait_until(lambda: server.stored() >= spans, "Phoenix to store the spans", every=0.2)
        seconds = time.perf_counter() - began
        cpu = cpu_seconds(server.process) - cpu
        return _row("Phoenix", spans, seconds, None, cpu, megabytes(server.process, peak=True)), spans / seconds


def _of_reknit(server: Served, spans: int, way: Way) -> tuple[Row, float]:
    """The last batch holds a fault. The detectors read in order, so its incident shows that they have caught up."""
    bodies = _bodies(spans, way)
    marker = f"marker-{time.time_ns()}"
    fault = next(batches(way.dialect, way.encoding, service=marker, failing=True))
    spans = len(bodies) * BATCH
    runs_before = sum(row["runs"] for row in server.get("spend"))
    with _sender(server, way) as send:
        began = time.perf_counter()
        cpu = cpu_seconds(server.process)
        _send_all(send, bodies)
        stored = time.perf_counter() - began
        send(fault)
    if (runs := sum(row["runs"] for row in server.get("spend")) - runs_before) < (spans + BATCH) // RUN:
        raise SystemExit(f"Only {runs:,} of {(spans + BATCH) // RUN:,} runs can be queried.")
    wait_until(lambda: any(one["service"] == marker for one in server.get("incidents")), "the last fault's incident")
    detected = time.perf_counter() - began
    cpu = cpu_seconds(server.process) - cpu
    return _row(way.name, spans, stored, detected, cpu, megabytes(server.process, peak=True)), spans / detected


def measure(python: str | None, spans: int, peer_spans: int, queries: list[Row]) -> Iterator[Row]:
    """Adds to `queries` how long the store then takes to answer."""
    yield "Ingest", *_HEAD, "Times Phoenix"
    yield "Target", *[""] * 5, "300 MB", "100"
    peer_rate = None
    if python:
        row, peer_rate = of_phoenix(python, peer_spans)
        yield *row, ""
    with scratch() as folder, own_process(folder) as server:
        row, rate = _of_reknit(server, spans, USUAL)
        yield *row, f"{rate / peer_rate:.0f}" if peer_rate else "not measured"
        queries += _queries(server, folder / "data/reknit.db", spans)


def measure_others(spans: int) -> Iterator[Row]:
    """Other instrumentors' spans wait six seconds for detection. What PostgreSQL itself uses is not counted."""
    yield "Ingest, in other ways", *_HEAD
    for way in OTHERS:
        with Postgres() if way.postgres else nullcontext() as database:
            options = ("--database-url", database.url) if database else ()
            with scratch() as folder, own_process(folder, *options) as server:
                yield _of_reknit(server, spans, way)[0]


def _median_ms(call: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times) * 1000:.0f} ms"


def _queries(server: Served, file: Path, spans: int) -> Iterator[Row]:
    yield f"With {spans:,} spans stored", "Measured"
    yield "On disk", f"{file.stat().st_size / spans:,.0f} bytes a span"
    yield "The 100 newest runs", _median_ms(partial(server.get, "runs"))
    yield "One run", _median_ms(partial(server.get, f"runs/{server.get('runs', limit=9)[-1]['id']}"))
    for dimension in ("service", "model", "run_name", "session"):
        yield f"Spend by {dimension}", _median_ms(partial(server.get, "spend", by=dimension))
    measures = {measure.id: measure for measure in BUILT_IN}
    now = time.time()
    with closing(Database(f"sqlite:///{file}")) as database:
        series = partial(EmbeddedEvidence(database).series, start=now - 2 * HISTORY, end=now, step=30)
        for name, threshold, target, where in (
            ("tool_errors/tool", None, "search", None),
            ("tool_errors/tool", None, "search", Test(names.TREATED, "contains", "lease")),
            ("slow_calls/model", 0.0015, "gpt-4o", None),
            ("cost_spike/run", 0.02, "answer", None),
        ):
            query = partial(series, measures[name].at(threshold), Scope("shop"), target, where=where)
            events = sum(point.events for point in query())
            yield f"Series of {name}{', one side' if where else ''} ({events:,} events)", _median_ms(query)
