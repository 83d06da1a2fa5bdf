"""`kill -9` at random moments, while telemetry, questions and answers arrive and incidents open and are cured."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import httpx2
import pytest
from sqlalchemy import select

from reknit.config.tokens import load_tokens
from reknit.demo.harness.processes import free_port
from reknit.store.database import Database
from reknit.store.tables.telemetry import spans
from testkit.helpers import eventually
from testkit.serving import Served
from testkit.telemetry import guarded_run

CONFIG = "{policy: {mode: live}, failures: {tool_errors: {cures: [{break_circuit: {for: 1h}}]}}}"


class Load:
    """Keeps what the supervisor has acknowledged, or shown to anyone."""

    def __init__(self, served):
        self.served, self.stopping = served, threading.Event()
        self.service = "shop-0"  # a new one falls sick every few lives
        self.spans, self.approvals, self.incidents, self.leases = Counter(), {}, {}, defaultdict(set)
        self._ids = count()

    def repeat(self, step):
        while not self.stopping.wait(0.02):
            with suppress(httpx2.TransportError):
                step()

    def post(self, path, role, body=None):
        return self.served.http.post(f"/api/v1/{path}", json=body, headers=self.served.bearer(role)).raise_for_status()

    def export(self):
        runs = [guarded_run(tool_fails=True, service=self.service, start=time.time() - 1) for _ in range(4)]
        self.served.send([span for run in runs for span in run])
        self.spans.update({run[-1].span_id: len(run) for run in runs})

    def ask_and_answer(self):
        id = f"q{next(self._ids)}"
        self.post("approvals", "agent", {"id": id, "service": "shop", "tool": "refund", "explanation": "Why."})
        self.approvals[id] = {"pending", "approved"}
        self.post(f"approvals/{id}/approve", "operator")
        self.approvals[id] = {"approved"}

    def watch(self):
        service = self.service
        pull = {"agent": service, "service": service, "environment": "default", "wait": False}
        self.leases[service] |= {lease["id"] for lease in self.post("leases/pull", "agent", pull).json()["leases"]}
        self.incidents |= {one["id"]: one["service"] for one in self.served.get("incidents", limit=2)}


@contextmanager
def lives(folder, *options):
    (folder / "reknit.yaml").write_text(CONFIG)
    command = [sys.executable, str(Path(__file__).with_name("lives.py")), "serve", "--grpc-port", "0", *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log, **pipes) as parent:

        @contextmanager
        def life():
            print(file=parent.stdin, flush=True)
            pid = int(parent.stdout.readline())
            try:
                yield
            finally:
                os.kill(pid, signal.SIGKILL)
            assert int(parent.stdout.readline()) == -signal.SIGKILL

        yield life


def answers(served):
    with suppress(httpx2.TransportError):
        return served.http.get("/healthz").is_success


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("database", "kills"), [("sqlite", 40), ("postgresql", 15)])
def test_nothing_acknowledged_is_lost_and_no_cure_is_doubled(request, tmp_path, database, kills):
    chance, port = random.Random(kills), free_port()
    on_sqlite = database == "sqlite"
    url = f"sqlite:///{tmp_path}/reknit.db" if on_sqlite else request.getfixturevalue("postgres_url")
    storage = ["--data-dir", str(tmp_path)] if on_sqlite else ["--database-url", url]
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    load = Load(served := Served(str(http.base_url), "", load_tokens(), http))

    with http, lives(tmp_path, "--port", str(port), *storage) as life, ThreadPoolExecutor(3) as pool:
        working = [pool.submit(load.repeat, step) for step in (load.export, load.ask_and_answer, load.watch)]
        try:
            for number in range(kills):
                load.service, before = f"shop-{number // 3}", len(load.spans)
                with life():
                    if number % 10:  # the others die while they start, the first of them in its migration
                        eventually(lambda: len(load.spans) > before or working[0].done())  # noqa: B023
                    if number % 6 == 5:  # however slow the machine, every other service is cured
                        eventually(lambda: load.leases[load.service] or working[2].done())
                    time.sleep(chance.uniform(0, 0.4))
        finally:
            load.stopping.set()
        for one in working:
            one.result()

        with life():
            eventually(lambda: answers(served))
            incidents = served.get("incidents", limit=1000)
            states = {id: served.get(f"approvals/{id}")["state"] for id in load.approvals}

    with closing(Database(url)) as stored, stored.read() as connection:
        kept = Counter(connection.scalars(select(spans.c.run_id)))
    assert len(load.spans) > kills and {run: kept[run] for run in load.spans} == load.spans
    assert len(states) > kills / 2 and all(state in load.approvals[id] for id, state in states.items())
    assert load.incidents.items() <= {one["id"]: one["service"] for one in incidents}.items()
    assert max(Counter(one["service"] for one in incidents).values()) == 1
    cures = {one["service"]: {treatment["id"] for treatment in one["treatments"]} for one in incidents}
    assert len(cures) >= kills // 6 and {len(ids) for ids in cures.values()} == {1}
    assert all(granted <= cures.get(service, set()) for service, granted in load.leases.items())
    assert "Traceback" not in (tmp_path / "log").read_text()
