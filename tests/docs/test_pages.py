"""Each page's programs and commands really run, against a real supervisor and a simulated model on loopback.

A page with no scenario is run from top to bottom. A scenario supplies what a page takes for granted, and checks what it
promises; whatever it leaves is run after it.
"""

import gzip
import json
import os
import runpy
import secrets
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
import trustme

import reknit
from reknit import integrations
from reknit.config.model import Config
from reknit.guard.state import declared
from testkit import files
from testkit.helpers import eventually
from testkit.recorded_traffic import traffic, write_spans
from testkit.serving import in_process
from testkit.signoz.stand_in import KEY, stand_in
from testkit.telemetry import guarded_run
from tests.docs import manual
from tests.docs.reader import Reader
from tests.frameworks.scripted import Model, call, results
from tests.guard.fakes import reply

PAGES = sorted({block.page for block in manual.blocks("python", *manual.SHELL)} - set(manual.SEPARATE_PAGES))
SCENARIOS = {}


def scenario(*pages):
    return lambda function: SCENARIOS.update(dict.fromkeys(pages, function))


class World:
    def __init__(self, reader, request, model):
        self.reader, self.model, self.fixture = reader, model, request.getfixturevalue
        self.setenv = reader.monkeypatch.setenv
        (folder := reader.folder / "live").mkdir()
        self.supervisor = reader.stack.enter_context(in_process(folder))
        reader.stack.callback(reknit.shutdown)
        self.setenv("REKNIT_URL", self.supervisor.url)

    def runs(self):
        reknit.shutdown()  # which sends what is left
        return eventually(lambda: self.listed("runs"))

    def listed(self, command):
        return json.loads(self.reader.reknit(command, "--json"))


@pytest.mark.parametrize("page", PAGES)
def test_the_page_can_be_followed(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    with closing(Model()) as model, mock.patch.dict(declared), ExitStack() as stack:
        for name, value in {
            "OPENAI_BASE_URL": model.url,
            "OPENAI_API_KEY": "none",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "LANGSMITH_TRACING": "false",
            "COLUMNS": "200",
        }.items():
            monkeypatch.setenv(name, value)
        reader = Reader(page, tmp_path, monkeypatch, stack)
        world = World(reader, request, model)
        if page in SCENARIOS:
            SCENARIOS[page](reader, world)
        reader.finish()


@scenario("README.md")
def readme(reader, world):
    reader.monkeypatch.delenv("OPENAI_BASE_URL")
    reader.monkeypatch.delenv("OPENAI_API_KEY")
    reader.command()
    world.setenv("REKNIT_URL", reader.served.url)
    (reader.folder / "agent.py").write_text(reader.programs.popleft().text)
    agent = reader.start("agent.py")
    (reader.folder / "reknit.yaml").write_text(reader.yaml())
    eventually(lambda: len(reader.served.get("runs")) >= 20)
    assert "shop" in reader.command()
    assert "Now in force" in reader.command()
    reader.command()
    eventually(lambda: "healed" in reader.reknit("incidents") or agent.poll() is not None, 180)
    assert ["tool_errors", "order_status", "treating", "break_circuit", "healed", "Healed"] in [
        row.split()[-6:] for row in reader.command().splitlines()
    ]
    assert reader.command().startswith(f"{reader.served.url}/sign-in#")


@scenario("docs/guard.md")
def guard(reader, world):
    world.model.decide = lambda request: "Yes." if request["model"] == "gpt-4o" else '{"grade": 5}'
    reader.finish()
    eventually(lambda: len(world.runs()) == 2)
    runs = {run["service"]: (run["name"], run["status"], run["model_calls"], run["tool_calls"]) for run in world.runs()}
    assert runs == {"support": ("answer", "ok", 1, 1), "billing": ("refund", "ok", 1, 1)}


@scenario("docs/failover.md")
def failover(reader, world):
    world.model.decide = lambda request: reply({}, 503)
    with closing(Model()) as spare:
        world.setenv("SPARE_URL", spare.url)
        world.setenv("SPARE_KEY", "none")
        reader.finish()
    assert reader.names["reply"].model == "gpt-4.1"


@scenario("docs/guides/survive-an-outage.md")
def outage(reader, world):
    printed = world.fixture("capsys")
    world.setenv("SPARE_URL", world.model.url)
    world.setenv("SPARE_KEY", "none")
    reader.finish()
    assert printed.readouterr().out == "gpt-4.1\n"


@scenario("docs/guides/guard-an-agent.md")
def first_guide(reader, world):
    reader.command()
    world.setenv("REKNIT_URL", reader.served.url)
    reader.python()
    assert [(run["session"], run["model_calls"], run["tool_calls"]) for run in world.runs()] == [("chat-17", 1, 1)]
    assert "support" in reader.command()
    assert "answer" in reader.command()
    (reader.folder / "reknit.yaml").write_text(reader.yaml())
    assert "Now in force" in reader.command()


@scenario("docs/guides/when-paged.md")
def paged(reader, world):
    (folder := reader.folder / "paged").mkdir()
    config = Config.model_validate({"failures": {"tool_errors": {"cures": ["break_circuit"]}}})
    served = reader.stack.enter_context(in_process(folder, config))
    world.setenv("REKNIT_URL", served.url)
    served.send([span for _ in range(60) for span in guarded_run(start=time.time() - 1, tool_fails=True)])
    [incident] = eventually(lambda: [one for one in served.get("incidents") if one["proposal"]])
    reader.instead = {"ID": incident["id"], "RUN": served.get("runs")[0]["id"], "support": "shop"}
    assert "tool_errors" in reader.command()
    assert "break_circuit" in reader.command()
    reader.finish()
    actions = [action["action"] for action in reversed(served.get("cures")["actions"])]
    assert actions == ["approve", "extend", "revert", "apply", "silence", "pause", "resume"]


def served_until_known(world, answer):
    """Serve one user, and wait until a rollout can be started."""
    answer()
    monitors = world.supervisor.services.supervisor._loop.monitors
    eventually(lambda: any(monitor.aggregator.recent for monitor in list(monitors.values())))


@scenario("docs/rollouts.md")
def rollouts(reader, world):
    reknit.init(service="support")
    with openai.OpenAI() as client:
        messages = [{"role": "user", "content": "Hi"}]
        served_until_known(world, lambda: client.chat.completions.create(model="gpt-4o", messages=messages))
    assert "10% of sessions" in reader.command()
    reader.instead["ID"] = world.listed("rollouts")[0]["id"]
    for said in ("running", "gpt-4o → gpt-4o-mini", "stopped it", '"randomised": false'):
        assert said in reader.command()


@scenario("docs/guides/try-a-cheaper-model.md")
def cheaper_model(reader, world):
    def answer():
        reader.names["answer"](secrets.token_hex(8), "Where is my order?", "shipped")

    def is_judged():
        for _ in range(20):
            answer()
        return world.supervisor.get("rollouts")[0]["verdict"]

    world.model.decide = lambda request: "It has shipped."
    reader.python()
    served_until_known(world, answer)
    reader.instead["0.05"] = "0.4"
    assert "that takes about" in reader.command()
    reader.command()
    reader.instead["ID"] = world.listed("rollouts")[0]["id"]
    eventually(is_judged, 180)
    assert "the score helpful" in reader.command()
    assert 'write model="gpt-4o-mini"' in reader.command()


@scenario("docs/limits.md")
def limits(reader, world):
    reader.finish()
    assert [(run["session"], run["status"]) for run in world.runs()] == [("chat-17", "ok")]


@scenario(*(f"docs/frameworks/{name}.md" for name in ("langgraph", "openai-agents", "pydantic-ai")))
def framework(reader, world):
    if "agents" in reader.page:
        import agents

        agents.set_trace_processors([])  # its own tracing would leave this machine
    world.model.script([call("lookup_order", order_id="A17")])
    printed = world.fixture("capsys")
    reader.stack.callback(integrations.install, disabled=frozenset())
    for _ in ("with the patches", "with the explicit adapter"):
        reader.python()
        assert printed.readouterr().out.endswith("Done.\n")
        assert results(world.model.requests[-1]) == ["Order A17 ships tomorrow."]
    reknit.shutdown()
    eventually(lambda: len(world.listed("runs")) == 2)
    assert [(run["name"], run["session"], run["tool_calls"]) for run in world.runs()] == [("clerk", "chat-17", 1)] * 2


@scenario("docs/cures.md")
def cures(reader, world):
    printed = world.fixture("capsys")
    reader.python()
    handler, given = reader.names["Restart"](), reader.names["CureCall"](id="c1", incident={"service": "a"}, options={})
    handler.apply(given)
    handler.undo(given)
    assert printed.readouterr().out == "restarting a {}\ndone with c1\n"


@scenario("docs/plans.md")
def plans(reader, world):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    from tests.rewind.graphs import chain

    booked, searches = [], []
    book_flight = reknit.tool(name="book_flight")(lambda flight, price: booked.append(price))
    reader.python(book_flight=book_flight)

    def steps():
        return [reknit.Step("hold_seat", times=2), reknit.Step("book_flight", require="args.price <= 400")]

    choices = [SimpleNamespace(flight="TP 1", price=1200), SimpleNamespace(flight="TP 2", price=300)]
    airline = mock.Mock(hold=lambda flight: f"hold on {flight}")
    reader.python(
        plan=reknit.Plan(goal="Book", steps=steps()),
        airline=airline,
        search_flights=lambda trip: searches.append(trip) or ["TP 1", "TP 2"],
        ask_the_model=lambda flights: choices.pop(0),
    )
    reader.names["book"](SimpleNamespace(id="trip-1"))
    assert (booked, len(searches)) == ([300], 1)
    airline.release.assert_called_once_with("hold on TP 1")

    asking = reknit.Plan(goal="Book", steps=steps(), ask=True, ask_timeout=60, replans=0)
    graph = chain({"book": lambda state: {"text": book_flight("TP 1", 1200)}}).compile(InMemorySaver())
    with pytest.raises(reknit.PlanViolation):  # the example's answer is no
        reader.python(plan=asking, graph=graph, request={"value": 1}, Command=Command)
    assert reader.names["result"]["__interrupt__"] and booked == [300]

    def book(price):
        with reknit.run("book", plan=asking):
            book_flight("TP 1", price)

    def waiting(pool, price):
        run = pool.submit(book, price)
        (approval,) = eventually(
            lambda: [one for one in world.listed("approvals") if str(price) in str(one["arguments"])]
        )
        reader.instead["ID"] = approval["id"]
        return run

    with ThreadPoolExecutor(1) as pool:
        run = waiting(pool, 777)
        assert "price=777" in reader.command()
        assert "args.price <= 400" in reader.command()
        reader.command()
        run.result()
        run = waiting(pool, 888)
        reader.command()
        assert isinstance(run.exception(), reknit.PlanViolation) and booked == [300, 777]


@scenario("docs/rewind.md")
def rewind(reader, world):
    world.model.decide = lambda request: request["model"]
    shutil.copy(manual.ROOT / "tests/docs/app.py", reader.folder)
    (reader.folder / "reknit.yaml").write_text("graphs: {coding: {graph: 'app.py:graph', gate: 'app.py:gate'}}")
    graph = runpy.run_path("app.py")["graph"]
    reader.stack.callback(graph.checkpointer.conn.close)
    reknit.init(service="crew")
    graph.invoke({"code": ""}, {"configurable": {"thread_id": "thread-7"}})
    reader.instead["ID"] = world.runs()[0]["id"]
    for said in ("thread-7", "tester#1", "Fork: PASS", "coder#1 is to blame", "runs passed"):
        assert said in reader.command()
    printed = world.fixture("capsys")
    reader.python(graph=graph)
    assert printed.readouterr().out.startswith("True coder#1\n")


@scenario("docs/scan.md")
def scan(reader, world):
    spans = files.agent_run()
    (reader.folder / "traces.jsonl.gz").write_bytes(gzip.compress(files.otlp_json(spans)))
    (reader.folder / "chats.jsonl").write_text(json.dumps({"messages": files.messages(spans)}))
    assert "2 runs" in reader.command()


@scenario("docs/backtest.md")
def backtest(reader, world):
    spans = traffic(90, failing=range(50, 70), guarded=True)
    write_spans(reader.folder / "traces.jsonl", spans)
    world.supervisor.send(spans)
    assert "90 runs" in reader.command()
    assert "cures: [break_circuit]" in reader.command()
    assert "No mistakes" in reader.command()
    for _ in ("from the file", "from the supervisor"):
        assert "Would propose break_circuit" in reader.command()


@scenario("docs/ci.md")
def ci(reader, world):
    for name in ("traces.jsonl", "baseline.jsonl"):
        write_spans(reader.folder / name, traffic(10))
    assert "The gate is passed" in reader.command()


@scenario("docs/explain.md")
def explain(reader, world):
    world.supervisor.send(guarded_run(tool_fails=True))
    spans = files.agent_run()
    (reader.folder / "traces.json").write_bytes(files.otlp_json(spans))
    reader.instead = {"3f2a9c1e": world.runs()[0]["id"], "dd547580": spans[0].trace_id[:8]}
    assert "(answer in shop)" in reader.command()
    assert "Run " in reader.command()
    assert "No model is configured" in reader.command()
    assert "No model is configured" in reader.command(typed="And now?\n")


@scenario("docs/server.md")
def server(reader, world):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    reader.instead = {"http://127.0.0.1:7318": world.supervisor.url, "~/.reknit": os.environ["REKNIT_HOME"]}
    reader.finish()
    assert os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] == world.supervisor.url
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
    provider.get_tracer("any").start_span("work").end()
    provider.shutdown()
    assert [run["name"] for run in world.runs()] == ["work"]


@scenario("docs/operations.md")
def operations(reader, world):
    world.supervisor.send(guarded_run())
    reader.instead["reknit backup"] = "reknit backup --data-dir live"
    reader.command()
    reader.command()
    with closing(sqlite3.connect("restored/reknit.db")) as restored:
        assert restored.execute("SELECT count(*) FROM runs").fetchone() == (1,)
    assert "at most" in reader.command()
    assert "revoked" in reader.command()
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    for name, pem in {
        "ca": authority.cert_pem,
        "chain": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }.items():
        pem.write_to_path(f"{name}.pem")
    reader.instead["--tls-key"] = "--data-dir restored --tls-key"
    reader.command()
    reader.instead["https://reknit.example.com:7318"] = reader.served.url
    reader.command()
    world.setenv("SSL_CERT_FILE", "ca.pem")
    assert reader.served.url.startswith("https://") and len(world.listed("runs")) == 1


@scenario("docs/replicas.md")
def replicas(reader, world):
    url = world.fixture("postgres_url")
    reader.instead["postgresql://reknit:password@db.internal/reknit"] = f"'{url}'"
    reader.command()
    # As an option too, since the helper that starts it gives --data-dir, which comes before the variable.
    reader.instead["reknit serve"] = f"reknit serve --database-url '{os.environ['REKNIT_DATABASE_URL']}'"
    reader.finish()
    world.setenv("REKNIT_URL", reader.served.url)
    assert "it leads" in reader.reknit("status")


@scenario("docs/signoz.md")
def signoz(reader, world):
    simulated = reader.stack.enter_context(stand_in())
    world.setenv("SIGNOZ_API_KEY", KEY)
    config = reader.yaml().replace("http://signoz:8080", simulated.url)
    (reader.folder / "reknit.yaml").write_text(config.replace("http://signoz-collector:4318", simulated.url))
    simulated.api("POST", "/api/v1/channels", KEY, {"name": "on-call"})
    reader.command()
    assert not simulated.stored["/api/v2/rules"]
    reader.finish()
    assert len(simulated.stored["/api/v2/dashboards"]) == len(list(reader.folder.glob("signoz/dashboards/*.json"))) == 5
    assert list(reader.folder.glob("signoz/*.tf"))
