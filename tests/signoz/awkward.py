"""A configuration with every kind of rule, whose names would break a filter, a template or Terraform."""

from dataclasses import replace

import yaml
from typer.testing import CliRunner

from reknit.cli import app
from reknit.protocol import names
from testkit.telemetry import guarded_run

SERVICE = "o'b\"r\\ien ${x} $${y} %{z} <&>"
TOOL = "se\\'ar\"ch"
CONFIG = {
    "failures": {
        "empty {{search}}": {"events": {names.TOOL: TOOL}, "bad": {"documents": {"under": 2}}, "target": "@name"},
        "timeouts": {"signal": "logs", "bad": {"@body": {"contains": "100% timed_out"}}, "target": "region"},
        "cost_spike": {"session_over_usd": 2},
    },
    "services": {SERVICE: {"environment": 'pro"d', "failures": {"tool_errors": {"limit": 0.1}}}},
}


def configure(folder, base=CONFIG, **signoz):
    (folder / "reknit.yaml").write_text(yaml.safe_dump(base | ({"signoz": signoz} if signoz else {})))


def reknit(*arguments):
    return CliRunner().invoke(app, ["signoz", *map(str, arguments)], catch_exceptions=False)


def traffic(start, service=SERVICE, environment='pro"d', runs=20, failing=4):
    spans = []
    for number in range(runs):
        tool, *rest = guarded_run(start=start, service=service, environment=environment, tool_fails=number < failing)
        spans += [replace(tool, attributes={**tool.attributes, names.TOOL: TOOL}), *rest]
    return spans


def evaluate(client, queries, start, end, kind="time_series"):
    """A rule's or a panel's queries, sent as SigNoz's own evaluator and pages send them. Gives the one result shown."""
    body = {"schemaVersion": "v1", "start": int(start) * 1000, "end": int(end) * 1000, "requestType": kind}
    reply = client.call("POST", "/api/v5/query_range", body | {"compositeQuery": {"queries": queries}, "noCache": True})
    (result,) = reply["data"]["results"]
    if kind == "scalar":
        return result["data"]
    return {
        tuple(label["value"] for label in sorted(line.get("labels") or (), key=lambda label: label["key"]["name"])): [
            point["value"] for point in sorted(line["values"], key=lambda point: point["timestamp"])
        ]
        for aggregation in result["aggregations"] or ()
        for line in aggregation["series"] or ()
    }


def panel_queries(dashboard):
    for panel in dashboard["spec"]["panels"].values():
        (asked,) = panel["spec"]["queries"]
        spec = asked["spec"]["plugin"]["spec"]
        queries = spec.get("queries") or [{"type": "builder_query", "spec": spec}]
        yield panel["spec"]["display"]["name"], queries, asked["kind"]
