import threading
import time

from reknit.core.incidents import Incident
from reknit.server.housekeeping import expire_telemetry
from reknit.store.ledger import Changes
from tests.telemetry import START, guarded_run

DAY = 86400


def test_telemetry_expires_after_thirty_days_unless_an_incident_cites_it(server):
    cited = guarded_run()
    server.send([*cited, *guarded_run()])
    incident = Incident(
        id="i1",
        service="shop",
        environment="default",
        failure="tool_errors",
        target_kind="tool",
        target="search",
        state="closed",
        summary="",
        onset=START,
        opened_at=START,
        limit=0.3,
        trace_id="ab" * 16,
        run_ids=(cited[0].run_id,),
    )
    server.services.ledger.commit(Changes(incidents={"i1": incident}))
    expire_telemetry(server.services, time.time() + 29 * DAY, threading.Event())
    assert len(server.get("runs")) == 2
    expire_telemetry(server.services, time.time() + 31 * DAY, threading.Event())
    assert [run["id"] for run in server.get("runs")] == [cited[0].run_id]
