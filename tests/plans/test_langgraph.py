import asyncio
import operator
import sqlite3
import time
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

import reknit
from reknit import PlanViolation, Step
from reknit.integrations.langgraph.journal import thread_writes
from reknit.protocol import names, plan_names
from testkit.helpers import eventually
from tests.plans.travel import named, plan

THREAD = {"configurable": {"thread_id": "trip-1"}}
REQUEST = {"messages": [{"role": "user", "content": "Book it."}]}


class Scripted(BaseChatModel):
    """It holds a seat, then books the dear flight unless the run has been rolled back."""

    first_price: int = 1200
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        last = messages[-1].name if isinstance(messages[-1], ToolMessage) else None
        calls = {
            None: [("hold", {"what": "seat"})],
            "hold": [
                ("hold", {"what": "meal"}),
                ("book_flight", {"price": 320 if reknit.violations() else self.first_price}),
            ],
        }.get(last, [])
        if len(messages) > 2 and sum(isinstance(one, ToolMessage) for one in messages[-2:]) == 2:
            calls = []
        asked = [{"name": name, "args": arguments, "id": uuid4().hex} for name, arguments in calls]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if asked else "Done.", tool_calls=asked))])


@pytest.fixture
def log():
    return []


@pytest.fixture
def agent(log, tmp_path):
    """Each is built afresh on the same file, as in another process."""

    @tool
    @reknit.tool(compensate=lambda what: log.append(f"release {what}"))
    def hold(what: str):
        """Hold something."""
        log.append(f"hold {what}")
        return "held"

    @tool
    def book_flight(price: int):
        """Book a flight."""
        log.append(f"book {price}")
        return "booked"

    def build(saver=None, **model):
        saver = saver or SqliteSaver(sqlite3.connect(tmp_path / "graph.db", check_same_thread=False))
        return create_agent(Scripted(**model), [hold, book_flight], checkpointer=saver)

    return build


def trip(**options):
    return reknit.run("book", plan=plan(Step("hold", times=4), **options))


def invoke(graph, given, **options):
    with trip(**options):
        return graph.invoke(given, THREAD)


def booked(log):
    return [line for line in log if line.startswith("book")]


def standing(log):
    return {what: log.count(f"hold {what}") - log.count(f"release {what}") for what in ("seat", "meal")}


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_a_graph_is_rolled_back_to_before_the_models_turn(spans, agent, log, saver):
    graph = agent(saver)
    result = invoke(graph, REQUEST)
    assert (booked(log), standing(log), log.count("hold seat")) == (["book 320"], {"seat": 1, "meal": 1}, 1)
    assert [call["args"].get("price") for call in result["messages"][3].tool_calls] == [None, 320]
    assert graph.get_state(THREAD).values == result
    assert named(spans, "book")[0][plan_names.RECOVERED] is True
    assert named(spans, plan_names.CHECKPOINT_RESTORED)[0][plan_names.CHECKPOINT_LABEL] == "before model"
    assert thread_writes(graph.checkpointer, "trip-1")[0].result == "held"


@pytest.mark.parametrize(("answer", "flight"), [(True, "book 1200"), (False, "book 320"), ("Reject", "book 320")])
def test_an_interrupt_asks_and_another_process_resumes(spans, agent, log, answer, flight):
    (paused,) = invoke(agent(), REQUEST, ask=True)["__interrupt__"]
    assert (paused.value["arguments"], booked(log)) == ({"price": 1200}, [])
    assert names.RUN_DRIFTED not in named(spans, "book")[0]
    assert invoke(agent(), None, ask=True)["__interrupt__"][0].id == paused.id
    resume = {paused.id: answer} if answer is False else answer
    assert invoke(agent(), Command(resume=resume), ask=True)["messages"][-1].content == "Done."
    assert (booked(log), standing(log)) == ([flight], {"seat": 1, "meal": 1})
    assert named(spans, "book")[-1][names.RUN_DRIFTED] is False


def test_the_answer_may_come_through_the_supervisor_and_then_comes_first(connected, agent, log):
    invoke(agent(), REQUEST, ask=True)
    connected.answer("reject")
    invoke(agent(), Command(resume=True), ask=True)
    assert booked(log) == ["book 320"]


def test_an_answer_after_the_timeout_is_too_late(spans, agent, log, monkeypatch):
    invoke(agent(), REQUEST, ask=True)
    monkeypatch.setattr("reknit.guard.plans.approvals.time.time", lambda: 2.0**33)
    invoke(agent(), Command(resume=True), ask=True)
    assert booked(log) == ["book 320"]


def test_counts_live_with_the_thread_until_it_is_deleted(spans, agent, log):
    invoke(agent(first_price=300), REQUEST)
    with pytest.raises(PlanViolation, match="allows one call, which is used"):
        invoke(agent(first_price=300), REQUEST, replans=0)
    assert booked(log) == ["book 300"]
    agent().checkpointer.delete_thread("trip-1")
    invoke(agent(first_price=300), REQUEST)
    assert booked(log) == ["book 300"] * 2


def test_spend_lives_with_the_thread(spans, agent, log):
    def within_budget(given):
        with reknit.run("book", plan=plan(Step("hold", times=4), ask=True), budget=reknit.Budget(steps=3)):
            return agent().invoke(given, THREAD)

    within_budget(REQUEST)
    with pytest.raises(reknit.BudgetExceeded):
        within_budget(Command(resume=True))
    assert booked(log) == []


def test_async_graphs_on_an_async_checkpointer(spans, agent, log, tmp_path):
    async def process(given):
        async with AsyncSqliteSaver.from_conn_string(str(tmp_path / "async.db")) as saver, trip(ask=True):
            return await agent(saver).ainvoke(given, THREAD)

    assert "__interrupt__" in asyncio.run(process(REQUEST))
    assert asyncio.run(process(Command(resume=False)))["messages"][-1].content == "Done."
    assert (booked(log), standing(log)) == (["book 320"], {"seat": 1, "meal": 1})


def as_subgraph(inner):
    return StateGraph(MessagesState).add_node("booker", inner).set_entry_point("booker").compile(InMemorySaver())


def as_function(inner):
    @entrypoint(checkpointer=InMemorySaver())
    def work(request):
        return task(lambda: inner.invoke(request), name="booker")().result()

    return work


@pytest.mark.parametrize("outer", [as_subgraph, as_function])
@pytest.mark.parametrize(("answer", "flight"), [(True, "book 1200"), (False, "book 320")])
def test_a_violation_deep_inside_a_graph(spans, agent, log, outer, answer, flight):
    inner = agent()
    inner.checkpointer = None
    graph = outer(inner)
    assert "__interrupt__" in invoke(graph, REQUEST, ask=True)
    assert invoke(graph, Command(resume=answer), ask=True)["messages"][-1].content == "Done."
    assert (booked(log), standing(log)) == ([flight], {"seat": 1, "meal": 1})


def test_the_graphs_own_interrupts_keep_their_answers(spans, travel):
    def node(state):
        travel.book(1200)
        return {"messages": [AIMessage(str(interrupt("Window or aisle?")))]}

    graph = StateGraph(MessagesState).add_node(node).set_entry_point("node").compile(InMemorySaver())
    invoke(graph, REQUEST, ask=True)
    assert invoke(graph, Command(resume=True), ask=True)["__interrupt__"][0].value == "Window or aisle?"
    assert invoke(graph, Command(resume="no"), ask=True)["messages"][-1].content == "no"
    assert travel.log == ["book 1200"]  # though its node ran three times


class Visited(TypedDict):
    visited: Annotated[list[str], operator.add]


def graph_of(edges, saver=None, **work):
    def node(name):
        return lambda state: (work[name](), {"visited": [name]})[1]

    builder = StateGraph(Visited)
    for name in work:
        builder.add_node(name, node(name))
    for edge in edges:
        builder.add_edge(*edge)
    return builder.compile(saver or InMemorySaver())


SIDE_BY_SIDE = [(START, "one"), (START, "other")]


def test_a_rejected_call_is_not_made_though_it_has_come_within_the_plan(spans, travel):
    def run(given):
        steps = [Step("hold"), Step("book_flight", after="hold")]
        with reknit.run("book", plan=reknit.Plan("Hold, then book", steps, ask=True, replans=0)):
            return graph.invoke(given, THREAD)

    def hold_once_asked():
        eventually(lambda: named(spans, plan_names.APPROVAL))
        travel.hold("seat")

    graph = graph_of(SIDE_BY_SIDE, one=lambda: travel.book(320), other=hold_once_asked)
    assert "__interrupt__" in run({"visited": []})
    with pytest.raises(PlanViolation, match=r"must wait until hold.*A person rejected it"):
        run(Command(resume=False))
    assert travel.log == ["hold seat"]


def test_an_approval_after_the_step_was_used_up_is_asked_for_again(spans, travel):
    def book_once_asked():
        eventually(lambda: named(spans, plan_names.APPROVAL))
        travel.book(320)

    graph = graph_of(SIDE_BY_SIDE, one=lambda: travel.book(1200), other=book_once_asked)
    invoke(graph, {"visited": []}, ask=True)
    (again,) = invoke(graph, Command(resume=True), ask=True)["__interrupt__"]
    assert ("which is used" in again.value["explanation"], travel.log) == (True, ["book 320"])
    invoke(graph, Command(resume=True), ask=True)
    assert (travel.log, named(spans, "book")[-1][names.RUN_DRIFTED]) == (["book 320", "book 1200"], False)


def test_a_yes_that_may_be_for_the_graphs_own_question_approves_nothing(spans, travel):
    graph = graph_of(SIDE_BY_SIDE, one=lambda: travel.book(1200), other=lambda: interrupt("A window seat?"))
    invoke(graph, {"visited": []}, ask=True)
    with pytest.raises(ValueError, match="several questions wait"):
        invoke(graph, Command(resume=True), ask=True)
    assert travel.log == []


def test_a_graph_has_not_recovered_until_it_has_ended(spans, travel):
    def book():
        travel.book(interrupt("At what price?") if reknit.violations() else 1200)

    graph = graph_of([(START, "pay")], pay=book)
    invoke(graph, {"visited": []})
    invoke(graph, Command(resume=320))
    assert [run.get(plan_names.RECOVERED) for run in named(spans, "book")] == [None, True]


def test_a_join_still_waits_for_its_long_branch_after_a_rollback(spans, travel):
    class Slow(InMemorySaver):
        def put(self, *args):
            time.sleep(0.05)  # long enough for a graph that did not wait to add to the join
            return super().put(*args)

    edges = [(START, "short"), (START, "a"), ("a", "b"), ("b", "c"), (["short", "c"], "join"), ("c", "book")]
    work = dict.fromkeys(("short", "a", "b", "c", "join"), dict)
    graph = graph_of(edges, Slow(), **work, book=lambda: travel.book(320 if reknit.violations() else 1200))
    with trip():
        result = graph.invoke({"visited": []}, THREAD, durability="async")
    assert result["visited"] == ["a", "short", "b", "c", "book", "join"]
