"""A real `reknit serve`: its start, its idle cost, ingest with the detectors on, queries, and a fleet of agents.

    python -m benchmarks.ingest [--spans 1000000] [--dialect guard|genai] [--agents 1000]

The telemetry is made up. Processor time and memory are read from /proc, so it needs Linux.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from reknit.core import names
from reknit.core.leases import Pull
from reknit.core.measures import BUILT_IN
from reknit.core.predicates import Test
from reknit.core.records import Scope
from reknit.evidence.embedded import EmbeddedEvidence
from reknit.store.database import Database
from tests.serving import Served, own_process
from tests.telemetry import pairs

BATCH, RUN = 512, 8  # spans
SPAN_BYTES = 1300
SENDERS = 4
IDLE_SECONDS = 10
HISTORY = 3600.0  # the spans' own times are spread over the last hour
TOOLS = ("search", "fetch", "rank", "lookup")

Row = tuple[str, str]


def span_attributes(step: int, dialect: str, run_id: str, session: str, rng: random.Random) -> dict[str, Any]:
    """A run is three model calls, four tool calls and its own span."""
    tokens = rng.randrange(500, 3000)
    own: dict[str, Any]
    if step == RUN - 1:
        kind, found = names.RUN, {names.OPERATION: "invoke_agent", names.AGENT: "answer"}
        own = {names.RUN_COST: tokens * 1e-5, names.RUN_LARGEST_PROMPT: tokens, names.RUN_MODEL: "gpt-4o"}
        own |= {names.RUN_MODEL_CALLS: 3, names.RUN_TOOL_CALLS: 4, names.RUN_INPUT_TOKENS: 3 * tokens}
    elif step % 2:
        kind, own = names.MODEL_CALL, {names.MODEL: "gpt-4o", names.COST: tokens * 3e-6}
        found = {names.OPERATION: "chat", names.PROVIDER: "openai", names.REQUEST_MODEL: "gpt-4o"}
        found |= {names.RESPONSE_MODEL: "gpt-4o-2024-08-06", names.INPUT_TOKENS: tokens, names.OUTPUT_TOKENS: 90}
    else:
        kind, found, own = names.TOOL_CALL, {names.OPERATION: "execute_tool", names.TOOL: TOOLS[step // 2]}, {}
    own |= {names.KIND: kind, names.RUN_ID: run_id, names.RUN_NAME: "answer"}
    return {**found, **(own if dialect == "guard" else {}), names.SESSION: session}


def batches(spans: int, dialect: str) -> Iterator[bytes]:
    """Runs straddle batches, as an exporter's do, and each session has two."""
    rng, first = random.Random(1), time.time() - HISTORY
    request = group = None
    for number in range(spans):
        if number % BATCH == 0:
            request = ExportTraceServiceRequest()
            resource = {"attributes": pairs({names.SERVICE: "shop"})}
            group = request.resource_spans.add(resource=resource).scope_spans.add(scope={"name": dialect})
        step = (number + RUN // 2) % RUN
        if step == 0 or number == 0:
            trace_id, run_id = rng.randbytes(16), rng.randbytes(8)
        if number % (2 * RUN) == RUN // 2 or number == 0:
            session = rng.randbytes(6).hex()
        start = int((first + HISTORY * number / spans) * 1e9)
        closes = step == RUN - 1
        span = group.spans.add(
            trace_id=trace_id,
            span_id=run_id if closes else rng.randbytes(8),
            parent_span_id=b"" if closes else run_id,
            name="answer" if closes else "call",
            start_time_unix_nano=start,
            end_time_unix_nano=start + rng.randrange(10**6, 2 * 10**6),
            status={"code": 2 if rng.random() < 0.01 else 0},
            attributes=pairs(span_attributes(step, dialect, run_id.hex(), session, rng)),
        )
        span.attributes.extend(pairs({"note": rng.randbytes((SPAN_BYTES - span.ByteSize() - 15) // 2).hex()}))
        if number % BATCH == BATCH - 1 or number == spans - 1:
            yield request.SerializeToString()


def cpu_seconds(server: Served) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(server: Served, field: str) -> str:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return f"{int(re.search(rf'{field}:[^0-9]*([0-9]+)', status)[1]) * 1024 / 1e6:.0f} MB"


def share_of_a_core(server: Served, seconds: float) -> str:
    before = cpu_seconds(server)
    time.sleep(seconds)
    return f"{(cpu_seconds(server) - before) / seconds:.1%} of a core"


def median_ms(call: Callable[[], object]) -> str:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return f"{statistics.median(times) * 1000:.0f} ms"


def ingest(server: Served, folder: Path, spans: int, dialect: str) -> Iterator[Row]:
    # Made beforehand, so that the sender takes little of the machine while the clock runs.
    files = []
    for number, body in enumerate(batches(spans, dialect)):
        files.append(folder / f"{number}.pb")
        files[-1].write_bytes(body)
    os.sync()
    began, cpu = time.perf_counter(), cpu_seconds(server)
    with ThreadPoolExecutor(SENDERS) as pool:
        for _ in pool.map(lambda file: server.export("traces", file.read_bytes()).raise_for_status().close(), files):
            pass
    seconds, cpu = time.perf_counter() - began, cpu_seconds(server) - cpu
    stored = sum(row["runs"] for row in server.get("spend"))
    if stored < spans // RUN:
        raise SystemExit(f"only {stored:,} of {spans // RUN:,} runs were stored")
    yield f"Ingest of {spans:,} spans ({dialect})", f"{spans / seconds:,.0f} spans/s"
    yield "The same, by the supervisor's processor time", f"{spans / cpu:,.0f} spans/s"
    yield "Then, while the detectors catch up", share_of_a_core(server, 1)
    yield "Peak memory", megabytes(server, "VmHWM")
    yield "On disk", f"{(folder / 'data/reknit.db').stat().st_size / spans:,.0f} bytes a span"


def queries(server: Served, folder: Path) -> Iterator[Row]:
    yield "The 100 newest runs", median_ms(partial(server.get, "runs"))
    yield "One run", median_ms(partial(server.get, f"runs/{server.get('runs', limit=9)[-1]['id']}"))
    for dimension in ("service", "model", "run_name", "session"):
        yield f"Spend by {dimension}", median_ms(partial(server.get, "spend", by=dimension))
    database = Database(f"sqlite:///{folder}/data/reknit.db")
    measures, now = {measure.id: measure for measure in BUILT_IN}, time.time()
    series = partial(EmbeddedEvidence(database).series, start=now - 2 * HISTORY, end=now, step=30)
    for name, threshold, target, where in (
        ("tool_errors/tool", None, "search", None),
        ("tool_errors/tool", None, "search", Test(names.TREATED, "contains", "lease")),
        ("slow_calls/model", 0.0015, "gpt-4o", None),
        ("cost_spike/run", 0.02, "answer", None),
    ):
        query = partial(series, measures[name].at(threshold), Scope("shop"), target, where=where)
        events = sum(point.events for point in query())
        yield f"Series of {name}{', one side' if where else ''} ({events:,} events)", median_ms(query)
    database.close()


async def fleet(server: Served, agents: int) -> list[Row]:
    """Agents that hold the long poll, on bare sockets so that one process can be a thousand."""
    address, answered = urlsplit(server.url), set()

    async def agent(number: int) -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        revision = ""
        try:
            while True:
                pull = Pull(agent=f"a{number}", service="fleet", environment="default", revision=revision)
                body = msgspec.json.encode(pull)
                head = f"Host: x\r\nAuthorization: Bearer {server.tokens['agent']}\r\nContent-Length: {len(body)}"
                writer.write(f"POST /api/v1/leases/pull HTTP/1.1\r\n{head}\r\n\r\n".encode() + body)
                length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
                revision = msgspec.json.decode(await reader.readexactly(int(length[1])))["revision"]
                answered.add(number)
        finally:
            writer.close()

    began = time.perf_counter()
    tasks = [asyncio.create_task(agent(number)) for number in range(agents)]
    while len(answered) < agents:
        for task in filter(asyncio.Task.done, tasks):
            task.result()
        await asyncio.sleep(0.01)
    rows = [(f"{agents:,} agents connect and are each answered", f"{time.perf_counter() - began:.2f} s")]
    load = await asyncio.to_thread(share_of_a_core, server, 2 * IDLE_SECONDS)
    rows.append((f"Holding {agents:,} agents", f"{load}, {megabytes(server, 'VmRSS')}"))
    for task in tasks:
        task.cancel()
    return rows


def measure(folder: Path, spans: int, dialect: str, agents: int) -> Iterator[Row]:
    began = time.perf_counter()
    with own_process(folder) as server:
        server.http.get("/healthz").raise_for_status()
        yield "Ready after", f"{time.perf_counter() - began:.2f} s ({cpu_seconds(server):.2f} s of processor time)"
        if agents:
            yield "Idle", f"{share_of_a_core(server, IDLE_SECONDS)}, {megabytes(server, 'VmRSS')}"
            yield from asyncio.run(fleet(server, agents))
        if spans:
            yield from ingest(server, folder, spans, dialect)
            yield from queries(server, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spans", type=int, default=1_000_000, help="0 skips ingest and queries")
    parser.add_argument("--dialect", choices=("guard", "genai"), default="guard")
    parser.add_argument("--agents", type=int, default=1000, help="0 skips the idle and fleet figures")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith("REKNIT_")]:
            del os.environ[name]
        os.environ["REKNIT_HOME"] = folder
        print("| Work | Measured |\n|---|---|")
        for work, figure in measure(Path(folder), options.spans, options.dialect, options.agents):
            print(f"| {work} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
