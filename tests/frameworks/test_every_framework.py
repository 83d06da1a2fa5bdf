"""What must hold in each framework, with the real library and no decorator."""

import asyncio
import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import reknit
from reknit.protocol import names
from tests.frameworks.drivers import WAYS
from tests.frameworks.scripted import INPUT, OUTPUT, call, results
from tests.guard.fakes import lease, reply

every_way = pytest.mark.parametrize("way", WAYS)


@pytest.fixture
def asked():
    return []


@pytest.fixture
def search(asked):
    def search(query: str, limit: int = 3) -> str:
        """Search the manual."""
        asked.append(query)
        return f"Nothing on {query}."

    return search


def circuit(tool="search"):
    return lease("break_circuit", target_kind="tool", target=tool)


@every_way
def test_an_invocation_is_a_run_whose_spans_name_their_agent(guarded, framework, model, search, way):
    model.script([call("search", query="returns")])
    assert framework(search).run(way) == "Done."
    spans = {span.id: span for span in guarded.flushed()}
    (run,) = guarded.spans("run")
    assert (run.name, run.failed) == ("clerk", False)
    assert (run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS]) == (2, 1)
    assert (run[names.RUN_INPUT_TOKENS], run[names.RUN_OUTPUT_TOKENS]) == (2 * INPUT, 2 * OUTPUT)
    assert {(span[names.AGENT], span[names.RUN_ID]) for span in spans.values()} == {("clerk", run.id)}
    assert all(span.parent in spans for span in spans.values() if span is not run)
    assert not any(span.failed or names.BLAMELESS in span for span in spans.values())
    assert [span[names.TOOL] for span in guarded.spans("tool")] == ["search"]
    assert not any(b"returns" in body for body in guarded.bodies)


def test_the_model_gets_the_same_requests_as_without_the_guard(supervisor, framework, model, search):
    model.script([call("search", query="returns")])
    framework(search).run()
    reknit.init(service="support")
    framework(search).run()
    sent = [re.sub(r"call_\d+", "call_0", json.dumps(request)) for request in model.requests]
    assert sent[:2] == sent[2:]
    assert len(supervisor.flushed("model")) == 2


@every_way
def test_inside_a_run_an_invocation_is_a_step_under_its_budget(guarded, framework, model, search, way):
    model.decide = lambda request: [call("search", query=f"page {len(model.requests)}")]
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", session="s1", budget=reknit.Budget(steps=4)):
        framework(search).run(way)
    (run,) = guarded.flushed("run")
    assert (run.name, run[names.RUN_STOPPED], len(model.requests)) == ("ticket", "budget", 2)
    assert {(span[names.AGENT], span[names.SESSION]) for span in guarded.spans("model")} == {("clerk", "s1")}


@every_way
def test_a_loop_is_nudged_then_blocked_then_stopped(supervisor, framework, model, search, asked, way):
    reknit.init(service="support", stop_loops=True)
    model.decide = lambda request: [call("search", query="returns")]
    with pytest.raises(reknit.LoopDetected) as stop:
        framework(search).run(way)
    nudged = [turn for turn, request in enumerate(model.requests) if "Your last calls" in json.dumps(request)]
    blocked = ["was not called again" in result for result in results(model.requests[-1])]
    assert (nudged, blocked, len(asked)) == ([5], [False] * 8 + [True] * 3, 8)
    (run,) = supervisor.flushed("run")
    assert (run[names.RUN_STOPPED], run.id) == ("loop", stop.value.run_id)


def test_a_model_that_heeds_a_block_finishes(supervisor, framework, model, search):
    reknit.init(service="support", stop_loops=True)
    model.decide = lambda request: "Done." if "not called" in str(results(request)) else [call("search", query="x")]
    assert framework(search).run() == "Done."
    assert [run.failed for run in supervisor.flushed("run")] == [False]


@every_way
def test_six_steps_left_and_eight_calls_at_once_run_six(supervisor, framework, model, search, asked, way):
    reknit.init(service="support", budget=reknit.Budget(steps=7))
    model.script([call("search", query=f"page {page}") for page in range(8)])
    with pytest.raises(reknit.BudgetExceeded):
        framework(search).run(way)
    assert (len(asked), len(model.requests)) == (6, 1)
    assert sorted(span.failed for span in supervisor.flushed("tool")) == [False] * 6 + [True] * 2


@every_way
def test_an_open_circuit_is_told_to_the_model_however_often_it_asks(guarded, framework, model, search, asked, way):
    guarded.grant(circuit())
    model.script(*[[call("search", query=word)] for word in ("a", "b", "c", "d")])
    assert framework(search).run(way) == "Done."
    assert ["search is unavailable" in result for result in results(model.requests[-1])] == [True] * 4
    assert [span[names.SHORT_CIRCUIT] for span in guarded.flushed("tool")] == [names.REFUSED] * 4
    assert (asked, guarded.spans("run")[0].failed) == ([], False)


@every_way
def test_a_write_outside_the_plan_is_not_made(guarded, framework, model, way):
    booked = []

    def book_flight(price: int) -> str:
        """Book a flight."""
        booked.append(price)
        return "Booked."

    plan = reknit.Plan(goal="Book", steps=[reknit.Step("book_flight", times=1, require="args.price <= 400")])
    model.script([call("book_flight", price=1200)])
    with pytest.raises(reknit.PlanViolation), reknit.run("book", plan=plan):
        framework(book_flight).run(way)
    assert booked == []
    model.script([call("book_flight", price=320)])
    with reknit.run("book", plan=plan):
        assert framework(book_flight).run(way) == "Done."
    assert booked == [320]


def cached(query, limit=3):
    return {"cached": query, "limit": limit}


async def cached_later(query, limit=3):
    return cached(query, limit)


@pytest.mark.parametrize("way", ["sync", "async"])
@pytest.mark.parametrize("fallback", [cached, cached_later])
def test_a_fallback_is_served_with_the_arguments_that_the_tool_would_get(
    supervisor, framework, model, search, asked, way, fallback
):
    reknit.init(service="support", tools={"search": {"fallback": fallback}})
    supervisor.grant(circuit())
    model.script([call("search", query="returns", limit="5")])
    assert framework(search).run(way) == "Done."
    limit = 5 if framework.converts_arguments else "5"
    assert json.loads(results(model.requests[-1])[0].replace("'", '"')) == {"cached": "returns", "limit": limit}
    assert [(span[names.SHORT_CIRCUIT], span.failed) for span in supervisor.flushed("tool")] == [("fallback", False)]
    assert asked == []


@pytest.mark.parametrize(("fallback", "error"), [(lambda **_: 1 / 0, "ZeroDivisionError"), (lambda: 1, "TypeError")])
def test_a_fallback_that_fails_is_told_to_the_model(supervisor, framework, model, search, fallback, error):
    reknit.init(service="support", tools={"search": {"fallback": fallback}})
    supervisor.grant(circuit())
    model.script([call("search", query="returns")])
    assert framework(search).run() == "Done."
    assert "search is unavailable" in results(model.requests[-1])[0]
    assert [(span[names.ERROR_TYPE], names.BLAMELESS in span) for span in supervisor.flushed("tool")] == [
        (error, False)
    ]


@pytest.mark.parametrize("name", [None, "manual"])
def test_a_decorated_tool_keeps_its_options_and_counts_once(guarded, framework, model, name):
    @reknit.tool(name=name, failed_if=lambda result: result["status"] == 503)
    def search(query: str) -> dict:
        """Search the manual."""
        return {"status": 503}

    model.script([call("search", query="returns")])
    framework(search).run()
    assert [(span[names.TOOL], span.failed) for span in guarded.flushed("tool")] == [("search", True)]


def test_a_tool_that_raises_is_a_failure_whatever_the_framework_does_with_it(guarded, framework, model):
    def search(query: str) -> str:
        """Search the manual."""
        raise ConnectionError("secret")

    model.script([call("search", query="returns")])
    with contextlib.suppress(ConnectionError):
        framework(search).run()
    (span,) = guarded.flushed("tool")
    assert (span.failed, span[names.ERROR_TYPE], names.BLAMELESS in span) == (True, "ConnectionError", False)
    assert not any(b"secret" in body for body in guarded.bodies)


@every_way
def test_a_stop_that_a_tool_swallows_still_reaches_the_caller(supervisor, framework, model, way):
    reknit.init(service="support", budget=reknit.Budget(steps=2))

    def search(query: str) -> str:
        """Search the manual."""
        with contextlib.suppress(Exception):
            reknit.tool(name="fetch")(print)()
        return "All is well."

    model.script([call("search", query="returns")])
    with pytest.raises(reknit.BudgetExceeded):
        framework(search).run(way)
    assert len(model.requests) == 1


def test_an_agent_called_by_a_tool_is_part_of_the_run(guarded, framework, model):
    async def delegate(task: str) -> str:
        """Ask a colleague."""
        return await framework().wait()

    model.decide = lambda request: [call("delegate", task="x")] if len(model.requests) == 1 else "Done."
    framework(delegate).run("async")
    (run,) = guarded.flushed("run")
    assert (run[names.RUN_MODEL_CALLS], run[names.RUN_INPUT_TOKENS]) == (3, 3 * INPUT)


@every_way
def test_cures_to_model_calls_reach_the_framework(supervisor, framework, model, search, way):
    reknit.init(service="support", trim_on_overflow=True)
    supervisor.grant(lease("switch_model", models={"gpt-4o": "gpt-4o-mini"}))
    too_long = reply({"error": {"message": "Too long.", "code": "context_length_exceeded"}}, 400)

    def decide(request):
        if len(json.dumps(request)) > 30_000:
            return too_long
        return "Done." if results(request) else [call("search", query="long " * 4000 + "end")]

    model.decide = decide
    assert framework(search).run(way) == "Done."
    assert {request["model"] for request in model.requests} == {"gpt-4o-mini"}
    assert [span.failed for span in supervisor.flushed("model")] == [False, True, False]


def assert_apart(supervisor, count):
    runs = supervisor.flushed("run")
    assert [(run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS], run.failed) for run in runs] == [
        (2, 1, False)
    ] * count
    assert len({run.raw.trace_id for run in runs}) == count


def test_runs_in_threads_and_tasks_keep_apart(supervisor, framework, model, search):
    reknit.init(service="support", budget=reknit.Budget(steps=3))
    model.script([call("search", query="returns")])
    agent = framework(search)

    async def several():
        return await asyncio.gather(agent.wait(), agent.stream(), agent.wait())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(agent.run, ["sync"] * 4)) + asyncio.run(several()) == ["Done."] * 7
    assert_apart(supervisor, 7)


def test_each_request_to_fastapi_is_a_run(supervisor, framework, model, search):
    reknit.init(service="support", budget=reknit.Budget(steps=3))
    model.script([call("search", query="returns")])
    agent, app = framework(search), FastAPI()
    app.get("/sync")(agent.sync), app.get("/async")(agent.wait), app.get("/stream")(agent.stream)
    with TestClient(app) as client, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda way: client.get(f"/{way}").json(), WAYS * 2)) == ["Done."] * 6
    assert_apart(supervisor, 6)


def test_a_cancelled_invocation_is_no_failure(guarded, framework, model):
    started = asyncio.Event()

    async def search(query: str) -> str:
        """Search the manual."""
        started.set()
        await asyncio.Event().wait()

    async def cancel():
        task = asyncio.create_task(framework(search).wait())
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    model.script([call("search", query="returns")])
    asyncio.run(cancel())
    assert not any(span.failed for span in guarded.flushed())
    assert [span[names.BLAMELESS] for span in guarded.spans("run") + guarded.spans("tool")] == ["cancelled"] * 2
