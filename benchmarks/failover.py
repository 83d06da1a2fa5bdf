"""What failover answers with the first provider down, and what it adds to a call, beside LiteLLM's Router.

    python -m benchmarks.failover --calls 10000
    python -m benchmarks.failover [--peer PYTHON]

Both providers are simulated. For the count of answers they are servers on loopback, and the first fails in every way
in turn. For the timing they are an in-process transport, so that the clients' own work is all that a bare call costs.
`--peer` is a Python with LiteLLM, which does the same rounds in turn with ours, in a process that Reknit is not in.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import median
from typing import Any

import httpx2
import openai

ROUNDS = 7
CALLS_A_ROUND = 200  # about as many as one export takes when calls follow each other
FIRST = "http://127.0.0.1:9/first"  # never connected to: the transport answers
SPARE = "http://127.0.0.1:9/spare"
PROMPTS = {"2 KB": 4, "100 KB": 200}  # messages of 500 characters
ANSWER = json.dumps(
    {
        "id": "c1",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4.1",
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}],
        "usage": {"prompt_tokens": 500, "completion_tokens": 10, "total_tokens": 510},
    }
).encode()
STREAM = (
    b'data: {"choices": [{"index": 0, "delta": {"content": "Hello."}, "finish_reason": "stop"}]}\n\n'
    b'data: {"choices": [], "usage": {"prompt_tokens": 500, "completion_tokens": 10}}\n\ndata: [DONE]\n\n'
)
ERROR = b'{"error": {"message": "The server is overloaded.", "type": "server_error"}}'
JSON = "application/json"
EVENTS = "text/event-stream"


def messages(count: int) -> list[Any]:
    return [{"role": ("assistant", "user")[(count - turn) % 2], "content": "word " * 100} for turn in range(count)]


class Transport:
    """Both providers in this process. The first is down."""

    def __init__(self) -> None:
        self.calls_to_first = 0
        self.http = httpx2.Client(transport=httpx2.MockTransport(self._answer))

    def client(self, url: str) -> openai.OpenAI:
        return openai.OpenAI(base_url=url, api_key="none", http_client=self.http)

    def _answer(self, request: httpx2.Request) -> httpx2.Response:
        is_first = request.url.path.startswith("/first")
        self.calls_to_first += is_first
        return httpx2.Response(
            503 if is_first else 200, content=ERROR if is_first else ANSWER, headers={"content-type": JSON}
        )


def microseconds(call: Callable[[], object]) -> float:
    """The processor time of one call, over a round. That of every thread counts, such as an exporter's."""
    began = time.process_time()
    for _ in range(CALLS_A_ROUND):
        call()
    return 1e6 * (time.process_time() - began) / CALLS_A_ROUND


def serve_as_peer() -> None:
    """Answer each line, the name of a prompt, with what the Router added to a call in one round."""
    for local in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
        os.environ[f"LITELLM_LOCAL_{local}"] = "True"
    import litellm

    litellm.suppress_debug_info = True
    transport = Transport()
    litellm.client_session = transport.http
    models = [
        {"model_name": name, "litellm_params": {"model": f"openai/{name}", "api_base": url, "api_key": "none"}}
        for name, url in (("gpt-4o", FIRST), ("gpt-4.1", SPARE))
    ]
    # Its lightest way through an outage: no retries, and the first provider cooled down for all of the benchmark.
    router = litellm.Router(
        model_list=models, fallbacks=[{"gpt-4o": ["gpt-4.1"]}], num_retries=0, allowed_fails=1, cooldown_time=3600
    )
    bare = transport.client(SPARE).chat.completions
    for line in sys.stdin:
        prompt = messages(PROMPTS[line.strip()])
        before = transport.calls_to_first
        routed = microseconds(lambda prompt=prompt: router.completion(model="gpt-4o", messages=prompt))
        direct = microseconds(lambda prompt=prompt: bare.create(model="gpt-4.1", messages=prompt))
        print(json.dumps([routed - direct, transport.calls_to_first - before]), flush=True)


def measure_cost(peer_python: str | None) -> None:
    import reknit
    from reknit.guard import state

    transport = Transport()
    spare = transport.client(SPARE)
    first = transport.client(FIRST).chat.completions
    reknit.init(service="benchmark", providers={"spare": spare}, failover={"gpt-4o": ("spare", "gpt-4.1")})
    guard = state.guard
    command = [peer_python or "", "-P", __file__, "--as-peer"]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) if peer_python else None

    def added(prompt: list[Any]) -> tuple[float, float]:
        """On the caller's thread, call by call in turn; and in all threads, with the export."""
        own = []
        with reknit.run("answer"):
            whole = microseconds(lambda: first.create(model="gpt-4o", messages=prompt))
            began = time.process_time()
            reknit.flush()
            whole += 1e6 * (time.process_time() - began) / CALLS_A_ROUND
        state.guard = state.IDLE
        whole -= microseconds(lambda: spare.chat.completions.create(model="gpt-4.1", messages=prompt))
        for _ in range(CALLS_A_ROUND // 4):
            state.guard = state.IDLE
            bare = thread_time(lambda: spare.chat.completions.create(model="gpt-4.1", messages=prompt))
            state.guard = guard
            with reknit.run("answer"):
                own.append(thread_time(lambda: first.create(model="gpt-4o", messages=prompt)) - bare)
        reknit.flush()
        return median(own), whole

    for size, count in PROMPTS.items():
        ours = []
        theirs = []
        for _ in range(ROUNDS + 1):  # the first opens the breakers, and is left out
            ours.append(added(messages(count)))
            if peer is not None and peer.stdin and peer.stdout:
                print(size, file=peer.stdin, flush=True)
                theirs.append(json.loads(peer.stdout.readline()))
        own, whole = (median(column) for column in zip(*ours[1:], strict=True))
        print(f"{size}: Reknit adds {own:,.0f} µs on the caller's thread, and {whole:,.0f} µs with its export")
        if theirs:
            router = median(taken for taken, _ in theirs[1:])
            tried = sum(calls for _, calls in theirs[1:])
            print(
                f"  the Router adds {router:,.0f} µs, {router / whole:.1f} times that; it tried the first {tried} times"
            )
    reknit.shutdown()
    if peer is not None:
        peer.communicate()


def thread_time(call: Callable[[], object]) -> float:
    began = time.thread_time()
    call()
    return 1e6 * (time.thread_time() - began)


class Provider(BaseHTTPRequestHandler):
    """Both providers on loopback, and a receiver that drops telemetry."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    faults = random.Random(0)
    calls_to_first = multiprocessing.Value("i")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        streams = b'"stream":true' in body
        if self.path.startswith("/spare"):
            self._reply(200, STREAM if streams else ANSWER, EVENTS if streams else JSON)
        elif self.path.startswith("/first"):
            with self.calls_to_first.get_lock():
                self.calls_to_first.value += 1
            self._fail(self.faults.choice((500, 503, 529, 429, "hang", "hang up", "error in a 200")), streams)
        elif "leases" in self.path:
            time.sleep(10 if b'"wait":true' in body else 0)
            self._reply(200, b'{"revision": "none"}', JSON)
        else:
            self._reply(200, b"{}", JSON)

    def _fail(self, fault: object, streams: bool) -> None:
        if isinstance(fault, int):
            self._reply(fault, ERROR, JSON)
        elif fault == "error in a 200":
            self._reply(200, b"data: " + ERROR + b"\n\n" if streams else ERROR, EVENTS if streams else JSON)
        else:
            time.sleep(2 if fault == "hang" else 0)
            self.close_connection = True

    def _reply(self, status: int, content: bytes, kind: str) -> None:
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *args: object) -> None:
        pass


def measure_answers(url: str, calls: int) -> None:
    import reknit

    first = openai.OpenAI(base_url=f"{url}/first", api_key="none", timeout=1).chat.completions
    spare = openai.OpenAI(base_url=f"{url}/spare", api_key="none")
    reknit.init(service="benchmark", providers={"spare": spare}, failover={"gpt-4o": ("spare", "gpt-4.1")})

    def is_answered(number: int) -> bool:
        with suppress(openai.OpenAIError), reknit.run("answer", budget_usd=1):
            if number % 2:
                return first.create(model="gpt-4o", messages=messages(4)).choices[0].message.content == "Hello."
            chunks = first.create(model="gpt-4o", messages=messages(4), stream=True)
            return [chunk.choices[0].delta.content for chunk in chunks] == ["Hello."]
        return False

    with ThreadPoolExecutor(16) as pool:
        answered = sum(pool.map(is_answered, range(calls)))
    reknit.shutdown()
    print(f"{answered:,} of {calls:,} calls were answered; {Provider.calls_to_first.value} went to the first provider")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int)
    parser.add_argument("--peer")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.as_peer:
        serve_as_peer()
        return
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    os.environ["REKNIT_URL"] = url
    if given.calls:
        measure_answers(url, given.calls)
    else:
        measure_cost(given.peer)


if __name__ == "__main__":
    main()
