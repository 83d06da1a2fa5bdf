"""The loop with SigNoz as its evidence, in real time, with real agent processes and a real `reknit serve`.

By default SigNoz is simulated by the tests' stand-in, which makes each span queryable 5 s after it arrives. With --live
it is the one at SIGNOZ_URL, with SIGNOZ_API_KEY and SIGNOZ_OTLP_HTTP. Each trial is one agent of `benchmarks.loop`,
at 5 runs a second, whose tool goes from 2% to 50% errors. With --alert, one more agent is left uncured until SigNoz's
own alert arrives; that needs an admin's key and a SigNoz on this machine, and removes its rule afterwards.

With --feed it times the reading of a backlog. The stand-in then answers from memory, after a wait for each request and
each row, and serves requests side by side, as a SigNoz with cores to spare would.
"""

import argparse
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.loop import CONFIG, marks, spread
from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.demo.harness.processes import Child, Sandbox
from reknit.evidence.signoz.arrivals import Arrivals
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.measures.modes import BUILT_IN
from reknit.provision.rules import channel, rules
from testkit.signoz.sources import LIVE, live, simulated
from testkit.signoz.stand_in import KEY, StandIn, stand_in
from testkit.telemetry import guarded_run

RATE = 5
DELAY = 5.0
TARGET = 30
REQUEST_SECONDS = 0.05
ROW_SECONDS = 0.00065  # at which one connection reads 1,400 spans a second, as from a real SigNoz
SOONEST_ALERT = 150  # seconds, worked out from SigNoz's default evaluation delay and group wait


@contextmanager
def alerts(url: str, key: str) -> Iterator[dict[str, float]]:
    """When SigNoz's alert about each service first arrived."""
    arrived: dict[str, float] = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            for alert in json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]:
                arrived.setdefault(alert["labels"]["service.name"], time.time())
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    settings = SigNoz(name=f"benchmark-{secrets.token_hex(3)}")
    rule = next(one for one in rules(Config(), settings, settings.name) if one["alert"].endswith("tool_errors"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server, closing(Client(url, key)) as client, ExitStack() as made:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        made.callback(server.shutdown)
        hook = channel(settings, f"http://127.0.0.1:{server.server_port}", "unchecked")
        for path, body in (("/api/v1/channels", hook), ("/api/v2/rules", rule)):
            made.callback(client.call, "DELETE", f"{path}/{client.call('POST', path, body)['id']}")
        yield arrived


def trials(url: str, key: str, otlp: str, seeds: range, with_alert: bool) -> str:
    found: dict[int, tuple[float, float, bool]] = {}
    config = CONFIG | {"signoz": {"url": url, "otlp": otlp}}
    with Sandbox(config, {"SIGNOZ_API_KEY": key}) as sandbox, ExitStack() as stack:

        def start(seed: int, **more: str) -> Child:
            variables = {"PYTHONPATH": str(Path(__file__).resolve().parents[1]), "OTEL_EXPORTER_OTLP_ENDPOINT": otlp}
            command = ["benchmarks.loop", "--agent", str(seed), str(RATE)]
            return sandbox.start_agent(f"trial-{seed}", command, variables | more)

        arrived = stack.enter_context(alerts(url, key)) if with_alert else {}
        sandbox.start_supervisor()
        agents = {seed: start(seed) for seed in seeds}
        uncured = start(seeds.stop, REKNIT_MODE="observe") if with_alert else None
        deadline = time.monotonic() + 600
        while len(found) < len(seeds) or (uncured and f"trial-{seeds.stop}" not in arrived):
            if time.monotonic() > deadline:
                sys.exit(f"Not done within 600 s: verdicts for {sorted(found)}, alerts for {sorted(arrived)}.")
            time.sleep(0.5)
            sandbox.check()
            for incident in sandbox.api.get("/api/v1/incidents"):
                seed = next((seed for seed in agents if incident["service"] == f"trial-{seed}"), None)
                if seed is not None and incident["verdict"] and seed not in found:
                    seen = marks(agents[seed])
                    judged = datetime.fromisoformat(incident["verdict_at"]).timestamp()
                    found[seed] = seen["cured"] - seen["fault"], judged - seen["cured"], incident["verdict"] == "healed"
                    sandbox.kill(f"trial-{seed}")
        alert = arrived[f"trial-{seeds.stop}"] - marks(uncured)["fault"] if uncured else SOONEST_ALERT
    cures, verdicts, healed = map(list, zip(*found.values(), strict=True))
    how = "measured" if with_alert else "the soonest, computed"
    return (
        f"| {sum(healed)} of {len(healed)} | {spread(cures)} | {TARGET} s | {spread(verdicts)} "
        f"| {alert:.0f} s ({how}) | {alert / median(cures):.0f} times |"
    )


def slow_to_answer(signoz: StandIn) -> None:
    """Evaluating a query in Python would be most of what is measured, so each is evaluated once."""
    evaluate = signoz.query
    answers = {}

    def query(body: dict[str, Any]) -> Any:
        if (key := json.dumps(body)) not in answers:
            answers[key] = evaluate(body)
        else:
            rows = sum(len(result.get("rows") or ()) for result in answers[key]["data"]["results"])
            time.sleep(REQUEST_SECONDS + ROW_SECONDS * rows)
        return answers[key]

    signoz.query = query


def feed_speed(runs: int, real: bool) -> str:
    """One poll over a backlog, which is what the feed does without a pause once it is behind."""
    with (live if real else simulated)() as source:
        now = source.now()
        for first in range(0, runs, 2000):
            some = range(first, min(runs, first + 2000))
            source.send([span for number in some for span in guarded_run(start=now + 30 * number / runs)])
        source.transport.exchanges = None

        def poll() -> int:
            return sum(
                map(len, Arrivals(source.client, MeasuredRecords(BUILT_IN), now, source.evidence.lag).poll(now + 30))
            )

        if not real:
            slow_to_answer(source.server)
            poll()
        requests = source.client.requests
        began = time.monotonic()
        cpu = time.process_time()
        spans = poll()
        seconds = time.monotonic() - began
        cpu = time.process_time() - cpu
        which = (
            "real" if real else f"simulated: {REQUEST_SECONDS * 1000:g} ms a request, {ROW_SECONDS * 1000:g} ms a row"
        )
        used = f"{1e6 * cpu / spans:.0f} µs" + ", with the stand-in's" * (not real)
        return f"| {which} | {spans:,} | {source.client.requests - requests} | {spans / seconds:,.0f} | {used} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=7)
    parser.add_argument(
        "--first-seed", type=int, default=0, help="a live run within two minutes of another needs its own"
    )
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--alert", action="store_true", help="wait for SigNoz's own alert too")
    parser.add_argument("--feed", type=int, metavar="RUNS", help="time the reading of a backlog instead")
    options = parser.parse_args()
    if (options.live or options.alert) and not all(LIVE.values()):
        parser.error("set SIGNOZ_URL, SIGNOZ_API_KEY and SIGNOZ_OTLP_HTTP")
    if options.feed:
        print("| SigNoz | Spans | Requests | Spans a second | Processor time a span |\n|---|---|---|---|---|")
        print(feed_speed(options.feed, options.live))
        return
    print(
        "| SigNoz | Healed | Fault to cure in the agent | Target | Cure to verdict | SigNoz's alert | Cured sooner by |"
    )
    print("|---" * 7 + "|")
    seeds = range(options.first_seed, options.first_seed + options.trials)
    if options.live or options.alert:
        where = (os.environ[f"SIGNOZ_{name}"] for name in ("URL", "API_KEY", "OTLP_HTTP"))
        print("| real", trials(*where, seeds, options.alert))
    else:
        with stand_in(DELAY) as signoz:
            print(f"| simulated, {DELAY:g} s late", trials(signoz.url, KEY, signoz.url, seeds, False))
    print("\nMedians, with the fastest and the slowest trial.")


if __name__ == "__main__":
    main()
