"""Changes and diagnoses come out the same from every source of evidence."""

from reknit.config.model import Config
from reknit.protocol import names
from reknit.supervisor import Supervisor
from reknit.supervisor.changes.timeline import stored_changes
from testkit.helpers import eventually
from tests.supervisor.changing import model, spans_of, tool


def test_a_release_that_breaks_a_tool_is_on_the_timeline_and_in_the_diagnosis(followed, state_store):
    supervisor = Supervisor(Config(), followed.evidence, state_store, clock=followed.now)
    how = {names.ERROR_TYPE: "HTTPError", names.HTTP_STATUS: 400, names.ERROR_PLACE: "tools.py:40"}

    def send(calls, release):
        followed.wait(4)
        ends = (followed.now() - run / 10 for run in range(30, 0, -1))
        followed.send([span for end in ends for span in spans_of(calls, end, release=release)])

    def turn():
        followed.wait(0.2)
        supervisor.tick()
        return [one.diagnosis for one in state_store.incidents() if one.diagnosis.cause]

    try:
        supervisor.tick()
        send([model(), tool()], "1.7")
        send([model("k1-b"), tool(error=True, **how)], "1.8")
        (diagnosis,) = eventually(turn)
    finally:
        supervisor.stop()
    assert diagnosis.what == "search raises HTTPError (HTTP 400) at tools.py:40."
    assert diagnosis.why.startswith("It began when release 1.8 changed the system prompt, and only")
    assert {change.kind for change in stored_changes(state_store, None, 10)} == {"release", "system_prompt"}
