from contextlib import suppress
from uuid import UUID

import openai
import pytest

import reknit
from reknit.guard.limits.loops import replay
from reknit.protocol import names
from testkit.recorded_runs import measure, recorded_runs, reknit_rule
from tests.guard.fakes import completion, lease, reply


def actions(calls):
    return [action for _, action in replay(calls)]


@pytest.mark.parametrize(
    "call",
    [
        lambda n: ("search", {"query": "a"}, "none"),
        lambda n: ("bash", {"command": "ls", "timeout": n}, "a.txt"),
        lambda n: ("bash", {"command": f"ls # try {n}"}, "a.txt"),
        lambda n: ("get", {"path": "a", "requestId": "x" * n}, {"size": 3}),
        lambda n: (("open", "edit", "test")[n % 3], {"path": "a"}, "same"),
        lambda n: ("get", {"id": n % 15}, f"record {n % 15}"),
        lambda n: ("get", {"id": 1}, "same") if n % 2 else ("think", {"thought": "hm" * n}, ""),
        lambda n: ("restart", {"reason": "again " * n}, "failed"),
        lambda n: ("get", {"id": 1}, f"Error: 503 at 2026-05-01T10:{n % 60:02}:00Z after {n / 7:.2f}s (req_a{n:05x})"),
        lambda n: ("get", {"id": 1}, {"error": "busy", "request_id": str(UUID(int=n**9))}),
        lambda n: ("bash", {"command": "copy -" + "v" * n}, "Error: permission denied"),
    ],
    ids=[
        "identical",
        "a counter",
        "in text",
        "a fresh id",
        "a cycle",
        "a long cycle",
        "thinking between",
        "excuses",
        "an error's time",
        "an error's id",
        "new flags",
    ],
)
def test_repetition_is_nudged_then_blocked_then_stopped(call):
    assert actions(map(call, range(300))) == ["nudge", "block", "block", "block", "stop"]


@pytest.mark.parametrize(
    "call",
    [
        lambda n: (("read", "edit", "test")[n % 3], {"path": f"file{n // 3}.py"}, "ok"),
        lambda n: ("status", {"job": 1}, f"{n}% done"),
        lambda n: ("status", {}, "broken") if n % 2 else ("fix", {"part": n}, f"fixed {n}"),
        lambda n: ("say", {"text": "la" * n}, None),
        lambda n: ("delete", {"orderId": n}, "deleted"),
        lambda n: ("connect", {}, object()),
        lambda n: ("test", {}, f"Error: {300 - n} tests failed"),
        lambda n: ("get", {"order_id": f"W{n:07}"}, f"Error: no order W{n:07}"),
    ],
    ids=[
        "many files",
        "polling",
        "a check after each fix",
        "different writes",
        "many records",
        "results unreadable",
        "fewer errors",
        "many errors",
    ],
)
def test_progress_is_no_loop(call):
    assert actions(map(call, range(300))) == []


@pytest.mark.parametrize("name", ["filepath", "target", "directory", "issue_number", "orderNo"])
def test_other_names_for_what_a_call_acts_on_are_not_cosmetic(name):
    assert actions((("read", "edit", "test")[n % 3], {name: f"a{n // 3}"}, "ok") for n in range(60)) == []


def test_a_write_in_other_words_between_repeats_only_delays_the_stop():
    calls = [("get", {"id": 1}, "same") if n % 2 else ("escalate", {"summary": "la" * n}, "ok") for n in range(100)]
    (_, first), *_, (step, last) = replay(calls)
    assert (first, last, step <= 40) == ("nudge", "stop", True)


def test_a_blocked_run_may_try_something_else():
    same = [("search", {"query": "a"}, "none")]
    assert actions([*same * 10, ("search", {"query": "b"}, "found"), *same * 3]) == ["nudge", "block", "block"]


def test_public_runs(shared):
    found = measure(reknit_rule, list(recorded_runs(shared)))
    assert found["stopped"] <= 0.005
    assert found["nudged"] <= 0.015
    assert found["caught"] == 1
    assert found["saved"] >= 0.6


def stubborn_agent(ask, **options):
    ran = []

    @reknit.tool(**options)
    def search(query):
        ran.append(query)
        return "none"

    with reknit.run("answer"):
        for _ in range(20):
            with suppress(reknit.ReknitError):
                ask()
                search("a")
    return ran


@pytest.mark.parametrize("by", ["code", "cure"])
def test_the_model_is_told_before_the_run_is_stopped(supervisor, provider, ask, by):
    reknit.init(service="support", stop_loops=by == "code")
    if by == "cure":
        supervisor.grant(lease("limit_runs", max_steps=None, max_usd=None))
    with pytest.raises(reknit.LoopDetected):
        stubborn_agent(ask)
    assert [len(request["messages"]) for request in provider.requests] == [1] * 5 + [2] + [1] * 6
    assert "nothing new" in provider.requests[5]["messages"][1]["content"]
    [run] = supervisor.flushed("run")
    assert (run[names.RUN_LOOPED], run[names.RUN_STOPPED], names.ACTED in run) == (True, "loop", by == "cure")
    assert [span.failed for span in supervisor.spans("tool")] == [False] * 8 + [True] * 4


def test_a_nudge_outlasts_a_model_call_that_fails(supervisor, provider, ask):
    reknit.init(service="support", stop_loops=True)
    provider.respond = lambda request: reply({}, 429) if len(provider.requests) == 1 else reply(completion())
    with reknit.run("answer"):
        for _ in range(5):
            reknit.tool(abs)(1)
        with pytest.raises(openai.RateLimitError):
            ask()
        ask()
        ask()
    assert [len(request["messages"]) for request in provider.requests] == [2, 2, 1]


def test_without_permission_a_loop_is_only_reported(guarded, provider, ask):
    assert len(stubborn_agent(ask)) == 20
    assert all(len(request["messages"]) == 1 for request in provider.requests)
    *calls, run = guarded.flushed()
    would = [event["reknit.action"] for call in calls for event in call.events("reknit.would")]
    assert would == ["nudge", "block", "stop"]
    assert (run[names.RUN_LOOPED], names.RUN_STOPPED in run) == (True, False)


def test_a_declared_poller_never_loops(supervisor, ask):
    reknit.init(service="support", stop_loops=True)
    assert len(stubborn_agent(ask, poller=True)) == 20
    assert supervisor.flushed("run")[0][names.RUN_LOOPED] is False


def test_rewording_a_read_that_finds_the_same_is_a_loop(supervisor):
    reknit.init(service="support", stop_loops=True, tools={"search": {"read_only": True}})
    search = reknit.tool(name="search")(lambda query: "none")
    with pytest.raises(reknit.LoopDetected), reknit.run("answer"):
        for number in range(50):
            search("very " * number)
