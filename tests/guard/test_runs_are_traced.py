import asyncio
import json
import logging
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import openai
import pytest
from fastapi import FastAPI

import reknit
from reknit.guard import outcomes
from reknit.protocol import names
from tests.guard.fakes import completion, reply, values


@reknit.tool(read_only=True)
def search(query):
    if "bad" in query:
        raise LookupError(f"nothing for {query}")
    return f"about {query}"


def test_a_run_carries_its_totals_and_follows_its_calls(supervisor, ask):
    reknit.init(service="support", version="1.2", environment="staging")
    with reknit.run("answer", session="chat-17") as run:
        search("shoes")
        ask()
        ask(model="gpt-4o-mini")
        run.score("quality", 0.9)
        run.set(plan="gold")
    *calls, last = supervisor.flushed()

    assert [span[names.KIND] for span in calls] == ["tool", "model", "model", "score"]
    for span in calls:
        assert (span.parent, span[names.RUN_ID], span[names.SESSION]) == (run.id, run.id, "chat-17")
    assert last.id == last[names.RUN_ID] == run.id
    assert calls[1][names.COST] == pytest.approx(0.0035)
    assert last[names.RUN_COST] == last[names.SESSION_COST] == pytest.approx(0.0035 + 0.00021)
    assert (last[names.RUN_MODEL_CALLS], last[names.RUN_TOOL_CALLS]) == (2, 1)
    assert (last[names.RUN_INPUT_TOKENS], last[names.RUN_OUTPUT_TOKENS]) == (2000, 200)
    assert (last[names.RUN_LARGEST_PROMPT], last[names.RUN_MODEL], last["plan"]) == (1000, "gpt-4o", "gold")

    resource = supervisor.resources["traces"]
    assert resource == supervisor.resources["logs"] == supervisor.resources["metrics"]
    assert [resource[key] for key in (names.SERVICE, names.VERSION, names.ENVIRONMENT)] == ["support", "1.2", "staging"]
    assert run.id in [record.span_id.hex() for record in supervisor.logs]
    assert supervisor.pulls[-1].runs_started == 1
    assert [pull.wait for pull in supervisor.pulls if pull.leaving] == [False]


def test_a_call_outside_any_run_is_its_own(guarded, ask):
    search("shoes")
    ask()
    assert [span[names.RUN_ID] == span.id for span in guarded.flushed()] == [True, True]


def test_every_form_of_run_and_tool(guarded):
    @reknit.tool
    async def fetch():
        return search("x")

    @reknit.run("sync")
    def plain():
        return search("x")

    @reknit.run("async")
    async def waits():
        return await fetch()

    @reknit.run("generator")
    def generates():
        yield search("x")
        yield search("y")

    @reknit.run("async generator")
    async def streams():
        yield await fetch()

    async def main():
        async with reknit.run("block"):
            await fetch()
        return [*await asyncio.gather(waits(), waits()), *[item async for item in streams()]]

    assert plain() == "about x"
    assert asyncio.run(main()) == ["about x"] * 3
    for _ in generates():
        search("between items, so outside the run")
    assert [(run.name, run[names.RUN_TOOL_CALLS]) for run in guarded.flushed("run")] == [
        ("sync", 1),
        ("block", 2),
        ("async", 2),
        ("async", 2),
        ("async generator", 2),
        ("generator", 2),
    ]


def test_a_run_inside_a_run_is_a_step_that_names_the_agent(guarded, ask):
    with reknit.run("research") as run, reknit.run("critic"):
        ask()
    call, step, outer = guarded.flushed()
    assert (call[names.AGENT], call.parent, call[names.RUN_ID]) == ("critic", step.id, run.id)
    assert (step[names.KIND], outer[names.RUN_MODEL_CALLS]) == ("step", 1)


def test_threads_belong_to_the_run_that_gave_them_work(guarded):
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(int).result()
        with reknit.run("first") as first:
            pool.submit(search, "a").result()
            thread = threading.Thread(target=search, args=("b",))
            thread.start()
            thread.join()
        with reknit.run("second") as second:
            pool.submit(search, "c").result()
        pool.submit(search, "d").result()
    *inside, alone = guarded.flushed("tool")
    assert [(span[names.RUN_ID], span.parent) for span in inside] == [(first.id,) * 2] * 2 + [(second.id,) * 2]
    assert alone[names.RUN_ID] == alone.id


def test_a_thread_is_left_as_it_was(guarded):
    with reknit.run("answer") as run:
        thread = threading.Thread(target=search, args=("a",))
        thread.start()
        thread.join()
    assert ("run" in vars(thread), run._state.tool_calls) == (False, 1)


def test_failures_are_told_from_control_flow(guarded):
    class GraphBubbleUp(Exception):
        pass

    @reknit.tool(failed_if=lambda result: result == "Error")
    def give(result):
        if isinstance(result, BaseException):
            raise result
        return result

    assert give("Error") == "Error"
    give({"isError": True})
    for error in (GraphBubbleUp(), asyncio.CancelledError()):
        with pytest.raises(type(error)):
            give(error)
    with reknit.run("answer") as run:
        run.fail("no answer")
    assert [(span.failed, span.attributes.get(names.BLAMELESS)) for span in guarded.flushed()] == [
        (True, None),
        (True, None),
        (False, "interrupt"),
        (False, "cancelled"),
        (True, None),
    ]


def test_an_error_whose_attributes_raise_reaches_the_caller_and_ends_its_run(guarded):
    class Fields(Exception):
        def __getattr__(self, name):
            raise (AttributeError if name.startswith("_") else KeyError)(name)

    with pytest.raises(Fields), reknit.run("answer"):
        raise Fields
    assert guarded.flushed("run")[0][names.ERROR_TYPE] == "Fields"


def test_an_empty_error_and_a_result_of_the_older_mcp_sdk_are_failures(guarded):
    class Problems(Exception):
        def __len__(self):
            return 0

    reknit.tool(name="stock")(lambda: SimpleNamespace(isError=True))()
    with pytest.raises(Problems), reknit.run("answer"):
        raise Problems
    assert [span.failed for span in guarded.flushed()] == [True, True]


def leak(provider, ask):
    provider.respond = lambda request: reply({"error": {"message": "cannot read s3cret"}}, 400)
    with pytest.raises(LookupError), reknit.run("answer"):
        with pytest.raises(openai.BadRequestError):
            ask("a s3cret prompt")
        logging.getLogger("app").error("asked for s3cret")
        search("s3cret")
        search("bad s3cret")


def test_no_content_leaves_by_default(guarded, provider, ask):
    leak(provider, ask)
    model, _, tool, _ = guarded.flushed()
    assert not any(b"s3cret" in body for body in guarded.bodies)
    assert model.raw.status.message == "BadRequestError: HTTP 400"
    assert tool.raw.status.message.startswith("LookupError at test_runs_are_traced.py:")


@pytest.mark.parametrize("capture_content", [False, True])
def test_a_failure_gives_its_status_and_the_applications_own_line(supervisor, provider, ask, capture_content):
    reknit.init(service="support", capture_content=capture_content)
    provider.respond = lambda request: reply({"error": {"message": "no"}}, 403)

    @reknit.tool
    def parse():
        return json.loads("{")

    with reknit.run("answer"):
        with pytest.raises(openai.PermissionDeniedError):
            ask("hello")
        with pytest.raises(json.JSONDecodeError):
            parse()
        reknit.tool(name="search")(lambda: {"error": ConnectionError("s3cret")})()
    model, parsed, searched, _ = supervisor.flushed()
    assert model.attributes[names.HTTP_STATUS] == 403
    assert parsed.attributes[names.ERROR_PLACE].startswith("test_runs_are_traced.py:")
    assert searched.attributes[names.RETURNED_ERROR] == "ConnectionError"


@pytest.mark.parametrize(
    ("result", "kind", "status"),
    [
        ({"error": Exception("Error 503: s3cret")}, "Exception", 503),
        ({"error": "ConnectionError('s3cret')"}, "ConnectionError", None),
        ("{'error': ValueError('Error 429: s3cret')}", "ValueError", 429),
        ("Error: requests.ReadTimeout: s3cret", "ReadTimeout", None),
        ('{"error": "s3cret", "status_code": 401}', None, 401),
        ("Error: order 503 of s3cret has a BillingError: none", None, None),
    ],
)
def test_of_an_error_in_words_only_its_type_and_status_are_kept(result, kind, status):
    span = SimpleNamespace(attributes={})
    outcomes.note_returned_error(span, result)
    assert span.attributes == {
        key: value for key, value in {names.RETURNED_ERROR: kind, names.HTTP_STATUS: status}.items() if value
    }


def test_content_and_application_logs_leave_when_asked_for(supervisor, provider, ask):
    reknit.init(service="support", capture_content=True, logs="warning")
    leak(provider, ask)
    model, found, failed, run = supervisor.flushed()
    assert "a s3cret prompt" in model["gen_ai.input.messages"]
    assert (found["gen_ai.tool.call.arguments"], found["gen_ai.tool.call.result"]) == (
        '{"query":"s3cret"}',
        "about s3cret",
    )
    assert failed.raw.status.message == "LookupError: nothing for bad s3cret"
    [record] = [record for record in supervisor.logs if record.body.string_value == "asked for s3cret"]
    assert record.span_id.hex() == values(record.attributes)[names.RUN_ID] == run.id


def test_a_late_score_names_its_run_and_bad_scores_are_refused(guarded):
    with reknit.run("answer") as run:
        pass
    reknit.score(run.id, "thumbs", False)
    for value in (1.5, float("nan"), "1", None):
        with pytest.raises(ValueError, match="from 0 to 1"):
            reknit.score(run.id, "thumbs", value)
    with pytest.raises(ValueError, match="not a run's id"):
        reknit.score("answer", "thumbs", 1)
    [score] = guarded.flushed("score")
    assert (score[names.RUN_ID], score[names.SCORE_NAME], score[names.SCORE_VALUE]) == (run.id, "thumbs", 0.0)


def test_odd_values_and_a_seeded_generator_lose_no_span(guarded):
    for _ in range(2):
        random.seed(1)
        with reknit.run("naïve \ud800", session=17) as run:
            run.set(big=2**80, thing=object(), nothing=None, mixed=[1, "a"])
    assert len({span.id for span in guarded.flushed()}) == 2


def test_a_repeated_attempt_links_to_the_one_before(guarded):
    with reknit.run("answer"):
        for query in ("bad", "bad other", "bad"):
            with pytest.raises(LookupError):
                search(query)
    first, other, again = guarded.flushed("tool")
    assert ([link.span_id.hex() for link in again.raw.links], again["reknit.attempt"]) == ([first.id], 2)
    assert not other.raw.links


def test_metrics_have_bounded_labels(guarded, provider, client):
    answers = iter([reply({}, 500), reply(completion())])
    provider.respond = lambda request: next(answers)
    for number in range(150):
        with reknit.run(f"order {number}", session=number), pytest.raises(LookupError):
            search("bad")
    client.with_options(max_retries=1).chat.completions.create(model="gpt-4o", messages=[])
    reknit.shutdown()
    metrics = guarded.metrics
    assert len(metrics["reknit.run.duration"].histogram.data_points) == 101
    assert [point.sum for point in metrics[names.COST].histogram.data_points] == [pytest.approx(0.0035)]
    assert [point.sum for point in metrics["gen_ai.client.token.usage"].histogram.data_points] == [1000, 100]
    assert [point.count for point in metrics["reknit.tool.duration"].histogram.data_points] == [150]
    assert [point.as_int for point in metrics["reknit.tool.errors"].sum.data_points] == [150]
    assert [point.as_int for point in metrics["reknit.retries"].sum.data_points] == [1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: reknit.init(tools={"a": {"readonly": True}}), "did you mean 'read_only'"),
        (lambda: reknit.init(prices={"m": {"input": -1, "output": 1}}), "zero or more"),
        (lambda: reknit.init(budget=0), "budget takes usd"),
        (lambda: reknit.init(logs="loud"), "not a level"),
        (lambda: reknit.run("a", budget_usd=float("nan")), "must be a number"),
        (lambda: reknit.run("a", budget=0.5), "reknit.Budget"),
        (lambda: reknit.run(print), "needs a name"),
        (lambda: reknit.run("a", session_budget=reknit.Budget(usd=1)), "needs a session"),
        (lambda: reknit.tool("search"), "goes on a function"),
        (lambda: reknit.tool(fallback="cached"), "must be a function"),
        (lambda: reknit.prompt("a", {"v1": ""}, current="v2"), "it has 'v1'"),
    ],
)
def test_misuse_says_what_to_do(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_a_run_waits_for_a_step_in_another_task(guarded):
    @reknit.run("background")
    async def background(go):
        await go.wait()
        search("late")

    async def main():
        go = asyncio.Event()
        with reknit.run("answer"):
            task = asyncio.create_task(background(go))
            await asyncio.sleep(0)
        go.set()
        await task

    asyncio.run(main())
    call, _, run = guarded.flushed()
    assert (call[names.RUN_ID], run[names.RUN_TOOL_CALLS]) == (run.id, 1)


def test_concurrent_fastapi_requests_are_separate_runs(guarded):
    app = FastAPI()

    @app.get("/sync/{query}")
    @reknit.run("sync")
    def in_a_thread(query: str):
        return search(query)

    @app.get("/async/{query}")
    @reknit.run("async")
    async def on_the_loop(query: str):
        return await asyncio.to_thread(search, query)

    async def main():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1") as http:
            return await asyncio.gather(*(http.get(f"/{kind}/a") for kind in ("sync", "async") * 10))

    assert {response.json() for response in asyncio.run(main())} == {"about a"}
    runs = guarded.flushed("run")
    assert [run[names.RUN_TOOL_CALLS] for run in runs] == [1] * 20
    assert len({run.raw.trace_id for run in runs}) == 20
