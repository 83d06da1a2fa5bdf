"""What must hold in each of these frameworks, where the older ones have tests of their own."""

import json
from pathlib import Path

import pytest

import reknit
from reknit.protocol import names
from testkit.helpers import eventually
from testkit.serving import in_process
from tests.frameworks.scripted import INPUT, OUTPUT, call, results
from tests.frameworks.separate.drivers import ADAPTERS, DRIVERS
from tests.frameworks.separate.tools import search

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", DRIVERS)
def test_a_framework_whose_patch_is_off_is_left_alone_and_reported(supervisor, model, switch_off, name):
    reknit.init(service="support", disable_patches=[name])
    model.script([call("search", query="returns")])
    assert DRIVERS[name](search).run() == "Done."
    assert len(supervisor.flushed()) == len(supervisor.spans("model")) == 2
    assert any(told.startswith(f"the {name} patch is off") for pull in supervisor.pulls for told in pull.warnings)


@pytest.mark.parametrize("name", DRIVERS)
def test_without_its_patch_a_run_and_a_decorator_still_hold(supervisor, model, switch_off, name):
    reknit.init(service="support", disable_patches=[name])
    model.decide = lambda request: [call("search", query=f"page {len(model.requests)}")]
    with pytest.raises(reknit.BudgetExceeded), reknit.run("clerk", budget=reknit.Budget(steps=4)):
        DRIVERS[name](reknit.tool(search)).run()
    assert (len(model.requests), len(supervisor.flushed("tool"))) == (2, 2)


@pytest.mark.parametrize("name", ADAPTERS)
def test_beside_its_patch_an_adapter_counts_each_call_once(guarded, model, name):
    model.script([call("search", query="returns")])
    assert ADAPTERS[name](search).run() == "Done."
    assert [len(guarded.flushed(kind)) for kind in ("run", "model", "tool")] == [1, 2, 1]


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("patched", [False, True])
def test_an_adapter_serves_the_guard_that_it_is_given(guarded, model, switch_off, name, patched):
    if not patched:
        switch_off(*ADAPTERS[name].patches_off)
    billing = reknit.Guard(service="billing", budget=reknit.Budget(steps=2))
    model.script([call("search", query="returns")])
    with pytest.raises(reknit.BudgetExceeded):
        ADAPTERS[name](search, guard=billing).run()
    billing.shutdown()
    assert {span.resource["service.name"] for span in guarded.flushed()} == {"billing"}
    assert (len(guarded.spans("run")), len(guarded.spans("tool"))) == (1, 1)


@pytest.mark.parametrize("name", ADAPTERS)
def test_outside_a_run_an_adapter_refuses_what_a_budget_cannot_hold(supervisor, model, switch_off, name):
    switch_off(*ADAPTERS[name].patches_off)
    reknit.init(service="support", budget=reknit.Budget(steps=4))
    agent = ADAPTERS[name](search)
    agent.opened = pytest.MonkeyPatch.context  # any block that opens no run
    with pytest.raises(Exception, match="was used outside a run"):
        agent.run()
    assert model.requests == []


@pytest.mark.parametrize("name", ["crewai", "google-adk", "strands", "smolagents"])
def test_a_call_that_the_framework_rejects_for_its_arguments_is_not_the_tools_failure(guarded, model, name):
    model.decide = lambda request: "Done." if len(model.requests) > 1 else [call("search", topic="returns")]
    assert DRIVERS[name](search).run() == "Done."
    assert guarded.flushed("tool") == []


def test_a_tool_that_undoes_a_write_gets_the_functions_own_result(guarded, framework, model):
    released = []

    @reknit.tool(compensate=lambda result: released.append(result["seats"]))
    def hold(flight: str) -> dict:
        """Hold seats."""
        return {"seats": (1, 2)}

    def book_flight(price: int) -> str:
        """Book a flight."""
        return "Booked."

    def decide(request):
        if released:
            return "Done."
        return [call("book_flight", price=1200)] if results(request) else [call("hold", flight="A1")]

    model.decide = decide
    plan = reknit.Plan(goal="Book", steps=[reknit.Step("hold"), reknit.Step("book_flight", require="args.price < 400")])
    assert reknit.run("book", plan=plan)(framework(hold, book_flight).sync)() == "Done."
    assert released == [(1, 2)]


def test_a_write_that_raised_is_not_made_again(guarded, framework, model):
    charged = []

    def charge(order: str) -> str:
        """Charge for an order."""
        charged.append(order)
        raise ValueError("The receipt could not be parsed.")

    model.script(*[[call("charge", order="A17")]] * 3)
    plan = reknit.Plan(goal="Charge once", steps=[reknit.Step("charge", times=1)])
    with pytest.raises((reknit.PlanViolation, ValueError)), reknit.run("charge", plan=plan):  # ADK ends at the error
        framework(charge).run()
    assert charged == ["A17"]


def test_frameworks_imported_first_are_hooked_and_an_unknown_version_is_reported(
    supervisor, model, python, monkeypatch
):
    monkeypatch.chdir(ROOT)
    model.script([call("search", query="returns")])
    done = python("""
        import importlib.metadata, reknit
        from tests.frameworks.separate.drivers import DRIVERS
        from tests.frameworks.separate.tools import search

        for driver in DRIVERS.values():
            driver(search).run()
        importlib.metadata.version = lambda name: "99.0"
        reknit.init(service="support")
        for driver in DRIVERS.values():
            driver(search).run()
    """)
    for name in ("crewai", "google-adk", "strands-agents", "smolagents", "llama-index-core", "llama-index-workflows"):
        assert f"{name} 99.0 is hooked, but only" in done.stderr
    assert [(run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS]) for run in supervisor.spans("run")] == [(2, 1)] * 5


def test_the_installed_versions_are_the_tested_ones(guarded, model, caplog):
    for driver in DRIVERS.values():
        driver(search).run()
    guarded.flushed()
    told = [warning for pull in guarded.pulls for warning in pull.warnings]
    assert [warning for warning in told if "hooked" in warning or " while " in warning] == []


OWN_SPANS = """
import json, os, reknit
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.frameworks.drivers import WAYS
from tests.frameworks.separate.drivers import DRIVERS
from tests.frameworks.separate.tools import search

provider, memory = TracerProvider(resource=Resource({"service.name": "support"})), InMemorySpanExporter()
headers = {"Authorization": "Bearer " + os.environ["REKNIT_AGENT_TOKEN"]}
exporter = OTLPSpanExporter(os.environ["REKNIT_URL"] + "/v1/traces", headers=headers)
provider.add_span_processor(export.SimpleSpanProcessor(memory))
provider.add_span_processor(export.BatchSpanProcessor(exporter))
trace.set_tracer_provider(provider)
reknit.init(service="support")
for name in ("google-adk", "strands"):
    for way in WAYS:
        DRIVERS[name](search).run(way)
reknit.shutdown()
print(json.dumps([span.instrumentation_scope.name for span in memory.get_finished_spans()]))
"""


def test_the_frameworks_own_spans_count_nothing_twice(model, python, monkeypatch, tmp_path):
    model.script([call("search", query="returns")])
    monkeypatch.chdir(ROOT)
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        monkeypatch.setenv("REKNIT_AGENT_TOKEN", served.tokens["agent"])
        done = python(OWN_SPANS)
        scopes = json.loads(done.stdout)
        eventually(lambda: sum(run["spans"] for run in served.get("runs")) >= len(scopes))
        runs = served.get("runs")
    keys = ("name", "status", "model_calls", "tool_calls", "input_tokens", "output_tokens")
    assert [[run[key] for key in keys] for run in runs] == [["clerk", "ok", 2, 1, 2 * INPUT, 2 * OUTPUT]] * 6
    assert {"gcp.vertex.agent", "strands.telemetry.tracer"} <= set(scopes)
    assert "Failed to detach" not in done.stderr
