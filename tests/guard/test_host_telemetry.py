"""What the guard exports holds no user's text, and the application's own telemetry stays as it was."""

import contextlib
import dataclasses
import json
import logging
import re
import tracemalloc

import cloudpickle
import pytest
from langchain_core.tools import StructuredTool
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export, sampling
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import reknit
from reknit.guard import state
from reknit.guard.client.connection import Connection
from reknit.protocol import names, plan_names
from reknit.protocol.leases import Lease
from tests.guard.fakes import Supervisor, completion, reply


def marker(place):
    return f"MARK_{place}"


@pytest.fixture
def application(monkeypatch):
    """Makes a tracer provider, by default the global one, and gives it with its exporter."""

    def make(sampler=None, is_global=True):
        provider, memory = TracerProvider(sampler, shutdown_on_exit=False), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(memory))
        if is_global:
            monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        return provider, memory

    return make


@pytest.fixture
def sent(monkeypatch):
    """Each request to the supervisor, whose approvals are all rejected."""
    requests = []
    post = Connection.post

    def record(self, path, body, *args, **kwargs):
        requests.append((path, body))
        if path.startswith("/api/v1/approvals"):
            return b'{"state": "rejected"}'
        if path.startswith("/api/v1/plans"):
            return b'{"investigator": true}' if path.endswith("background") else b"null"
        return post(self, path, body, *args, **kwargs)

    monkeypatch.setattr(Connection, "post", record)
    return requests


def plant_markers(provider, client, ask):
    @reknit.tool
    def send_email(to: str, body: object = None):
        """Send an email."""
        span = trace.get_current_span()
        span.set_attribute("card", marker("attribute"))
        span.set_attributes({marker("key"): 1})
        span.add_event(marker("event"), {"text": marker("detail")})
        span.set_status(trace.StatusCode.ERROR, marker("status"))
        span.update_name(marker("name"))
        logging.getLogger("shop").error(marker("log"))
        if to == "fail":
            raise ValueError(marker("exception"))
        return {"error": marker("result")} if to == "error" else marker("result")

    with contextlib.suppress(Exception), reknit.run("calls"):
        provider.respond = lambda request: reply(
            json.loads(json.dumps(completion()).replace("Hello", marker("answer")))
        )
        ask(marker("prompt"), user=marker("user"), stop=[marker("stop")])
        for to in ("error", *[marker("argument")] * 6):
            send_email(to, {marker("nested"): 1})
        StructuredTool.from_function(send_email).invoke({"to": marker("framework")})
        provider.respond = lambda request: reply({"error": {"message": marker("provider")}}, 400)
        with contextlib.suppress(Exception):
            ask()
        send_email("fail")

    step = {"tool": "send_email", "times": 1, "require": [f"args.to == '{marker('condition')}'"]}
    draft = completion()
    draft["choices"][0]["message"]["content"] = json.dumps({"goal": marker("goal"), "steps": [step], "totals": []})
    provider.respond = lambda request: reply(draft)
    written = reknit.Plan.write(marker("task"), client=client, model="gpt-4o", tools=[send_email])
    composed = reknit.Plan(
        marker("composed"), [reknit.Step("send_email", require=step["require"], name=marker("step"))]
    )
    asking = Lease(id="asks", cure="require_approval", seconds_left=60)
    for plan in (written, composed):
        for leases in (None, [asking]):
            block = reknit.run("planned", plan=plan)
            block.leases = leases

            @block
            def planned():
                reknit.checkpoint("ready", marker("state"))
                send_email(marker("condition"))
                send_email(marker("stranger"), [marker("listed")])

            with contextlib.suppress(reknit.PlanViolation):
                planned()
        with contextlib.suppress(reknit.PlanViolation), reknit.run("keyed", plan=plan, key=marker("id")):
            send_email(marker("stranger"))


def found_in(bodies):
    return {found.decode() for body in bodies for found in re.findall(rb"MARK_([a-z]+)", body)}


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_no_marker_leaves_by_default(supervisor, sent, provider, client, ask, mode, monkeypatch):
    monkeypatch.setenv("REKNIT_MODE", mode)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", supervisor.url)
    reknit.init(service="support", stop_loops=True)
    plant_markers(provider, client, ask)
    reknit.shutdown()
    paths = {path.partition("?")[0] for path, _ in sent}
    assert paths >= {"/v1/traces", "/v1/logs", "/v1/metrics", "/api/v1/leases/pull"}
    assert mode == "observe" or paths >= {"/api/v1/approvals", "/api/v1/plans/insight"}
    assert found_in([*supervisor.bodies, *(body for _, body in sent)]) == set()


def test_the_same_markers_leave_with_capture_content(supervisor, sent, provider, client, ask):
    reknit.init(service="support", capture_content=True)
    plant_markers(provider, client, ask)
    reknit.shutdown()
    places = "prompt argument result exception attribute event status goal condition composed stranger"
    assert found_in(body for _, body in sent) >= set(places.split())


def test_a_plan_that_the_code_spells_out_is_exported(guarded):
    with reknit.run("trip", plan=reknit.Plan("Fly cheaply", [reknit.Step("book", require=["args.price <= 400"])])):
        pass
    assert guarded.flushed("run")[0][plan_names.GOAL] == "Fly cheaply"


def test_what_the_application_writes_on_the_current_span_goes_to_its_own(guarded, application):
    provider, memory = application()
    with provider.get_tracer("shop").start_as_current_span("request"), reknit.run("inside"):
        trace.get_current_span().set_attribute("card", "1")
    with reknit.run("outermost"):
        trace.get_current_span().set_attribute("card", "2")
    cards = {span.name: span.attributes.get("card") for span in memory.get_finished_spans()}
    assert cards == {"inside": None, "request": "1", "outermost": "2"}
    assert not any("card" in span.attributes for span in guarded.flushed())


@pytest.mark.parametrize("is_global", [True, False])
def test_the_applications_sampler_chooses_for_its_exporters_and_reknit_sees_every_run(guarded, application, is_global):
    sampler = sampling.ParentBasedTraceIdRatio(0.25)
    provider, memory = application(sampler, is_global)
    for _ in range(60):
        with reknit.run("job"), provider.get_tracer("shop").start_as_current_span("query"):
            pass
    traces = [int.from_bytes(run.raw.trace_id) for run in guarded.flushed("run")]
    chosen = [trace_id for trace_id in traces if trace_id % 2**64 < 2**62]
    exported = [span.context.trace_id for span in memory.get_finished_spans()]
    assert len(traces) == 60
    assert sorted(exported) == sorted(chosen * (2 if is_global else 1))


@pytest.mark.parametrize("other", [None, "OpenInference", "Langfuse"])
def test_the_applications_exporters_get_a_calls_usage_once(guarded, application, ask, other):
    provider, memory = application()
    with contextlib.ExitStack() as stack, reknit.run("answer"):
        if other == "OpenInference":
            OpenAIInstrumentor().instrument(tracer_provider=provider)
            stack.callback(OpenAIInstrumentor().uninstrument)
        elif other == "Langfuse":  # simulated: its wrapper starts such a span, and does not make it current
            marks = {"langfuse.observation.type": "generation", names.INPUT_TOKENS: 1000}
            stack.callback(provider.get_tracer("langfuse-sdk").start_span("generation", attributes=marks).end)
        ask()
    keys = (names.INPUT_TOKENS, "llm.token_count.prompt")
    assert sum(span.attributes.get(key, 0) for span in memory.get_finished_spans() for key in keys) == 1000
    assert guarded.flushed("model")[0][names.INPUT_TOKENS] == 1000


@dataclasses.dataclass
class Dependencies:
    index: dict


@pytest.mark.parametrize("content", [False, True])
@pytest.mark.parametrize("plan", [None, reknit.Plan("Store it", [reknit.Step("store", times=None)])])
def test_a_large_argument_or_result_is_not_copied(monkeypatch, content, plan):
    monkeypatch.setattr(state, "guard", state.GuardState(state.Settings(capture_content=content)))
    store = reknit.tool(name="store")(lambda value: value)
    values = [b"x" * 20_000_000, "x" * 20_000_000, Dependencies(dict.fromkeys(range(20_000), (0.5,) * 200))]
    with reknit.run("job", plan=plan):
        store(1)
        tracemalloc.start()
        for value in values:
            store(value)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 1_000_000


def test_a_loop_on_a_large_argument_is_still_seen(monkeypatch):
    monkeypatch.setattr(state, "guard", state.GuardState(state.Settings(stop_loops=True)))
    document = "x" * 2_000_000
    with pytest.raises(reknit.LoopDetected), reknit.run("job"):
        for _ in range(20):
            reknit.tool(len)(document)


def test_a_planned_function_can_be_pickled_after_it_has_run(guarded):
    plan = reknit.Plan("Stay small", [reknit.Step("abs", require="args.x < 5")])
    job = reknit.run("job", plan=plan)(lambda x: reknit.tool(abs)(x))
    assert job(1) == cloudpickle.loads(cloudpickle.dumps(job))(1) == 1


def test_otel_sdk_disabled_silences_the_collector_and_not_the_supervisor(supervisor, monkeypatch):
    collector = Supervisor()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    reknit.init(service="support")
    with reknit.run("job"):
        pass
    assert len(supervisor.flushed("run")) == 1
    assert "break_circuit" in supervisor.pulls[-1].cures
    collector.close()
    assert collector.resources == {}


def test_a_collector_that_asks_for_deltas_gets_them(supervisor, monkeypatch):
    collector = Supervisor()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta")
    reknit.init(service="support")
    for count in (3, 1):
        for number in range(count):
            reknit.tool(abs)(number)
        assert reknit.flush(30)
    reknit.shutdown()
    collector.close()
    delta, total = (one.metrics["reknit.tool.duration"].histogram for one in (collector, supervisor))
    assert (delta.aggregation_temporality, delta.data_points[0].count) == (1, 1)
    assert (total.aggregation_temporality, total.data_points[0].count) == (2, 4)


def test_too_many_attributes_do_not_cost_a_run_its_span(guarded):
    with reknit.run("job", session="chat") as run:
        run.set(**{f"pages{number}": ["x" * 4096] * 128 for number in range(41)}, **{names.SESSION: 5}, tier="gold")
    [span] = guarded.flushed()
    assert (span[names.SESSION], span["tier"], span.raw.ByteSize() < 2**21) == ("chat", "gold", True)
