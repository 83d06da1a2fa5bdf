"""A service whose releases, prompts and calls a test sets run by run, under the real supervisor."""

from itertools import count

from reknit.config.model import Config
from reknit.protocol import names, signs
from reknit.protocol.records import Span
from reknit.supervisor import Supervisor
from reknit.supervisor.changes.timeline import stored_changes
from testkit.simulated.memory import MemorySource

_serial = count(1)


def model(system="k1-a", name="gpt-4o", answer=100, seconds=0.1, error=False, **attributes):
    own = {
        names.KIND: names.MODEL_CALL,
        names.MODEL: name,
        names.INPUT_TOKENS: 1000,
        names.OUTPUT_TOKENS: answer,
        signs.SYSTEM_FINGERPRINT: system,
        signs.SETTINGS_FINGERPRINT: "k1-s",
    }
    return {"attributes": own | attributes, "duration": seconds, "error": error}


def tool(name="search", seconds=0.1, error=False, **attributes):
    own = {names.KIND: names.TOOL_CALL, names.TOOL: name}
    return {"attributes": own | attributes, "duration": seconds, "error": error}


def spans_of(calls, end, *, release="1.7", service="support", name="answer", **attributes):
    run_id = f"{next(_serial):016x}"
    common = {names.RUN_ID: run_id, names.RUN_NAME: name} | {
        key: value for key, value in attributes.items() if key == names.SESSION
    }
    length = sum(call["duration"] for call in calls)
    shared = {"service": service, "version": release, "trace_id": run_id * 2, "start": end - length}
    spans = [
        Span(
            span_id=f"{next(_serial):016x}",
            parent_id=run_id,
            name="call",
            **shared,
            **call
            | {"attributes": {key: value for key, value in call["attributes"].items() if value is not None} | common},
        )
        for call in calls
    ]
    own = {names.KIND: names.RUN, names.RUN_MODEL_CALLS: len(calls), **common, **attributes}
    return [*spans, Span(span_id=run_id, name=name, duration=length, attributes=own, **shared)]


class Service:
    def __init__(self, state_store, config=None):
        self.now = 1_800_000_000.0
        self.state_store = state_store
        self.config = Config.model_validate(config or {})
        self.source = MemorySource()
        self.restart()

    def restart(self):
        self.supervisor = Supervisor(self.config, self.source, self.state_store, clock=lambda: self.now)

    def send(self, *calls, **run):
        for span in spans_of(calls or [model()], self.now, **run):
            self.source.add(span, self.now)

    def play(self, runs, *calls, every=0.5, **run):
        for _ in range(runs):
            self.now += every
            self.send(*calls, **run)
            self.supervisor.tick()

    @property
    def changes(self):
        return stored_changes(self.state_store, "support", 1000)[::-1]

    @property
    def incident(self):
        (found,) = (one for one in self.state_store.incidents() if one.service == "support")
        return found

    def told(self, kind):
        return [message.body["text"] for _, message in self.state_store.outbox() if message.kind == kind]
