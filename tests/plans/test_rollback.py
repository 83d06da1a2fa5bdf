import asyncio
import contextvars
import stat
from contextlib import suppress
from dataclasses import dataclass

import openai
import pytest

import reknit
from reknit import PlanViolation, Step
from reknit.guard.plans.files import recorded_checkpoints, recorded_writes
from reknit.protocol import names, plan_names
from reknit.protocol.roles import home
from tests.guard.fakes import Provider
from tests.plans.travel import named, plan

HOLDS = Step("hold", times=3)


def choice():
    return 320 if reknit.violations() else 1200


def test_writes_since_the_checkpoint_are_undone_in_reverse_and_the_run_recovers(spans, travel):
    @reknit.run("book", plan=plan(HOLDS))
    def book():
        if (state := reknit.restore()) is None:
            travel.hold("visa")
            reknit.checkpoint("searched", state := {"fares": travel.search()})
        travel.hold("seat")
        reknit.checkpoint("chosen", {"fares": [1200]}, safe=False)
        travel.hold("car")
        return travel.book(min(state["fares"]) if reknit.violations() else 1200)

    assert book() == {"price": 320}
    assert travel.log == [
        *("hold visa", "hold seat", "hold car", "release car", "release seat"),
        *("hold seat", "hold car", "book 320"),
    ]
    (run,) = named(spans, "book")
    assert (run[names.RUN_DRIFTED], run[plan_names.RECOVERED], names.RUN_STOPPED in run) == (False, True, False)
    (restored,), created = named(spans, plan_names.CHECKPOINT_RESTORED), named(spans, plan_names.CHECKPOINT_CREATED)
    assert restored[plan_names.CHECKPOINT_ID] == created[0][plan_names.CHECKPOINT_ID]
    assert (restored[plan_names.CHECKPOINT_LABEL], restored[plan_names.STEP]) == ("searched", "hold")
    assert len({span.trace_id for span in spans}) == 1
    assert stat.S_IMODE((home() / "journals/journals.db").stat().st_mode) == 0o600


def test_code_that_starts_over_repeats_no_write_from_before_the_checkpoint(spans, travel):
    @reknit.run("book", plan=plan(Step("email")))
    def book():
        assert travel.email("ann") == "sent"
        reknit.checkpoint("told")
        with suppress(PlanViolation):  # as frameworks do
            travel.book(choice())

    book()
    assert travel.log == ["email ann", "book 320"]


def test_replans_are_bounded(spans, travel):
    tries = []

    @reknit.run("book", plan=plan(replans=2))
    def book():
        tries.append(len(reknit.violations()))
        travel.book(1200)

    with pytest.raises(PlanViolation):
        book()
    (run,) = named(spans, "book")
    assert (tries, run[names.RUN_DRIFTED], run[plan_names.RECOVERED]) == ([0, 1, 2], True, False)


def test_a_run_that_fails_after_its_rollback_has_not_recovered(spans, travel):
    @reknit.run("book", plan=plan())
    def book():
        travel.book(choice(), KeyError())

    with pytest.raises(KeyError):
        book()
    assert named(spans, "book")[0][plan_names.RECOVERED] is False


@pytest.mark.parametrize(
    ("stray", "then", "recovered"),
    [
        ("book", [], False),
        ("book", ["hold"], False),
        ("book", ["hold", "book"], True),
        ("book", ["email"], True),  # another way
        ("unplanned", [], False),
        ("unplanned", ["hold"], True),
    ],
)
def test_an_agent_that_gives_up_after_its_rollback_has_not_recovered(spans, travel, stray, then, recovered):
    tools = {"hold": travel.hold, "book": travel.book, "email": travel.email, "unplanned": reknit.tool(abs)}

    @reknit.run("book", plan=plan(HOLDS, Step("email")))
    def book():
        for name in then if reknit.violations() else ["hold", stray]:
            tools[name](choice())
        return "Sorry."

    assert book() == "Sorry."
    (run,) = named(spans, "book")
    assert (run[plan_names.RECOVERED], run[names.RUN_DRIFTED]) == (recovered, not recovered)


def test_a_run_whose_write_may_not_have_happened_has_not_recovered(spans, travel):
    @reknit.run("book", plan=plan())
    def book():
        with suppress(TimeoutError):
            travel.book(choice(), TimeoutError())

    book()
    assert named(spans, "book")[0][plan_names.RECOVERED] is False


@pytest.mark.parametrize("key", [None, str])
def test_only_what_a_later_run_can_use_stays_on_disk(spans, travel, key):
    @reknit.run("book", plan=plan(HOLDS), key=key)
    def book(trip):
        if reknit.restore() is None:
            reknit.checkpoint("first", "old")
            travel.hold("visa")
            reknit.checkpoint("second", "new")
        travel.hold("seat")
        travel.book(choice())

    book("trip-1")
    run_id = named(spans, "book")[0][names.RUN_ID]
    made, restored = recorded_checkpoints(run_id)
    assert [bytes(saved.state) for saved in made] == [b"null", b'"new"' if key else b"null"]
    assert restored == [made[1].id]
    assert [write.state for write in recorded_writes(run_id)][:2] == (["succeeded", "undone"] if key else [])


@pytest.mark.parametrize("keyed", ["outer", "inner"])
def test_a_write_that_another_run_would_replay_is_not_undone(spans, travel, keyed):
    options = {"outer": {"plan": plan(HOLDS)}, "inner": {"plan": plan(HOLDS)}} | {keyed: {"key": lambda: "trip-1"}}

    @reknit.run("inner", **options["inner"])
    def inner():
        travel.hold("seat")
        travel.book(choice())

    with pytest.raises(PlanViolation, match="Give the plan and the key to one run"):
        reknit.run("outer", **options["outer"])(inner)()
    assert travel.log == ["hold seat"]


def test_a_run_inside_a_keyed_one_replans_if_nothing_needs_undoing(spans, travel):
    with reknit.run("outer", key="trip-1"):
        reknit.run("book", plan=plan())(lambda: travel.book(choice()))()
    assert travel.log == ["book 320"]


def test_a_write_with_no_compensation_blocks_the_rollback_before_anything_is_undone(spans, travel):
    @reknit.run("book", plan=plan(HOLDS, Step("email")))
    def book():
        travel.email("ann")
        travel.hold("seat")
        travel.book(choice())

    with pytest.raises(PlanViolation, match="undo email, which has no compensation"):
        book()
    assert travel.log == ["email ann", "hold seat"]


def test_a_compensation_that_fails_stops_the_run(spans, travel):
    hold = reknit.tool(name="hold", compensate=lambda: 1 / 0)(lambda: None)

    @reknit.run("book", plan=plan(HOLDS))
    def book():
        hold()
        travel.book(choice())

    with pytest.raises(PlanViolation, match="may still stand"):
        book()
    assert travel.log == []


def test_the_model_is_told_why_and_money_stays_spent(spans, travel):
    provider = Provider()
    client = openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0)

    @reknit.run("book", plan=plan(replans=4), budget=reknit.Budget(tokens=2200))
    def book():
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "Pick."}], max_tokens=9)
        travel.book(1200)

    with pytest.raises(reknit.BudgetExceeded):
        book()
    provider.close()
    first, second = (request["messages"] for request in provider.requests)
    assert len(first) == 1
    assert "requires args.price <= 400" in second[-1]["content"]


def test_a_straggler_from_the_abandoned_attempt_makes_no_call(spans, travel):
    contexts = []

    @reknit.run("book", plan=plan(HOLDS))
    def book():
        contexts.append(contextvars.copy_context())
        travel.book(choice())
        with pytest.raises(PlanViolation):
            contexts[0].run(travel.hold, "late")

    book()
    assert travel.log == ["book 320"]


def test_async_runs_wait_for_calls_under_way_and_await_compensations(spans):
    log = []

    async def release(what, receipt):
        log.append(f"release {what} {receipt}")

    @reknit.tool(compensate=release)
    async def hold(what):
        await asyncio.sleep(0.05)
        log.append(f"hold {what}")
        return 7

    @reknit.tool
    async def book_flight(price):
        log.append(f"book {price}")

    @reknit.run("book", plan=plan(HOLDS), key=lambda trip: trip)
    async def book(trip):
        await asyncio.gather(hold("seat"), book_flight(choice()))

    asyncio.run(book("trip-1"))
    assert log == ["hold seat", "release seat 7", "book 320", "hold seat"]


def test_a_key_carries_checkpoints_counts_and_spend_to_the_next_run(spans, travel):
    @dataclass
    class State:
        fares: list[int]

    def trip(key):
        return reknit.run("book", plan=plan(), key=key, budget=reknit.Budget(steps=3))

    with trip("a"):
        reknit.checkpoint("searched", State([320]))
        travel.book(320)
        with pytest.raises(PlanViolation, match="same key is under way"):
            contextvars.Context().run(trip("a").__enter__)
    with pytest.raises(PlanViolation, match="which is used"), trip("a"):
        assert reknit.restore(State) == State([320])
        assert travel.book(320) == {"price": 320}
        travel.book(321)
    with pytest.raises(reknit.BudgetExceeded), trip("a"):
        travel.search()
    with trip("b"):
        assert reknit.restore() is None
    assert travel.log == ["book 320"]


def test_a_write_that_cannot_be_journalled_is_not_made(spans, travel, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path / "file"))
    with pytest.raises(PlanViolation, match="journal cannot be written"), reknit.run("book", key=1):
        travel.book(320)
    with reknit.run("book", plan=plan()):  # with no key, nothing depends on the disk
        reknit.checkpoint("searched", 1)
        assert reknit.restore() == 1
    assert travel.log == []


def test_misuse_is_named(spans):
    with pytest.raises(RuntimeError, match="has a plan or a key"):
        reknit.checkpoint("searched")
    with reknit.run("book", plan=plan()), pytest.raises(TypeError, match="what JSON can"):
        reknit.checkpoint("searched", {"client": object()})
    with pytest.raises(TypeError, match="every call would share this key"):
        reknit.run("book", key="one")(print)


def test_a_write_whose_result_only_looks_like_an_error_is_still_undone(spans):
    undone = []

    @reknit.tool(compensate=lambda: undone.append("hold"))
    def hold():
        return "Error: no confirmation came"

    @reknit.tool
    def stray():
        pass

    @reknit.run("book", plan=reknit.Plan(goal="Hold a seat", steps=[HOLDS]))
    def book():
        if not reknit.violations():
            reknit.checkpoint("start", {})
            hold()
            stray()

    book()
    assert undone == ["hold"]
