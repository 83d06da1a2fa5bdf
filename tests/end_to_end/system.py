from contextlib import closing, contextmanager
from pathlib import Path

from reknit.demo.harness.processes import Sandbox
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.store.database import Database
from testkit.helpers import eventually


class System:
    """A real `reknit serve`, and tests/end_to_end/agent.py in a process of its own."""

    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.get = sandbox.api.get
        sandbox.start_supervisor()
        root = Path(__file__).resolve().parents[2]
        self.agent = sandbox.start_agent("agent", ["tests.end_to_end.agent"], {"PYTHONPATH": str(root)})
        eventually(lambda: len(self.get("/api/v1/runs", limit=120)) == 120)

    def break_tool(self):
        (self.sandbox.folder / "broken").touch()

    def incidents(self):
        self.sandbox.check()
        return self.get("/api/v1/incidents")

    def incident_with(self, key):
        return eventually(lambda: next((found for found in self.incidents() if found[key]), None), seconds=150)

    def own_spans(self, incident):
        with closing(Database(f"sqlite:///{self.sandbox.folder}/data/reknit.db")) as database:
            return EmbeddedEvidence(database).own_spans(incident["trace_id"])

    def served(self):
        """What answered each call so far: the tool or its fallback."""
        return [line for line in self.agent.output().splitlines() if line in ("tool", "fallback")]

    def next_calls(self, count):
        first = len(self.served())
        eventually(lambda: len(self.served()) >= first + count)
        return self.served()[first : first + count]

    def crash_and_restart(self):
        self.sandbox.kill("supervisor")
        self.sandbox.start_supervisor()


@contextmanager
def running(cure="break_circuit", mode="live"):
    policy = {"mode": mode} if mode else {}
    with Sandbox({"policy": policy, "failures": {"tool_errors": {"cures": [cure]}}}) as sandbox:
        yield System(sandbox)
