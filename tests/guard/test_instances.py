"""`reknit.Guard`: several guards in one process, beside the default one or without it."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import copy_context

import msgspec
import pytest

import reknit
import reknit.testing
from reknit.cures import cures_applied_by
from reknit.guard import state
from reknit.guard.blocks import Block
from reknit.guard.tool_calls import gate
from reknit.protocol import names
from reknit.protocol.leases import UNLISTED_CURES, Lease, Pull
from testkit.helpers import eventually
from tests.guard.conftest import Harness


@pytest.fixture
def make(monkeypatch):
    """Gives a guard, and a supervisor that only it reports to."""
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "agent-secret")
    with ExitStack() as stack:

        def make(service, leases=(), **options):
            supervisor = Harness()
            stack.callback(supervisor.close)
            supervisor.leases = leases
            monkeypatch.setenv("REKNIT_URL", supervisor.url)
            guard = stack.enter_context(reknit.Guard(service=service, **options))
            eventually(lambda: any(pull.revision for pull in supervisor.pulls))
            return guard, supervisor

        yield make


@reknit.tool(name="look_up", read_only=True, fallback=lambda: "cached")
def look_up():
    return "fresh"


def circuit():
    return Lease(id="open", cure="break_circuit", target_kind="tool", target="look_up", seconds_left=600)


def test_two_guards_share_no_budget_lease_or_service_name(make):
    limit = reknit.Budget(steps=1)
    billing, of_billing = make("billing", (circuit(),), session_budget=limit)
    support, of_support = make("support", session_budget=limit)
    with billing.run("refund", session="ann"):
        assert look_up() == "cached"
    with support.run("answer", session="ann"):
        assert look_up() == "fresh"
    with pytest.raises(reknit.BudgetExceeded), support.run("answer", session="ann"):
        look_up()
    assert reknit.flush(30)
    assert [span.name for span in of_billing.spans("run")] == ["refund"]
    assert [span.name for span in of_support.spans("run")] == ["answer", "answer"]
    assert {pull.service for pull in of_billing.pulls} == {"billing"}
    assert {pull.service for pull in of_support.pulls} == {"support"}


def test_a_budget_holds_for_a_model_client_without_init(python, supervisor, provider):
    python(f"""
        import openai, reknit
        client = openai.OpenAI(base_url={provider.url!r}, api_key="none")
        def ask():
            client.chat.completions.create(model="gpt-4o", messages=[{{"role": "user", "content": "Hi"}}])
        guard = reknit.Guard(service="billing", budget=reknit.Budget(steps=1))
        ask(); ask()
        try:
            with guard.run("refund"):
                ask(); ask()
        except reknit.BudgetExceeded:
            pass
    """)
    assert len(provider.requests) == 3
    assert len(supervisor.spans("model")) == 2  # the calls outside its run are not its own


def test_what_is_inside_a_run_belongs_to_its_guard_and_not_to_the_default(guarded, make):
    billing, of_billing = make("billing")

    async def in_a_task():
        return look_up()

    with billing.run("refund") as run, ThreadPoolExecutor(1) as pool:
        with reknit.run("check") as step:
            look_up()
        pool.submit(look_up).result()
        asyncio.run(in_a_task())
    billing.score(run.id, "thumbs", 1)
    look_up()
    assert step == run
    assert reknit.flush(30)
    assert [span.attributes[names.RUN_ID] for span in of_billing.spans("tool")] == [run.id] * 3
    assert (len(of_billing.spans("score")), len(guarded.spans())) == (1, 1)


def test_a_guards_tool_is_its_own_outside_a_run_and_escapes_no_other_budget(make):
    billing, of_billing = make("billing")
    support, _ = make("support", budget=reknit.Budget(steps=0))
    refund = billing.tool(name="refund")(lambda: "done")
    assert refund() == "done"
    with pytest.raises(reknit.BudgetExceeded), support.run("answer"):
        refund()
    assert billing.flush(30)
    assert len(of_billing.spans("tool")) == 1


def test_a_run_inside_another_guards_run_is_apart(make):
    billing, _ = make("billing")
    support, _ = make("support", budget=reknit.Budget(steps=1))
    with support.run("answer") as outer:
        with billing.run("refund") as inner:
            look_up(), look_up()
        look_up()
    assert inner.id != outer.id


def test_work_that_outlives_a_run_is_still_held_to_its_limits(make):
    billing, _ = make("billing", budget=reknit.Budget(steps=1))
    with billing.run("refund"):
        look_up()
        left_behind = copy_context()
    with pytest.raises(reknit.BudgetExceeded):
        left_behind.run(look_up)


def test_after_shutdown_its_limits_hold_its_cures_end_and_the_others_go_on(make):
    billing, of_billing = make("billing", (circuit(),), budget=reknit.Budget(steps=1))
    support, of_support = make("support")
    billing.shutdown()
    with billing.run("refund"):
        assert look_up() == "fresh"
    with pytest.raises(reknit.BudgetExceeded), billing.run("refund"):
        look_up(), look_up()
    with support.run("answer"):
        pass
    assert reknit.flush(30)
    assert (len(of_billing.spans()), len(of_support.spans())) == (0, 1)
    assert not any(pull.leaving for pull in of_support.pulls)


def test_after_shutdown_a_key_still_names_the_work_of_its_own_service(make, tmp_path):
    billing, _ = make("billing")
    support, _ = make("support")
    paid = []

    @reknit.tool
    def pay():
        paid.append(len(paid))

    def work(guard):
        with guard.run("refund", key=str(tmp_path)):
            pay()
        return len(paid)

    assert work(billing) == 1
    billing.shutdown()
    support.shutdown()
    assert (work(billing), work(support)) == (1, 2)


def test_the_testing_helpers_reach_a_guard_that_was_made_before(make):
    billing, of_billing = make("billing", budget=reknit.Budget(steps=1))
    refund = billing.run("refund")(lambda calls: [look_up() for _ in range(calls)])
    with reknit.testing.cure("break_circuit", tool="look_up"):
        assert refund(1) == ["cached"]
    with reknit.testing.off():
        assert refund(2) == ["fresh", "fresh"]
    assert billing.flush(30)
    assert not of_billing.spans()


def test_a_log_record_goes_only_to_the_guard_whose_run_it_is_in(make):
    billing, of_billing = make("billing", logs="WARNING")
    support, of_support = make("support", logs="WARNING")
    with billing.run("refund"):
        logging.getLogger("shop").warning("card declined")
    with support.run("answer"):
        logging.getLogger("shop").warning("no such page")
    assert reknit.flush(30)
    for supervisor, own in ((of_billing, "card declined"), (of_support, "no such page")):
        assert {log.body.string_value for log in supervisor.logs} & {"card declined", "no such page"} == {own}


def test_a_fork_and_an_exit_handle_every_guard(python, supervisor):
    python("""
        import os, reknit
        guards = {name: reknit.Guard(service=name) for name in ("billing", "support")}
        def work(who):
            for name, guard in guards.items():
                with guard.run(f"{who} {name}"):
                    pass
        work("parent")
        if (child := os.fork()) == 0:
            work("child")
            raise SystemExit
        os.waitpid(child, 0)
    """)
    assert sorted(span.name for span in supervisor.spans("run")) == [
        "child billing",
        "child support",
        "parent billing",
        "parent support",
    ]
    assert len({pull.agent for pull in supervisor.pulls if pull.leaving}) == 4


def test_a_detached_run_neither_reads_nor_sets_the_context(guarded):
    spans = []
    guard = state.GuardState(state.Settings(budget=reknit.Budget(steps=1)))
    guard.emit = spans.append
    with reknit.run("unrelated"):
        before = dict(copy_context())
        block = Block("request", guard=guard)
        frame = block.open_detached()
        call = gate.begin("search", {}, frame=frame)
        assert dict(copy_context()) == before
        call.end("found")
        with pytest.raises(reknit.BudgetExceeded):
            gate.begin("search", {"page": 2}, frame=frame)
        with pytest.raises(reknit.BudgetExceeded):
            block.close()
    assert [span.parent_id for span in spans] == [frame.span.span_id, frame.span.span_id, None]
    assert guarded.flushed("tool") == []


def test_flush_reports_starts_and_leaves_the_guard_running(make):
    billing, of_billing = make("billing", (circuit(),))
    for count in (1, 2):
        with billing.run("refund") as run:
            pass
        assert billing.flush(30)
        assert len(of_billing.spans("run")) == count
        assert run.id in [start.run_id for pull in of_billing.pulls for start in pull.starts]


def test_flush_says_when_it_could_not_send(make, monkeypatch):
    billing, _ = make("billing")
    monkeypatch.delenv("REKNIT_AGENT_TOKEN")
    with billing.run("refund"):
        pass
    assert not billing.flush(30)


def test_a_lease_for_an_unknown_cure_is_not_claimed(make):
    unknown = Lease(id="new", cure="from_a_later_release", seconds_left=600)
    billing, of_billing = make("billing", (unknown, circuit()))
    with billing.run("refund"):
        pass
    assert billing.flush(30)
    assert of_billing.spans("run")[0].attributes[names.TREATED] == "open"
    assert {id for pull in of_billing.pulls for id in pull.applied} == {"open"}
    assert {id for pull in of_billing.pulls for start in pull.starts for id in start.holdouts} == {"open"}
    assert {pull.cures for pull in of_billing.pulls} == {cures_applied_by("guard")}


def test_a_pull_that_lists_no_cures_has_those_of_the_first_release():
    pull = msgspec.json.decode(b'{"agent": "a", "service": "s", "environment": "e"}', type=Pull)
    assert pull.cures == UNLISTED_CURES


def test_a_run_shows_only_what_the_manual_documents():
    with reknit.run("answer") as run:
        assert type(run) is reknit.Run
        assert {name for name in dir(run) if not name.startswith("_")} == {"id", "score", "fail", "set"}
    assert len(reknit.__all__) < 25
