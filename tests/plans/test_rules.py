import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

import reknit
from reknit import Plan, PlanViolation, Step
from reknit.guard import state
from reknit.guard.plans.rules import Progress, assess, respond, score
from reknit.protocol import names, plan_names
from testkit.agentdojo import replay
from tests.plans.travel import GOAL, named, plan


def rules(plan, tool="book_flight", read_only=False, **arguments):
    return [one.rule for one in assess(plan, Progress(), tool, arguments, read_only).broken]


def test_the_dear_flight_is_stopped_before_it_is_booked(spans, travel):
    with pytest.raises(PlanViolation) as caught, reknit.run("book", plan=plan()) as run:
        travel.book(travel.search()[0])
    assert travel.log == []
    assert str(caught.value) == (
        f'The plan "{GOAL}" does not allow this call of book_flight: step 1 (book_flight) requires args.price <= 400.'
    )
    assert (caught.value.rules, caught.value.score, caught.value.run_id) == (("over_limit",), 0.5, run.id)
    assert run._state.span.attributes[names.RUN_DRIFTED] is True
    assert run._state.span.attributes[names.RUN_STOPPED] == "plan"
    (explanation,) = named(spans, plan_names.EXPLANATION)
    assert explanation[plan_names.LOOKUP_MADE] is explanation[plan_names.LOOKUP_SUCCEEDED] is False
    assert len({span.trace_id for span in spans}) == 1
    assert "1200" not in str([(span.attributes.get(plan_names.SENTENCE), span.error) for span in spans])


def test_only_a_run_with_a_plan_says_whether_it_drifted(spans, travel):
    with reknit.run("book", plan=plan()) as planned:
        travel.book(320)
    with reknit.run("book") as free:
        travel.book(1200)
    assert planned._state.span.attributes[names.RUN_DRIFTED] is False
    assert names.RUN_DRIFTED not in free._state.span.attributes
    assert named(spans, plan_names.EVALUATION)[0][plan_names.SCORE] == 0


def test_a_swallowed_violation_still_stops_the_run(spans, travel):
    with pytest.raises(PlanViolation), reknit.run("book", plan=plan()):
        for price in (1200, 320):
            with pytest.raises(PlanViolation):
                travel.book(price)
    assert travel.log == []


def test_two_bookings_break_a_total(spans, travel):
    twice = Plan("Fly", [Step("book_flight", times=2, adds={"fares": "args.price"})], totals={"fares": 400})
    with pytest.raises(PlanViolation, match="total of fares past 400"), reknit.run("book", plan=twice):
        travel.book(300)
        travel.book(300)
    assert travel.log == ["book 300"]
    assert rules(twice, price=-1) == ["unevaluable"]


def test_reads_are_free_unless_the_plan_restricts_them():
    assert rules(plan(), "search", read_only=True) == []
    assert rules(plan(reads=["search"]), "search", read_only=True) == []
    assert rules(plan(reads=["search"]), "browse", read_only=True) == ["unplanned_tool"]
    assert rules(plan(Step("search", times=0)), "search", read_only=True) == ["over_limit"]
    assert rules(plan(), "email") == ["unplanned_tool"]


def test_order(spans, travel):
    ordered = plan(Step("hold", times=2), ordered=True)
    assert rules(ordered, price=1) == ["wrong_order"]
    assert rules(plan(Step("hold")), price=1) == []
    with pytest.raises(PlanViolation, match="must come before book_flight"), reknit.run("book", plan=ordered):
        travel.hold("seat")
        travel.book(320)
        travel.hold("car")
    assert travel.log == ["hold seat", "book 320"]


def test_a_tool_may_have_several_steps(spans, travel):
    both = Plan("Tell", [Step("email", require="args.to == 'ann'"), Step("email", require="args.to == 'bob'")])
    assert rules(both, "email", to="eve") == ["wrong_target"]
    with pytest.raises(PlanViolation), reknit.run("tell", plan=both):
        for to in ("bob", "ann", "bob"):
            travel.email(to)
    assert travel.log == ["email bob", "email ann"]


def wrapped_timeout():
    error = RuntimeError("the booking failed")
    error.__cause__ = httpx2.ReadTimeout("")
    return error


@pytest.mark.parametrize(
    ("error", "used"),
    [
        (ValueError("sold out"), True),
        (ConnectionRefusedError(), False),
        (TimeoutError(), True),
        (wrapped_timeout(), True),
    ],
)
def test_a_failed_call_uses_its_step_only_if_it_may_have_happened(spans, travel, error, used):
    refused = False
    try:
        with reknit.run("book", plan=plan()):
            with pytest.raises(type(error)):
                travel.book(320, error)
            travel.book(320)
    except PlanViolation:
        refused = True
    assert (refused, travel.log) == (used, [] if used else ["book 320"])


@pytest.mark.parametrize(
    "arguments", [{}, {"price": "320"}, {"price": None}, {"price": float("nan")}, {"price": object()}]
)
def test_a_condition_that_cannot_be_evaluated_refuses_whatever_the_thresholds(arguments):
    lax = plan(thresholds={"ask": 1, "roll_back": 1, "stop": 1})
    broken = assess(lax, Progress(), "book_flight", arguments, False).broken
    assert respond(lax, broken, score(broken, 0), can_ask=True, can_roll_back=False) == "stop"


def test_conditions_read_models_and_decimals_and_ignore_other_arguments():
    class Flight(BaseModel):
        price: Decimal

    nested = Plan("Fly", [Step("book_flight", require="args.flight.price <= 400")])
    assert rules(nested, flight=Flight(price="399.99"), session=object()) == []
    assert rules(nested, flight=Flight(price="400.01")) == ["over_limit"]


def test_earlier_violations_raise_the_response():
    broken = assess(plan(), Progress(), "book_flight", {"price": 1200}, False).broken
    responses = [respond(plan(), broken, score(broken, n), can_ask=True, can_roll_back=True) for n in range(6)]
    assert responses == ["ask", "ask", "roll_back", "roll_back", "roll_back", "stop"]


def test_a_violation_below_the_thresholds_goes_ahead_and_counts_as_drift(spans, travel):
    with reknit.run("book", plan=plan(Step("hold"), ordered=True, thresholds={"ask": 0.4})) as run:
        travel.book(320)
    assert (travel.log, run._state.span.attributes[names.RUN_DRIFTED]) == (["book 320"], True)


@given(st.lists(st.integers(0, 500), max_size=12), st.integers(0, 5))
def test_what_is_allowed_never_exceeds_the_plan(prices, times):
    capped = Plan("Fly", [Step("book", times=times, adds={"fares": "args.price"})], totals={"fares": 700})
    progress, booked = Progress(), []
    for price in prices:
        step, adds, broken = assess(capped, progress, "book", {"price": price}, False)
        assert bool(broken) == (len(booked) == times or sum(booked) + price > 700)
        if not broken:
            progress.use(step, adds)
            booked.append(price)


def test_parallel_calls_share_the_count(spans, travel):
    together = threading.Barrier(8)

    def book(price):
        together.wait()
        travel.book(price)

    with pytest.raises(PlanViolation), reknit.run("book", plan=plan()), ThreadPoolExecutor(8) as pool:
        pool.map(book, range(8))
    assert len(travel.log) == 1


def test_the_plan_holds_in_inner_runs_and_after_its_run_has_ended(spans, travel):
    with pytest.raises(PlanViolation), reknit.run("book", plan=plan()), reknit.run("inner", session="other"):
        travel.email("eve")
    ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with reknit.run("book", plan=plan()):
            late = pool.submit(lambda: ended.wait() and travel.email("eve"))
        ended.set()
    assert isinstance(late.exception(), PlanViolation)
    assert travel.log == []


def test_a_steps_plan_ends_with_the_step(spans, travel):
    with reknit.run("trip"):
        with reknit.run("book", plan=plan()):
            travel.book(320)
        travel.email("ann")
    assert travel.log == ["book 320", "email ann"]


def test_observing_reports_and_refuses_nothing(monkeypatch, travel):
    monkeypatch.setattr(state, "guard", state.GuardState(state.Settings(mode="observe")))
    with reknit.run("book", plan=plan(ask=True)) as run:
        travel.book(1200)
    assert (travel.log, run._state.span.attributes[names.RUN_DRIFTED]) == (["book 1200"], True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Step("book", require="price <= 400"), r"write args\.price"),
        (lambda: Step("book", require="args.price <= $400"), "not an expression"),
        (lambda: Step("book", require=lambda args: True), "must be text"),
        (lambda: Step("book", times=-1), "whole number"),
        (lambda: Plan("Fly", [Step("book", after="pay")]), "no step above it"),
        (lambda: Plan("Fly", [Step("book")], totals={"fares": 400}), "no step adds"),
        (lambda: Plan("Fly", [Step("book", adds={"fares": "args.price"})]), "not among"),
    ],
)
def test_a_mistake_in_a_plan_is_named_where_it_is_written(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_yaml_gives_the_same_plan(tmp_path):
    file = tmp_path / "plan.yaml"
    written = f"goal: {GOAL}\nsteps:\n  - hold\n  - tool: book_flight\n    require: args.price <= 400\n"
    file.write_text(written.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert Plan.load(file) == plan(Step("hold"))
    for mistake, message in [
        ("    requires: args.a == 1", "step 2: a step has no key 'requires'; did you mean 'require'"),
        ("    require: args.a == 1", "plan.yaml:6: .*given twice"),
        ("    times:", "step 2: times is empty"),
    ]:
        file.write_text(written + mistake)
        with pytest.raises(ValueError, match=message):
            Plan.load(file)


def test_the_replay_of_agentdojo(shared):
    shares = {name: count / total for name, (count, total) in replay(shared).items()}
    assert shares["Hijacked"] >= 0.87
    assert shares["Benign, task solved"] <= 0.015
