import asyncio
import sqlite3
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
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt

import reknit
from reknit import PlanViolation, Step
from reknit.core import names, plan_names
from reknit.integrations.langgraph_journal import thread_writes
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
    monkeypatch.setattr("reknit.guard.plans.people.time.time", lambda: 2.0**33)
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
