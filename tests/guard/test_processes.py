import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import reknit
from reknit.protocol import names
from reknit.protocol.roles import token_file
from testkit.helpers import eventually, free_port
from tests.guard.fakes import Supervisor, reply

AGENT = """
    import logging, time, reknit
    logging.basicConfig(level=logging.INFO)
    reknit.init(service="support")
    for number in range(20):
        with reknit.run("answer"):
            reknit.tool(abs)(number)
        time.sleep(0.04)
"""


@pytest.fixture
def collector():
    server = Supervisor()
    yield server
    server.close()


def test_importing_loads_nothing_heavy(python):
    loaded = python("import sys, threading, reknit; print(threading.active_count(), *sys.modules)").stdout.split()
    assert loaded[0] == "1"
    assert not {"httpx2", "pydantic", "openai", "genai_prices", "opentelemetry.sdk", "reknit.server"} & set(loaded)
    assert len(reknit.__all__) < 25


def test_telemetry_is_flushed_at_exit_without_a_word_in_the_log(supervisor, python):
    assert python(AGENT).stderr == ""
    assert len(supervisor.spans("run")) == 20
    assert any(pull.leaving for pull in supervisor.pulls)


@pytest.mark.parametrize("state", ["absent", "silent", "refusing"])
def test_a_supervisor_that_is_away_costs_one_line_of_log(supervisor, python, monkeypatch, state):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        if state == "refusing":
            supervisor.status = 401
        else:
            port = silent.getsockname()[1] if state == "silent" else free_port()
            monkeypatch.setenv("REKNIT_URL", f"http://127.0.0.1:{port}")
        lines = python(AGENT).stderr.splitlines()
    assert len(lines) == 1 or (state == "silent" and len(lines) == 2)  # a request may time out as the exit begins
    assert all("Reknit cannot report" in line for line in lines)


def test_a_supervisor_that_starts_later_gets_the_backlog(supervisor, monkeypatch):
    monkeypatch.delenv("REKNIT_AGENT_TOKEN")
    reknit.init(service="support")
    with reknit.run("answer") as run:
        pass
    token_file("agent").parent.mkdir(parents=True)
    token_file("agent").write_text("from-file\n")
    assert eventually(supervisor.spans)[0].id == run.id
    assert supervisor.tokens == {"Bearer from-file"}


def test_a_collector_gets_all_three_signals_and_never_the_token(supervisor, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=theirs")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "from-variable")
    reknit.init()
    with reknit.run("answer"):
        pass
    assert len(supervisor.flushed()) == len(collector.spans()) == 1
    assert collector.resources == supervisor.resources
    assert [resource[names.SERVICE] for resource in collector.resources.values()] == ["from-variable"] * 3
    assert (collector.tokens, supervisor.tokens) == ({"theirs"}, {"Bearer agent-secret"})


def test_a_collector_can_speak_grpc(supervisor, collector, python, monkeypatch):
    class Export(grpc.GenericRpcHandler):
        def service(self, details):
            signal = details.method.split(".")[3].replace("trace", "traces")
            return grpc.unary_unary_rpc_method_handler(lambda body, context: collector.take(signal, body) or b"")

    server = grpc.server(ThreadPoolExecutor(2), [Export()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    try:
        python(AGENT)
    finally:
        server.stop(0).wait()
    assert (set(collector.resources), len(collector.spans("run"))) == ({"traces", "logs", "metrics"}, 20)


def test_an_applications_provider_keeps_its_exporters(supervisor, collector, provider, python, monkeypatch):
    usage = {"input_tokens": 7, "output_tokens": 3}
    provider.respond = lambda request: reply({"type": "message", "model": "m", "content": [], "usage": usage})
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    printed = python(f"""
        import anthropic, reknit
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider, memory = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(memory))
        provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
        trace.set_tracer_provider(provider)
        reknit.init(service="support")
        assert trace.get_tracer_provider() is provider
        client = anthropic.Anthropic(base_url="{provider.url}", api_key="none")
        with trace.get_tracer("app").start_as_current_span("request"), reknit.run("answer"):
            with trace.get_tracer("app").start_as_current_span("think"):
                client.messages.create(model="m", messages=[], max_tokens=9)
        print(len(memory.get_finished_spans()))
    """).stdout
    call, run = supervisor.spans()
    assert call[names.INPUT_TOKENS] == run[names.RUN_INPUT_TOKENS] == 7
    spans = {span.id: span for span in collector.spans()}
    assert len(spans) == len(collector.spans()) == int(printed) == 5  # with the one that anthropic makes itself
    think = spans[call.parent]
    assert (think.name, think.parent, spans[run.parent].name) == ("think", run.id, "request")


def test_forked_workers_report_for_themselves(supervisor, python):
    python("""
        import multiprocessing, os, sys, reknit
        reknit.init(service="support")

        @reknit.run("work")
        def work():
            reknit.tool(abs)(1)

        work()
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            work()
    """)
    runs = supervisor.spans("run")
    assert len(runs) == len({run.id for run in runs}) == len({run.resource[names.INSTANCE] for run in runs}) == 3
    assert [pull.runs_started for pull in supervisor.pulls if pull.leaving] == [1, 1, 1]


@pytest.mark.parametrize("order", ["reknit.init(); instrument()", "instrument(); reknit.init()"])
@pytest.mark.parametrize("package", ["openinference", "opentelemetry"])
def test_another_instrumentor_neither_hides_a_call_nor_doubles_it(supervisor, provider, python, package, order):
    printed = python(f"""
        import openai, reknit
        from {package}.instrumentation.openai import OpenAIInstrumentor
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        provider, memory = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(memory))
        trace.set_tracer_provider(provider)
        instrument = OpenAIInstrumentor().instrument
        {order}
        client = openai.OpenAI(base_url="{provider.url}", api_key="none")
        with reknit.run("answer"):
            client.chat.completions.create(model="gpt-4o", messages=[{{"role": "user", "content": "s3cret"}}])
        print(sum(span.instrumentation_scope.name != "reknit" for span in memory.get_finished_spans()))
    """).stdout
    call, run = supervisor.spans()
    assert call[names.INPUT_TOKENS] == run[names.RUN_INPUT_TOKENS] == 1000
    assert int(printed) == 1
    assert not any(b"s3cret" in body for body in supervisor.bodies)


def test_a_plan_holds_though_init_was_forgotten(python):
    script = """
import reknit

@reknit.tool
def book(price):
    print("booked", price)

try:
    step = reknit.Step("book", require="args.price <= 400")
    with reknit.run("trip", plan=reknit.Plan(goal="Fly cheaply", steps=[step])):
        book(1200)
except reknit.PlanViolation:
    print("refused")
"""
    done = python(script)
    assert done.stdout == "refused\n"
    assert "has not been called" in done.stderr


def test_without_the_sdks_exporters_a_collector_gets_the_same_as_json(supervisor, collector, monkeypatch):
    def absent(protocol, signal):
        raise ImportError

    monkeypatch.setattr("reknit.guard.telemetry.sdk.exporter_class", absent)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"{collector.url}/")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20theirs")
    reknit.init(service="support")
    with reknit.run("answer") as run:
        run.set(ratio=float("inf"), tags=["a", 1], big=2**62, flag=False)
    [span] = supervisor.flushed()
    assert [one.raw for one in collector.spans()] == [span.raw]
    assert (span["ratio"], span["big"], span["flag"]) == (float("inf"), 2**62, False)
    assert (collector.logs, collector.metrics) == (supervisor.logs, supervisor.metrics)
    assert collector.tokens == {"Basic theirs"}


def test_json_says_what_the_sdks_exporters_say(supervisor, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    reknit.init(service="support")
    with pytest.raises(TypeError), reknit.run("answer") as run:
        run.set(ratio=0.5, tags=["a", "b"], flag=True)
        reknit.tool(abs)("text")
    for ours, theirs in zip(supervisor.flushed(), collector.spans(), strict=True):
        theirs.raw.ClearField("flags")
        assert ours.raw == theirs.raw
    for ours, theirs in zip(supervisor.logs, collector.logs, strict=True):
        theirs.observed_time_unix_nano = ours.observed_time_unix_nano
        assert ours == theirs
    assert supervisor.metrics == collector.metrics
