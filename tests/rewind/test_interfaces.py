import json
import os
import queue
import subprocess
import sys
from contextlib import closing
from importlib.metadata import PackageNotFoundError
from pathlib import Path

import pytest
from typer.testing import CliRunner

import reknit
from reknit.cli import app
from reknit.config.load import ConfigError, parse_config
from reknit.config.model import Config
from reknit.demo.coding.scratch import run_unittest
from reknit.protocol import names
from reknit.rewind import Change, Graph, Rewind, RewindError
from reknit.rewind.errors import TimeLimit
from reknit.rewind.jobs import MOST_KEPT, Job, Jobs
from reknit.rewind.service import RewindService
from reknit.store.database import Database
from testkit.helpers import eventually, free_port
from testkit.serving import in_process
from tests.rewind.app import builder
from tests.rewind.graphs import chain, on

ROOT = Path(__file__).parents[2]
APP = "tests.rewind.app"


@pytest.fixture(autouse=True)
def application(tmp_path, provider, monkeypatch):
    monkeypatch.setenv("PROVIDER", provider.url)
    monkeypatch.setenv("OUTBOX", str(tmp_path / "outbox"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("REKNIT_URL", f"http://127.0.0.1:{free_port()}")  # no supervisor, unless a test starts one
    monkeypatch.chdir(tmp_path)


def rewind(*arguments):
    return CliRunner().invoke(app, ["rewind", *arguments])


def test_the_command_forks_without_telemetry(db):
    builder.compile(db.saver).invoke({"value": 0}, on())
    graph = ["--graph", f"{ROOT}/tests/rewind/app.py:builder", "--checkpoints", db.address]
    done = rewind("t", *graph, "--before", "write", "--model", "gpt-4o", "--gate", f"{APP}:gate", "--json")
    assert done.exit_code == 0, done.output
    fork = json.loads(done.stdout)
    assert (fork["verdict"]["output"], fork["original_verdict"]["passed"]) == ("written by gpt-4o", False)
    assert fork["fork"]["steps"][0]["started_at"].endswith("Z")
    assert builder.compile(db.saver).get_state(on(fork["fork"]["thread_id"])).values["text"] == "gpt-4o"


SCRIPT = f"""\
import sqlite3, reknit
from langgraph.checkpoint.sqlite import SqliteSaver
from {APP} import builder, publish
graph = builder.compile(SqliteSaver(sqlite3.connect("checkpoints.db", check_same_thread=False)))
thread = {{"configurable": {{"thread_id": "t"}}}}
"""


@pytest.mark.parametrize(
    ("work", "said"),
    [
        ("graph.invoke({'value': 1}, thread)", "Line 6 of .*script.py runs a graph"),
        ("try: graph.update_state(thread, {'value': 1})\nexcept BaseException: pass", "changes a thread"),
        ("while True:\n try: publish('news')\n except Exception: pass", "calls the writing tool publish"),
        ("async def graph():\n with reknit.run('news'): publish('news')", "The graph's code starts a run"),
    ],
    ids=["invoke", "update", "tool", "factory"],
)
def test_a_script_does_none_of_its_work_again_as_it_is_loaded(sqlite, tmp_path, work, said):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    before = list(sqlite.saver.list(None))
    (tmp_path / "script.py").write_text(SCRIPT + work)
    with Rewind.isolated(Graph(graph="script.py:graph")) as runs, pytest.raises(RewindError, match=said):
        runs.timeline("t")
    assert list(sqlite.saver.list(None)) == before and not (tmp_path / "outbox").exists()


def test_the_command_takes_its_graph_from_the_configuration(sqlite, tmp_path, monkeypatch):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    (tmp_path / "reknit.yaml").write_text(
        f"graphs:\n  news: {{graph: '{APP}:opened', gate: '{APP}:gate', time_limit: 3m}}"
    )
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = ["--config", "../reknit.yaml"]
    failed = rewind("t", *config, "--before", "write", "--set", 'log=["\\u001b[2J"]')
    assert failed.exit_code == 3 and "Fork: FAIL" in failed.stdout and "\x1b" not in failed.stdout
    found = rewind("t", *config, "--search", "--model", "gpt-4o", "--knob", "unread=1", "--node", "write")
    assert found.exit_code == 0 and "write#1 is to blame" in found.stdout and "no effect" in found.stdout
    assert "--gated" in rewind(*config, "--reliability").stdout
    assert "0 of 1 runs passed" in rewind(*config, "--reliability", "--gated").stdout
    assert "The configuration has: news" in rewind("t", *config, "--graph", "sport").stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["t"], "Name the graph"),
        (["t", "--model", "gpt-4o"], "--before NODE"),
        (["--before", "a"], "needs an id"),
        (["t", "--before", "a", "--search", "--model", "m"], "only one of"),
        (["t", "--before", ""], "it is empty"),
        (["t", "--search"], "say what to try"),
        (["t", "--graph", "app.py"], "file.py:name"),
        (["t", "--before", "a", "--set", "novalue"], "NAME=VALUE"),
        (["t", "--graph", "a:b", "--before", "a", "--knob", "k=1", "--knob", "k=2"], "--search"),
        (["t", "--graph", "a:b", "--time-limit", "5"], "not a duration"),
    ],
)
def test_a_mistaken_command_says_what_to_do(arguments, said, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    done = rewind(*arguments)
    assert done.exit_code in (1, 2) and said in done.stderr


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"graph": f"{APP}:bilder"}, "Did you mean 'builder'"),
        ({"graph": f"{APP}:builder", "checkpoints": "typo.db"}, "no file of checkpoints"),
    ],
)
def test_a_graph_that_cannot_be_opened_leaves_nothing_behind(settings, said, tmp_path):
    with Rewind.isolated(Graph(**settings)) as runs, pytest.raises(RewindError, match=said):
        runs.threads()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("installed", "command", "said"),
    [
        ({}, "rewind --graph a:b", "needs langgraph."),
        ({"langgraph": "1.0.5"}, "rewind --graph a:b", "not 1.0.5"),
        ({"langgraph": "1.3.0"}, "demo --scenario coding", "needs langgraph-checkpoint-sqlite"),
    ],
)
def test_what_is_missing_names_the_extra(installed, command, said, monkeypatch):
    def version(package):
        if package not in installed:
            raise PackageNotFoundError(package)
        return installed[package]

    monkeypatch.setattr("reknit.rewind.worker.isolation.version", version)
    done = CliRunner().invoke(app, command)
    assert done.exit_code == 1 and said in done.stderr and '".[rewind]"' in done.stderr


def test_the_server_and_the_commands_load_no_langgraph():
    code = "import sys; sys.modules.update(langgraph=None, langchain_core=None); import reknit.server.app, "
    subprocess.run([sys.executable, "-c", code + "reknit.cli.views.coding_demo"], check=True)


def test_the_command_starts_its_subprocess_before_it_loads_anything_slow():
    code = "import sys; sys.modules.update(pydantic=None, httpx2=None); import reknit.cli, reknit.rewind.worker.process"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_console_warms_a_reader_once_a_visit(monkeypatch):
    desk, warmed = RewindService(lambda: {"news": Graph(graph="a:b")}, None, None), queue.SimpleQueue()
    monkeypatch.setattr(desk, "_warm", warmed.put)
    for _ in range(3):
        desk.expect_visit()
    assert warmed.get(timeout=60) == "news" and warmed.empty()


def test_a_fork_is_reported_but_is_no_agent_even_if_the_graph_calls_init(sqlite, supervisor, tmp_path):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    (tmp_path / "live.py").write_text(
        f"import reknit\nfrom {APP} import builder\n"
        "reknit.init(service='news', prices={'own': reknit.Price(input=1, output=1)})"
    )
    with Rewind.isolated(Graph(graph="live.py:builder", checkpoints=sqlite.address)) as runs:
        assert runs.fork("t", "write", Change(model="own")).comparison.fork.cost_usd > 0
    assert supervisor.pulls == [] and [span[names.FORK_OF] for span in supervisor.spans(names.RUN)] == ["t"]


def test_a_gate_that_reaches_no_verdict_is_no_pass(sqlite, tmp_path):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    (tmp_path / "checks.py").write_text("import reknit\n@reknit.tool\ndef deploy(state):\n    return True\n")
    graph = ["--graph", f"{APP}:builder", "--checkpoints", sqlite.address]
    done = rewind("t", *graph, "--before", "write", "--gate", "checks.py:deploy")
    assert done.exit_code == 3 and "Fork: no verdict" in done.stdout, done.output


def test_a_mistake_in_the_configuration_names_its_line():
    with pytest.raises(ConfigError, match=r"3.*package\.module:name"):
        parse_config("graphs:\n  news:\n    graph: app.py\n")


QUEUED = """
import contextlib, queue, threading, reknit
from tests.rewind.graphs import chain

jobs = queue.Queue()
charge = reknit.tool(name="charge")(lambda: open("charged", "w").close())

def work():
    for own_run in iter(jobs.get, None):
        with contextlib.suppress(Exception), reknit.run("job") if own_run else contextlib.nullcontext():
            charge()
        jobs.task_done()

threading.Thread(target=work, daemon=True).start()
builder = chain({"pay": lambda state: jobs.put(state["value"]) or jobs.join()})
"""


def test_a_write_queued_for_an_older_thread_is_held_back(sqlite, tmp_path):
    chain({"pay": lambda state: None}).compile(sqlite.saver).invoke({}, on())
    (tmp_path / "queued.py").write_text(QUEUED)
    with Rewind.isolated(Graph(graph="queued.py:builder", checkpoints=sqlite.address)) as runs:
        statuses = [runs.fork("t", "pay", Change(state={"value": own_run})).status for own_run in (0, 1)]
    assert statuses == ["stopped"] * 2 and not (tmp_path / "charged").exists()


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state and not state.startswith("Z")


def test_a_graph_that_hangs_or_crashes_is_ended_and_saves_nothing(sqlite, tmp_path):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    with Rewind.isolated(settings := Graph(graph=f"{APP}:builder", checkpoints=sqlite.address)) as runs:
        with pytest.raises(RewindError, match="ended with status 7"):
            runs.fork("t", "write", Change(knobs={"crash": True}))
        runs.fork("t", "post", Change(state={"value": 1}))  # so that it is warm, and the limit is the node's alone
        rows = sqlite.rows()
        runs._engine._graph = settings.model_copy(update={"time_limit": 5})
        with pytest.raises(TimeLimit, match="time limit of 5 s"):
            runs.fork("t", "write", Change(knobs={"hang": True}))
    eventually(lambda: not alive((tmp_path / "outbox").read_text().strip()))
    assert sqlite.rows() == rows


@pytest.fixture
def served(sqlite, tmp_path, monkeypatch):
    """A real supervisor, and one run that it has heard of."""
    graph = Graph(graph=f"{APP}:builder", checkpoints=sqlite.address, gate=f"{APP}:gate")
    with in_process(tmp_path, Config(graphs={"news": graph})) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        reknit.init(service="newsroom")
        with reknit.run("story", key="story-1") as run:
            builder.compile(sqlite.saver).invoke({"value": 1}, on())
        reknit.shutdown()
        yield served, eventually(lambda: [one for one in served.get("runs") if one["id"] == run.id])[0]


def test_the_api_from_timeline_to_fork(served, tmp_path):
    served, run = served
    for id in (run["id"], run["trace_id"].upper(), "t"):
        timeline = served.get("rewind/graphs/news/timeline", id=id)
        assert (timeline["run_id"], timeline["notes"]) == (run["id"], [])
        assert timeline["steps"][1]["usage"]["cost_usd"] == timeline["usage"]["cost_usd"] == run["cost_usd"] > 0
    assert served.get("rewind/graphs/news/step", id="t", step="write")["models"] == ["gpt-4o-mini"]

    order = {"id": run["id"], "before": "write", "change": {"model": "gpt-4o"}}
    job = served.http.post("/api/v1/rewind/graphs/news/forks", json=order, headers=served.bearer("operator")).json()
    job = eventually(lambda: (now := served.get(f"rewind/jobs/{job['id']}"))["state"] != "running" and now, 180)
    fork = job["fork"]
    assert fork and fork["verdict"]["passed"] and fork["writes"][0]["handling"] == "replayed", job
    assert (tmp_path / "outbox").read_text() == "news\n"
    assert fork["comparison"]["fork"]["cost_usd"] > fork["comparison"]["original"]["cost_usd"] > 0
    eventually(lambda: len(served.get("runs")) == 2)
    span = served.get(f"runs/{fork['fork']['run_id']}")["spans"][0]
    assert (span["service"], span["attributes"][names.FORK_OF]) == ("newsroom", run["id"])
    assert span["trace_id"] != run["trace_id"] and span["links"] == [
        {"trace_id": run["trace_id"], "span_id": run["id"]}
    ]
    table = served.get("rewind/graphs/news/reliability")
    assert (len(table["runs"]), table["nodes"][1]["mean_cost_usd"]) == (1, run["cost_usd"])


def test_a_job_is_read_from_any_replica(sqlite, postgres_url, tmp_path):
    builder.compile(sqlite.saver).invoke({"value": 0}, on())
    config = Config(graphs={"news": Graph(graph=f"{APP}:builder", checkpoints=sqlite.address)})
    with in_process(tmp_path, config, postgres_url) as one, in_process(tmp_path, config, postgres_url) as other:
        order = {"id": "t", "before": "post", "change": {"state": {"text": "\0"}}}
        job = one.http.post("/api/v1/rewind/graphs/news/forks", json=order, headers=one.bearer("operator")).json()
        job = eventually(lambda: (now := other.get(f"rewind/jobs/{job['id']}"))["state"] != "running" and now, 180)
        assert job["fork"]["fork"]["state"]["text"] == "\0" and other.get("rewind/jobs") == [{**job, "fork": None}]
        assert other.http.get("/api/v1/rewind/jobs/%00", headers=other.bearer("viewer")).status_code == 404


def test_only_the_latest_jobs_are_kept_and_an_abandoned_one_has_failed():
    with closing(Database("sqlite://")) as database:
        jobs = Jobs(database, lambda: 1100)
        for at in range(MOST_KEPT + 1):
            jobs.save(
                Job(id=str(at), kind="fork", graph="g", of="t", started_by="me", started_at=at, ends_by=at + 1000)
            )
        assert [job.state for job in jobs.latest()] == ["running"] + ["failed"] * (MOST_KEPT - 1)
        assert "supervisor stopped" in jobs.get("1").error
        with pytest.raises(RewindError, match="no job '0'"):
            jobs.get("0")


def test_only_an_operator_forks_and_only_a_configured_graph(served):
    served, _ = served

    def post(role="operator", graph="news", **more):
        order = {"id": "t", "before": "write", **more}
        return served.http.post(f"/api/v1/rewind/graphs/{graph}/forks", json=order, headers=served.bearer(role))

    assert [post(role).status_code for role in ("viewer", "agent", "webhook")] == [403] * 3
    assert served.http.get("/api/v1/rewind/graphs").status_code == 401
    other = post(graph=f"{APP}:builder")
    assert other.status_code == 404 and "The configuration has: news" in other.json()["detail"]
    assert [post(**more).status_code for more in ({"gate": "a:b"}, {"max_usd": 9}, {"change": {"modl": "x"}})] == [
        422
    ] * 3
    assert served.get("rewind/jobs") == []


def test_generated_code_gets_no_secrets_and_a_time_limit(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    tests = (
        "import os, unittest\nclass It(unittest.TestCase):\n    def test_it(self):\n"
        "        assert 'OPENAI_API_KEY' not in os.environ and 'scratch' in os.getcwd()"
    )
    assert run_unittest("", tests)[0]
    passed, output = run_unittest("while True: pass", "import solution", seconds=1)
    assert not passed and "within 1 s" in output


@pytest.mark.parametrize("code", ["", "raise SystemExit(0)", "import os; os._exit(0)"])
def test_generated_code_does_not_pass_if_no_test_ran(code):
    assert not run_unittest(code, "import solution")[0]


@pytest.mark.timeout(600)
def test_the_coding_demo_turns_the_same_test_green():
    command = [sys.executable, "-m", "reknit", "demo", "--scenario", "coding", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shown = json.loads(done.stdout)
    assert len(shown["reliability"]["runs"]) == 24
    assert {node["node"]: node["surfaced"] for node in shown["reliability"]["nodes"] if node["surfaced"]} == {
        "tester": 8
    }
    assert len(shown["forks"]) == 2
    for fork in shown["forks"]:
        assert "FAIL: test_at_the_limit" in fork["original_verdict"]["output"]
        assert fork["verdict"]["passed"] and "Ran 3 tests" in fork["verdict"]["output"]
        assert fork["comparison"]["diverges_at"] == "coder#1"


def test_generated_code_ends_with_the_process_that_ran_it(tmp_path):
    note = tmp_path / "pid"
    tests = f"import os, time\nopen({str(note)!r}, 'w').write(str(os.getpid()))\ntime.sleep(120)"
    code = f"from reknit.demo.coding.scratch import run_unittest; run_unittest('', {tests!r})"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(tmp_path)}) as runner:
        pid = eventually(lambda: note.exists() and note.read_text())
        runner.kill()
    eventually(lambda: not alive(pid))
