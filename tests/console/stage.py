"""The demo with a graph to rewind and a scripted model to ask, and a browser on it."""

import re
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from os import environ
from pathlib import Path
from threading import Event

from langgraph.checkpoint.sqlite import SqliteSaver
from playwright.sync_api import Browser

from reknit.client.api import Api
from reknit.client.codec import to_json
from reknit.demo.research.processes import DemoProcesses
from testkit.helpers import eventually
from tests.console import refunds
from tests.console.browsing import chromium, open_page
from tests.explain.scripted import scripted

HERE = Path(__file__).parent
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
ORDERS = {"order-1041": 40, "order-1042": 85, "order-1043": -1, "order-1044": 60, "order-1045": 240}


@dataclass
class Stage:
    rig: DemoProcesses
    browser: Browser
    may_answer: Event  # the scripted model waits for it, after its tool call

    @property
    def url(self):
        return self.rig.sandbox.url

    def link(self, role):
        with closing(Api(self.url, self.rig.sandbox.tokens[role])) as api:
            return self.url + api.sign_in_link().path

    def page(self, role="operator", **options):
        """Signed in, unless the role is None."""
        return open_page(self.browser, self.url, role and self.link(role), **options)

    def warm_up(self):
        """The supervisor learns a service from its first hundred runs."""
        eventually(lambda: len(self.rig.finished_runs(200)) >= 110, 180)

    def incident(self, failure, having):
        """Switches the fault on, and waits for its incident to have this field."""
        self.warm_up()
        self.rig.switches.set(failure, True)
        found = eventually(
            lambda: [one for one in to_json(self.rig.incidents()) if one["failure"] == failure and one[having]], 180
        )
        return found[-1]

    @contextmanager
    def traveller(self):
        variables = {**environ, "REKNIT_URL": self.url, "REKNIT_AGENT_TOKEN": self.rig.sandbox.tokens["agent"]}
        variables["REKNIT_HOME"] = str(self.rig.sandbox.folder)
        command = [sys.executable, str(HERE / "traveller.py")]
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def _chat(may_answer, request):
    """Looks the incidents up, and cites the first."""
    last = request["messages"][-1]
    if last["role"] != "tool":
        return [("list_incidents", {})]
    may_answer.wait(120)
    incident = re.search(r"\b[0-9a-f]{8,}\b", last["content"])[0]
    return f"Incident {incident} is the latest, and cost 987654 dollars. {MARKUP}"


@contextmanager
def staged(folder):
    with SqliteSaver.from_conn_string(str(folder / "checkpoints.db")) as saver:
        for thread, paid in ORDERS.items():
            with suppress(ValueError):
                refunds.builder.compile(saver).invoke({"paid": paid}, {"configurable": {"thread_id": thread}})

    def configure(config):
        graph = {"graph": f"{HERE}/refunds.py:builder", "gate": f"{HERE}/refunds.py:refunded_in_full"}
        config["graphs"] = {"refunds": {**graph, "checkpoints": str(folder / "checkpoints.db")}}
        config["models"] = {"use": {"name": "scripted-model", "url": model.url}, "investigate": False, "deadline": "5m"}
        config["policy"]["mode"] = "dry-run"  # so that one cure can wait for approval
        config["failures"]["tool_errors"]["cures"] = [{"break_circuit": {"mode": "live"}}]

    with (
        scripted(partial(_chat, may_answer := Event())) as model,
        DemoProcesses(rate=10, configure=configure) as rig,
        chromium() as browser,
    ):
        yield Stage(rig, browser, may_answer)
