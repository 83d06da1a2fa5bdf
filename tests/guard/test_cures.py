import asyncio
import copy
from dataclasses import replace

import pytest

import reknit
import reknit.testing
from reknit.formats.chat import CHAT
from reknit.guard import state
from reknit.guard.blocks import Block
from reknit.guard.held_leases import HeldLeases
from reknit.guard.tool_calls import gate
from reknit.protocol import names
from reknit.protocol.leases import held_out
from reknit.protocol.sampling import depth
from testkit.helpers import eventually
from tests.guard.fakes import completion, lease, reply


@reknit.tool(read_only=True, fallback=lambda query: f"cached {query}")
def search(query):
    return f"live {query}"


@reknit.tool
def send():
    return "sent"


def circuit(tool="search", **options):
    return lease("break_circuit", target_kind="tool", target=tool, **options)


def test_sides_stamps_and_starts_agree(guarded):
    with reknit.run("before"):
        pass
    guarded.grant(circuit(holdout=0.3))
    results = {}
    for number in range(200):
        with reknit.run("answer", session=f"s{number}" if number % 2 else None) as run:
            results[run.id] = search("a")
    search("outside a run")
    spans = guarded.flushed()[1:]

    assert [start.run_id for start in guarded.starts] == [*results, spans[-1].id]
    assert all(start.holdouts == {"L1": 0.3} for start in guarded.starts)
    assert set(results.values()) == {"live a", "cached a"}
    for span in spans[:-1]:
        held = held_out("L1", span.attributes.get(names.SESSION, span[names.RUN_ID]), 0.3)
        assert results[span[names.RUN_ID]] == ("live a" if held else "cached a")
        assert span[names.HOLDOUT if held else names.TREATED] == "L1"
        assert (names.TREATED if held else names.HOLDOUT) not in span
        if span[names.KIND] == "run":
            assert (names.ACTED in span) is not held
        else:
            assert (names.SHORT_CIRCUIT in span) is bool(span.events()) is not held
    assert guarded.pulls[-1].applied == ("L1",)


def test_a_run_under_way_is_cured_but_reports_no_start(guarded):
    with reknit.run("answer"):
        before = search("a")
        guarded.grant(circuit())
        during = search("b")
        guarded.grant()
        after = search("c")
    assert (before, during, after) == ("live a", "cached b", "live c")
    assert [names.TREATED in span for span in guarded.flushed()] == [False, True, True, True]
    assert guarded.starts == []


def test_a_run_keeps_its_side_when_the_holdout_changes(guarded):
    guarded.grant(circuit(holdout=1.0))
    with reknit.run("answer"):
        guarded.grant(circuit(holdout=0.0))
        assert search("a") == "live a"
    assert search("a") == "cached a"


def test_a_lease_reaches_only_its_scope(guarded):
    guarded.grant(
        lease("set_knob", "by-name", target_kind="run", target="answer", values={"docs": 5}),
        lease("set_knob", "by-session", target_kind="session", target="s1", values={"docs": 2}),
    )
    found = []
    for name, session in (("answer", None), ("other", "s1"), ("other", "s2")):
        with reknit.run(name, session=session):
            found.append(reknit.knob("docs", 15))
    assert found == [5, 2, 15] == [run[names.KNOB_PREFIX + "docs"] for run in guarded.flushed()]
    assert [list(start.holdouts) for start in guarded.starts] == [["by-name"], ["by-session"]]


def test_starts_are_sent_again_until_acknowledged(guarded):
    guarded.grant(circuit())
    guarded.status = 503
    with reknit.run("answer") as run:
        pass
    eventually(lambda: any(run.id.encode() in body and b'"starts"' in body for body in guarded.bodies))
    guarded.status = 200
    assert eventually(lambda: guarded.starts)[0].run_id == run.id
    assert eventually(guarded.spans)[0].id == run.id


def test_a_lease_runs_out_on_the_guards_own_clock():
    now = [0.0]
    holder = HeldLeases(lambda: now[0])
    holder.replace([circuit(id="short", seconds_left=10), circuit(id="long", seconds_left=20)])
    held = []
    for now[0] in (9.9, 10, 20):
        held.append([one.id for one in holder.current()])
    assert held == [["short", "long"], ["long"], []]


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_a_guard_told_not_to_act_changes_nothing(supervisor, monkeypatch, ask, mode):
    monkeypatch.setenv("REKNIT_MODE", mode)
    supervisor.leases = (circuit(),)
    reknit.init(service="support")
    if mode == "observe":
        eventually(state.guard.leases.current)
    with reknit.run("answer", budget_usd=0):
        assert search("a") == "live a"
        ask()
    spans = supervisor.flushed()
    assert supervisor.starts == []
    if mode == "off":
        assert supervisor.bodies == []
    else:
        assert not any(pull.applied for pull in supervisor.pulls)
        assert not any(names.TREATED in span for span in spans)
        assert spans[1].events("reknit.would")[0]["reknit.action"] == "stop"


def test_an_open_circuit_counts_against_the_tool_unless_its_fallback_serves(guarded):
    async def broken():
        raise OSError

    @reknit.tool(fallback=broken)
    async def fetch():
        return "live"

    guarded.grant(circuit("send"), circuit("fetch", id="L2"))
    with reknit.run("answer"):
        with pytest.raises(reknit.CircuitOpen, match="unavailable"):
            send()
        with pytest.raises(OSError):
            asyncio.run(fetch())
        assert search("a") == "live a"
    refused, fell_back, _, run = guarded.flushed()
    assert (refused[names.SHORT_CIRCUIT], fell_back[names.SHORT_CIRCUIT]) == (names.REFUSED, names.FALLBACK)
    assert all(span.failed and names.BLAMELESS not in span for span in (refused, fell_back))
    assert (run.failed, run[names.ACTED]) == (False, "L1,L2")


def test_trim_and_switch_change_the_call_and_not_the_callers_objects(guarded, provider, ask):
    guarded.grant(
        lease("trim_context", target_kind="model", target="gpt-4o", max_tokens=500),
        lease("switch_model", "L2", models={"gpt-4o": "gpt-4o-mini"}),
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "word " * 5000 + "Why?"}]
    original = copy.deepcopy(messages)
    with reknit.run("answer"):
        ask(model="ignored", messages=messages, reasoning_effort="high", extra_body={"model": "gpt-4o", "top_k": 3})
        ask(model="gpt-4.1", messages=messages)
    cured, untouched = provider.requests
    assert messages == original == untouched["messages"]
    assert (cured["model"], cured["top_k"], "reasoning_effort" in cured) == ("gpt-4o-mini", 3, False)
    assert CHAT.prompt_tokens(cured) <= 500
    assert cured["messages"][1]["content"].endswith("Why?")
    span = guarded.flushed("model")[0]
    assert (span[names.MODEL], span[names.REQUEST_MODEL]) == ("gpt-4o", "gpt-4o-mini")
    assert span[names.COST] == pytest.approx(0.00021)
    assert span.events()[1] == {
        names.CURE: "switch_model",
        names.LEASE: "L2",
        names.CHANGE: "model gpt-4o -> gpt-4o-mini",
    }


def test_no_switch_to_a_model_whose_window_is_too_small(supervisor, provider, ask):
    reknit.init(service="support", prices={"tiny": {"input": 0, "output": 0, "window": 100}})
    supervisor.grant(lease("switch_model", models={"gpt-4o": "tiny"}))
    ask("word " * 200)
    ask("word")
    assert [request["model"] for request in provider.requests] == ["gpt-4o", "tiny"]
    assert [names.ACTED in span for span in supervisor.flushed()] == [False, True]


def test_a_price_of_ones_own_keeps_the_listed_window(supervisor, provider, ask):
    reknit.init(service="support", prices={"gpt-4o-mini": {"input": 0.1, "output": 0.4}})
    supervisor.grant(lease("switch_model", models={"gpt-4.1": "gpt-4o-mini"}))
    ask("word " * 200_000, model="gpt-4.1")
    ask("word", model="gpt-4.1")
    assert [request["model"] for request in provider.requests] == ["gpt-4.1", "gpt-4o-mini"]


def test_a_cure_that_does_not_fit_the_code_is_reported_and_harmless(guarded, ask):
    guarded.grant(
        lease("set_knob", values={"docs": "five", "heat": 1}),
        lease("roll_back_prompt", "L2", prompts={"answer": "v0", "critic": "1"}),
        lease("trim_context", "L3"),
    )
    with reknit.run("answer"):
        assert (reknit.knob("docs", 15), repr(reknit.knob("heat", 0.5))) == (15, "1.0")
        assert reknit.prompt("answer", {"v1": "old", "v2": "new"}, current="v2") == "new"
        assert reknit.prompt("critic", {1: "old", 2: "new"}, current=2) == "old"
        assert ask().choices[0].message.content == "Hello."
    [run] = guarded.flushed("run")
    assert (run[names.PROMPT_PREFIX + "answer"], run[names.PROMPT_PREFIX + "critic"]) == ("v2", "1")
    assert max(len(pull.warnings) for pull in guarded.pulls) == 3


def test_limit_runs_caps_steps(guarded):
    guarded.grant(lease("limit_runs", max_steps=3, max_usd=None))
    with pytest.raises(reknit.BudgetExceeded), reknit.run("answer"):
        for number in range(9):
            search(number)
    *calls, run = guarded.flushed()
    assert [call.attributes.get(names.BLAMELESS) for call in calls] == [None, None, None, "guard"]
    assert (run[names.RUN_STOPPED], run[names.ACTED], run[names.RUN_TOOL_CALLS]) == ("budget", "L1", 4)


def test_users_tests_can_force_a_cure_or_switch_the_guard_off(supervisor, provider, ask):
    with reknit.testing.cure("break_circuit", tool="search"):
        with reknit.testing.cure("switch_model", models={"gpt-4o": "gpt-4o-mini"}):
            reknit.init(service="support")
            assert (search("a"), ask().model) == ("cached a", "gpt-4o-mini")
        with reknit.testing.off(), reknit.run("answer", budget_usd=0):
            assert (search("a"), ask().model) == ("live a", "gpt-4o")
    assert search("a") == "live a"
    assert supervisor.bodies == []


def test_a_run_can_have_its_own_leases_attributes_and_interceptors(guarded):
    class Recorded(gate.Interceptor):
        results = []

        def before(self, call):
            if not call.options.read_only:
                call.answer("recorded")

        def after(self, call, result, error):
            self.results.append((call.name, dict(call.arguments), result))

    guarded.grant(lease("set_knob", "theirs", values={"docs": 1}))
    with Block("fork", leases=[circuit()], attributes={names.FORK_OF: "ab"}, interceptors=[Recorded()]):
        assert (send(), search("a"), reknit.knob("docs", 15)) == ("recorded", "cached a", 15)
    assert Recorded.results == [("send", {}, "recorded"), ("search", {"query": "a"}, "cached a")]
    assert [span[names.FORK_OF] for span in guarded.flushed()] == ["ab"] * 3
    assert guarded.starts == []


def test_a_trim_learns_that_the_model_counts_more_tokens_than_estimated(guarded, provider, ask):
    provider.respond = lambda request: reply(completion(len(request["messages"][0]["content"]) // 2))
    guarded.grant(lease("trim_context", max_tokens=1000))
    first, second, third = (ask("4471 " * 4000).usage.prompt_tokens for _ in range(3))
    assert first > 1000 >= second == third > 400


def test_only_the_samples_starts_are_reported_and_those_of_runs_that_call_a_rare_target(guarded):
    guarded.grant(replace(circuit(holdout=0.5), sample_level=3, target_level=1))
    callers = {}
    for number in range(150):
        with reknit.run("answer") as run:
            callers[run.id] = number % 2 and search("a") and search("again")
            send()
    guarded.flushed()
    at_start = [run_id for run_id in callers if depth(run_id) >= 3]
    at_target = [run_id for run_id, called in callers.items() if called and 1 <= depth(run_id) < 3]
    assert [start.run_id for start in guarded.starts if not start.at_target] == at_start
    assert [start.run_id for start in guarded.starts if start.at_target] == at_target
    assert {callers[run_id] for run_id in at_target} == {"live again", "cached again"}


def test_a_sessions_runs_are_in_the_same_samples(guarded):
    runs = []
    for _ in range(3):
        with reknit.run("answer", session="sampled together") as run:
            runs.append(run.id)
            search("a")
    assert len({run_id[-4:] for run_id in runs}) == 1
    assert {span.parent for span in guarded.flushed(names.TOOL_CALL)} == set(runs)
