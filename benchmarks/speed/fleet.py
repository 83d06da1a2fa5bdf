"""How soon a new lease reaches every agent.

The connections and the pulls are real. The agents are simulated: tasks in one process, which pull as the guard does.
"""

import asyncio
import re
import resource
import time
from collections.abc import Iterator
from statistics import median
from urllib.parse import urlsplit

import msgspec

from benchmarks.speed.processes import scratch, shares_of_a_core
from reknit.protocol.leases import Pull, PullReply
from testkit.batches import TOOLS, batches
from testkit.exporting import megabytes
from testkit.serving import Served, own_process

LEASES = 7
_BETWEEN_PULLS = 0.05  # seconds, as in the guard
_CURE = {"cure": "break_circuit", "service": "shop", "failure": "tool_errors", "target": TOOLS[0]}


class _Fleet:
    def __init__(self, server: Served, size: int) -> None:
        self._server = server
        self._held: list[tuple[str, ...] | None] = [None] * size
        self._changed_at = 0.0
        self.tasks = [asyncio.create_task(self._agent(number)) for number in range(size)]

    async def _agent(self, number: int) -> None:
        address = urlsplit(self._server.url)
        revision = ""
        head = f"POST /api/v1/leases/pull HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
        head += f"Authorization: Bearer {self._server.tokens['agent']}\r\n"
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            while True:
                held = self._held[number] or ()
                pull = Pull(agent=f"a{number}", service="shop", environment="default", revision=revision, applied=held)
                body = msgspec.json.encode(pull)
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
                grant = msgspec.json.decode(await reader.readexactly(int(length[1])), type=PullReply)
                revision = grant.revision
                leases = tuple(lease.id for lease in grant.leases)
                if leases != self._held[number]:
                    self._held[number] = leases
                    self._changed_at = time.perf_counter()
                await asyncio.sleep(_BETWEEN_PULLS)
        finally:
            writer.close()

    async def holding(self, leases: int) -> float:
        """When the last agent came to hold so many."""
        async with asyncio.timeout(60):
            while any(held is None or len(held) != leases for held in self._held):
                for task in filter(asyncio.Task.done, self.tasks):
                    task.result()
                await asyncio.sleep(0.05)
        return self._changed_at


async def _measure(server: Served, agents: int, seconds: float) -> tuple[str, ...]:
    def act(path: str, body: object = None) -> dict[str, str]:
        return (
            server.http.post(f"/api/v1/{path}", json=body, headers=server.bearer("operator")).raise_for_status().json()
        )

    server.export("traces", next(batches())).raise_for_status()
    began = time.perf_counter()
    fleet = _Fleet(server, agents)
    times = []
    connected = await fleet.holding(0) - began
    await asyncio.sleep(1)
    (share,) = await asyncio.to_thread(shares_of_a_core, seconds, server.process)
    for _ in range(LEASES):
        began = time.perf_counter()
        incident = await asyncio.to_thread(act, "cures", _CURE)
        times.append(await fleet.holding(1) - began)
        await asyncio.to_thread(act, f"cures/{incident['id']}/revert")
        await fleet.holding(0)
        await asyncio.sleep(1)
    for task in fleet.tasks:
        task.cancel()
    reached = f"{median(times):.2f} s ({min(times):.2f} to {max(times):.2f})"
    return f"{agents:,}", reached, f"{connected:.2f} s", f"{share:.1%}", f"{megabytes(server.process):.0f} MB"


def measure(agents: int, seconds: float) -> Iterator[tuple[str, ...]]:
    yield (
        "Simulated agents",
        "From the request for a cure to the last agent",
        "All connect",
        "Share of a core",
        "Memory",
    )
    yield "Target", "1 s", *[""] * 3
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, agents + 100)), hard))
    with scratch() as folder, own_process(folder) as server:
        yield asyncio.run(_measure(server, agents, seconds))
