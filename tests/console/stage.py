"""The demo with a graph to rewind and a scripted model to ask, and a browser on it."""

import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from os import environ
from pathlib import Path
from threading import Event

from axe_playwright_python.sync_playwright import Axe
from langgraph.checkpoint.sqlite import SqliteSaver
from playwright.sync_api import Browser, expect, sync_playwright

from reknit.client.api import Api
from reknit.client.codec import to_json
from reknit.demo.research.processes import DemoProcesses
from testkit.helpers import eventually, missing
from tests.console import refunds
from tests.explain.scripted import scripted

HERE = Path(__file__).parent
TIMEOUT_MILLISECONDS = 120_000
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

    @contextmanager
    def page(self, role="operator", **options):
        """Signed in, unless the role is None. An error in the browser, or a request to another site, fails the test."""
        options = {"viewport": {"width": 1440, "height": 900}, **options}
        with closing(self.browser.new_context(base_url=self.url, **options)) as context:
            context.set_default_timeout(TIMEOUT_MILLISECONDS)
            page, problems = context.new_page(), []
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("request", lambda request: request.url.startswith(self.url) or problems.append(request.url))
            if role:
                page.goto(self.link(role), wait_until="commit")
                page.wait_for_url(f"{self.url}/")
            yield page
            assert problems == []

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


def serious_findings(page):
    violations = Axe().run(page).response["violations"]
    return [
        (page.url, one["id"], node["html"][:200], node["failureSummary"])
        for one in violations
        for node in one["nodes"][:3]
        if one["impact"] in ("serious", "critical")
    ]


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
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        missing("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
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
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program)) as browser,
    ):
        yield Stage(rig, browser, may_answer)
