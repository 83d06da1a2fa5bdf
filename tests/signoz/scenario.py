"""Fixed telemetry and fixed questions, whose replies from a real SigNoz are kept in recorded/queries.json."""

from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.evidence.signoz.arrivals import Arrivals
from reknit.evidence.signoz.queries import COUNT, query
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Event, Log, Scope
from reknit.provision.rules import rules
from testkit import telemetry
from tests.signoz import awkward

RECORDED = Path(__file__).parent / "recorded"
CONFIG = Config.model_validate(awkward.CONFIG)


def send(source):
    now = source.now()
    with patch.object(telemetry, "_ids", count(int(now))):
        spans = awkward.traffic(now, runs=10)
        tool, model, run = telemetry.guarded_run(start=now + 7.123456, cost=0.0123456, stamp={names.SESSION: "s"})
        slow = telemetry.span("wait", {names.KIND: names.STEP}, start=now - 300, duration=301)
    tool = replace(tool, error=True, message="down", events=(Event("retry", now + 8, {"wait": "1s"}),))
    found = {"region": "eu", "try": 2, "last": True}
    log = Log(service="shop", time=now + 8.000001, body="It 100% timed_out", trace_id=run.trace_id, attributes=found)
    source.send([*spans, tool, model, run, slow], [log], metrics_of="shop")
    return run


def ask(source, run):
    """Through the product's own code, so that what is recorded is what it sends."""
    evidence, client, now = source.evidence, source.client, source.now()
    arrivals = Arrivals(client, MeasuredRecords(CONFIG.all_measures()), now, evidence.lag)
    rule = next(one for one in rules(CONFIG, SigNoz(), "reknit") if "tool_errors-for" in one["alert"])
    scope, window = Scope(awkward.SERVICE, 'pro"d'), {"start": now, "end": now + 60, "step": 10}
    quirks = (
        "resource.deployment.environment.name = 'pro\"d'",
        f"trace_id = '{'9' * 32}' OR name = 'answer'",
        "attribute.gen_ai.tool.name:string CONTAINS 's_arch'",
    )
    return {
        "feed": {record.span_id: record for records in arrivals.poll(now) for record in records},
        "series": evidence.series(BUILT_IN[0], scope, awkward.TOOL, **window, where=None),
        "empty series": evidence.series(BUILT_IN[0], scope, awkward.TOOL, **window, where=Test("never", "=", 1)),
        "runs": [replace(one, trace_url=None) for one in evidence.runs(limit=1)],
        "run": (detail := evidence.run(run.trace_id)).spans + detail.logs,
        "spend": evidence.spend("service"),
        "signals": evidence.signals(),
        "begun": evidence.runs_begun(now, now + 60),
        "rule": awkward.evaluate(client, rule["condition"]["compositeQuery"]["queries"], now, now + 60),
        "quirks": [sum(map(sum, client.scalars(now, now + 60, query("A", text, COUNT))[0])) for text in quirks],
    }
