"""What the guard adds to a call, beside its peers; its import time; and its memory over a million calls.

The peers are measured when PEERS_PYTHON names the interpreter of an environment with `langchain` and `litellm`.
BASELINE_PYTHON names one with another version of Reknit, which then takes turns with this one.
Telemetry is really encoded and sent, to a simulated supervisor that discards it. `--quick` leaves out the memory.
"""

import inspect
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from operator import sub
from pathlib import Path
from statistics import median
from typing import Any

COMPLETION = json.dumps(
    {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4o",
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}],
        "usage": {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25},
    }
).encode()
ROUNDS = 3
CASES = {
    "With loop stopping and the span": ", no budget",
    "The same under a budget": "",
    "In a 1,000-step run": ", long run",
    "With a 100 KB prompt": ", 100 KB",
    "Mean CPU of all threads, with export": ", CPU",
}
Timed = Callable[[], object]


class Sink(BaseHTTPRequestHandler):
    """The simulated supervisor, and the simulated provider for the peers."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        reply = COMPLETION if self.path.endswith("completions") else b'{"revision": "0"}'
        if b'"wait":true' in body[:1000]:
            time.sleep(0.5)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def handle(self) -> None:
        with suppress(ConnectionError):  # an agent leaves during a held pull
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass


def added(bare: Timed, guarded: Timed, *, runs: int, steps: int, budgeted: bool = True) -> float:
    """The difference of the medians in microseconds, with the two taking turns so that noise falls on both."""
    import reknit

    times: dict[Timed, list[float]] = {bare: [], guarded: []}
    budget = reknit.Budget(usd=1e6, steps=10**6) if budgeted else None
    for _ in range(runs):
        with reknit.run("answer", session="chat", budget=budget):
            for _ in range(steps):
                for call, taken in times.items():
                    start = time.perf_counter()
                    call()
                    taken.append(time.perf_counter() - start)
    return 1e6 * (median(times[guarded]) - median(times[bare]))


def calls(prompt: str) -> dict[str, tuple[Timed, Timed]]:
    """A tool, and the real openai client over a transport in memory, each without the guard and with it."""
    import httpx2
    import openai

    import reknit

    reknit.init(service="benchmark", stop_loops=True, trim_on_overflow=True)
    numbers = count()

    def search(query: str, limit: int) -> str:
        return f"result {next(numbers)}"

    class Unguarded(openai.OpenAI):
        request = openai.OpenAI.request.__wrapped__  # type: ignore[attr-defined]

    class Unwatched(httpx2.Client):
        send = inspect.unwrap(httpx2.Client.send)  # or a budget would refuse the call, as one that it cannot count

    def asker(kind: type[openai.OpenAI], http: type[httpx2.Client]) -> Timed:
        headers = {"content-type": "application/json"}
        transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=COMPLETION, headers=headers))
        client = kind(api_key="sk-none", base_url="http://127.0.0.1", http_client=http(transport=transport))
        return lambda: client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])

    tool = reknit.tool(read_only=True)(search)
    return {
        "tool": (lambda: search("red shoes", 5), lambda: tool("red shoes", 5)),
        "model": (asker(Unguarded, Unwatched), asker(openai.OpenAI, httpx2.Client)),
    }


def overhead() -> dict[str, float]:
    import reknit

    found = {}
    small = calls("What depth did the survey record?")
    for kind, pair in small.items():
        found[kind] = added(*pair, runs=300, steps=10)
        found[f"{kind}, no budget"] = added(*pair, runs=100, steps=10, budgeted=False)
        found[f"{kind}, long run"] = added(*pair, runs=2, steps=1000)
    found["model, 100 KB"] = added(*calls("word " * 20_000)["model"], runs=50, steps=10)
    reknit.shutdown()  # or the export of the spans above would be charged to the first bare call below
    for kind in small:
        spent = []
        for side in (0, 1):
            call = calls("What depth did the survey record?")[kind][side]
            start = time.process_time()
            with reknit.run("answer", budget_usd=1e6):
                for _ in range(3000):
                    call()
            reknit.shutdown()
            spent.append(time.process_time() - start)
        found[f"{kind}, CPU"] = 1e6 * (spent[1] - spent[0]) / 3000
    return found


def in_langchain() -> dict[str, float]:
    """Processor time inside LangChain: for the guard and for the middleware, in one process."""
    from langchain_core.tools import tool

    import reknit
    import reknit.testing
    from benchmarks.guard_peers import STEPS, agents, search

    reknit.init(service="benchmark", stop_loops=True)
    lookup = tool(search)
    runs = agents()

    def tool_calls() -> None:
        for step in range(STEPS):
            lookup.invoke({"type": "tool_call", "name": "search", "args": {"query": f"shoes {step}"}, "id": "c"})

    def over_first(rounds: int, clock: Callable[[], float], *sides: tuple[Timed, bool]) -> list[float]:
        """What each later side adds to the first, round by round, since a shared core's speed drifts."""
        times: list[list[float]] = [[] for _ in sides]
        for _ in range(rounds):
            for (work, guarded), taken in zip(sides, times, strict=True):
                with nullcontext() if guarded else reknit.testing.off(), reknit.run("answer", budget_usd=1e6):
                    start = clock()
                    work()
                    taken.append(1e6 * (clock() - start) / STEPS)
        return [median(map(sub, taken, times[0])) for taken in times[1:]]

    [call] = over_first(200, time.thread_time, (tool_calls, False), (tool_calls, True))
    # An agent calls its tools on other threads, so its figures are for the process, and include the export.
    sides = (runs["bare"], False), (runs["bare"], True), (runs["tool"], False)
    turn, middleware = over_first(30, time.process_time, *sides)
    return {"tool": call, "turn": turn, "middleware": middleware}


def memory() -> dict[str, float]:
    """Resident megabytes, at a pace that lets everything be exported."""
    import reknit
    from reknit.guard import lifecycle, state

    tool = calls("")["tool"][1]
    found = {}
    pipeline = lifecycle.connected[state.guard].pipeline
    for session in range(1, 100_001):
        with reknit.run("answer", session=session):
            for _ in range(10):
                tool()
        while session % 100 == 0 and pipeline.backlog() > 4000:
            time.sleep(0.01)
        if session % 25_000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            found[f"{session * 10:,} calls, {session:,} sessions"] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return found


def import_time() -> dict[str, float]:
    """Milliseconds of processor time."""
    start = time.process_time()
    import reknit

    imported = time.process_time()
    reknit.init(service="benchmark")
    return {"import": 1e3 * (imported - start), "init": 1e3 * (time.process_time() - imported)}


def main() -> None:
    sink = ThreadingHTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{sink.server_port}"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "REKNIT_"))}
    variables |= {"REKNIT_URL": url, "REKNIT_AGENT_TOKEN": "none"}

    def measure(python: str, module: str, argument: str) -> dict[str, float]:
        output = subprocess.check_output([python, "-m", f"benchmarks.{module}", argument], env=variables)
        found: dict[str, float] = json.loads(output.splitlines()[-1])
        return found

    versions = {"Reknit": sys.executable}
    if baseline := os.environ.get("BASELINE_PYTHON"):
        versions["The baseline"] = baseline
    figures = {}
    for part in ("overhead", "in_langchain", "import_time"):
        rounds = [[measure(python, "guard", part) for python in versions.values()] for _ in range(ROUNDS)]
        for version, taken in zip(versions, zip(*rounds, strict=True), strict=True):
            figures[version, part] = {key: median(one[key] for one in taken) for key in taken[0]}
    print("| Added to each call, median | Version | Tool call | Model call |\n|---|---|---|---|")
    for label, suffix in CASES.items():
        for version in versions:
            times = [figures[version, "overhead"].get(kind + suffix) for kind in ("tool", "model")]
            print(f"| {label} | {version} |", *("|" if one is None else f"{one:.0f} µs |" for one in times))
    if python := os.environ.get("PEERS_PYTHON"):
        peers = measure(python, "guard_peers", url)

        def beside(peer: str, kind: str) -> str:
            return f"{peers[peer]:,.0f} µs ({peers[peer] / figures['Reknit', 'overhead'][kind]:.1f} times)"

        middleware = f"{beside('langchain tool', 'tool')} | {beside('langchain model', 'model')}"
        print(f"| Limit, retry and fallback middleware | LangChain | {middleware} |")
        print(f"| The Router | LiteLLM | | {beside('litellm', 'model')} |")

    print("\n| Inside LangChain, CPU | A tool call | A turn | The tool middleware, a turn |\n|---|---|---|---|")
    for version in versions:
        print(f"| {version} |", *(f"{taken:.0f} µs |" for taken in figures[version, "in_langchain"].values()))

    print("\n| Start, CPU | `import reknit` | `reknit.init()` |\n|---|---|---|")
    for version in versions:
        print(f"| {version} |", *(f"{taken:.0f} ms |" for taken in figures[version, "import_time"].values()))
    if "--quick" not in sys.argv:
        print("\n| After | Resident memory |\n|---|---|")
        for label, size in measure(sys.executable, "guard", "memory").items():
            print(f"| {label} | {size:.0f} MB |")


if __name__ == "__main__":
    parts = {"overhead": overhead, "in_langchain": in_langchain, "memory": memory, "import_time": import_time}
    if sys.argv[-1] in parts:
        print(json.dumps(parts[sys.argv[-1]]()))
    else:
        main()
