import asyncio
import contextlib
from typing import Annotated, TypedDict

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    ToolRetryMiddleware,
)
from langchain.tools import ToolRuntime
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command, RetryPolicy, interrupt

import reknit
from reknit.protocol import graph_names, names
from tests.frameworks.drivers import QUESTION, chat
from tests.frameworks.scripted import INPUT, OUTPUT, call, results
from tests.guard.fakes import lease, reply

THREAD = {"configurable": {"thread_id": "t1"}}


class Count(TypedDict):
    n: int


@tool
def search(query: str) -> str:
    """Search the manual."""
    return f"Nothing on {query}."


def line(*nodes, **options):
    builder = StateGraph(Count).add_sequence(nodes)
    return builder.add_edge(START, nodes[0][0]).compile(**options)


def think(state):
    chat().invoke("Think.")
    return {"n": state["n"] + 1}


def invoke(graph, given, config=None, way="sync"):
    return graph.invoke(given, config) if way == "sync" else asyncio.run(graph.ainvoke(given, config))


both_ways = pytest.mark.parametrize("way", ["sync", "async"])


@both_ways
def test_a_run_and_its_nodes_name_their_checkpoints(guarded, model, way):
    graph = line(("plan", think), ("write", think), checkpointer=InMemorySaver(), name="writer")
    for _ in range(2):
        invoke(graph, {"n": 0}, THREAD, way)
    saved = list(graph.get_state_history(THREAD))[::-1]
    ids = [state.config["configurable"]["checkpoint_id"] for state in saved]
    runs = guarded.flushed("run")
    assert [(run.name, run[graph_names.THREAD], run[names.SESSION]) for run in runs] == [("writer", "t1", "t1")] * 2
    ends = [(run[graph_names.FIRST_CHECKPOINT], run[graph_names.LAST_CHECKPOINT]) for run in runs]
    assert ends == [(ids[0], ids[3]), (ids[4], ids[7])]
    assert len(guarded.spans("step")) == 4
    for node, asked in zip(guarded.spans("step"), guarded.spans("model"), strict=True):
        at = ids.index(node[graph_names.CHECKPOINT])
        assert [(one.name, one.id) for one in saved[at].tasks] == [(node[graph_names.NODE], node[graph_names.TASK])]
        assert (node[graph_names.STEP], node[graph_names.NAMESPACE]) == (saved[at + 1].metadata["step"], "")
        assert (node.id, node[graph_names.NODE_COST]) == (asked.parent, asked[names.COST])


def test_a_subgraph_is_a_step_whose_agent_is_its_node(guarded, model):
    saver = InMemorySaver()
    graph = line(
        ("research", line(("read", think), ("note", think))), ("write", think), checkpointer=saver, name="boss"
    )
    with reknit.run("report"):
        graph.invoke({"n": 0}, THREAD)
    (run,) = guarded.flushed("run")
    assert run[graph_names.LAST_CHECKPOINT] == graph.get_state(THREAD).config["configurable"]["checkpoint_id"]
    assert [span[names.AGENT] for span in guarded.spans("model")] == ["research", "research", "boss"]
    nodes = {span.name: span for span in guarded.spans("step")}
    assert nodes["research"][graph_names.NODE_TOKENS] == 2 * (INPUT + OUTPUT)
    place = {
        "checkpoint_ns": nodes["note"][graph_names.NAMESPACE],
        "checkpoint_id": nodes["note"][graph_names.CHECKPOINT],
    }
    assert saver.get_tuple({"configurable": {"thread_id": "t1", **place}}).checkpoint["channel_values"]["n"] == 1


def test_the_functional_api_is_a_run_too(guarded, model):
    @task
    def draft(n):
        return think({"n": n})["n"]

    @entrypoint()
    def essay(count):
        return [one.result() for one in [draft(n) for n in range(count)]]

    assert essay.invoke(2) == [1, 2]
    (run,) = guarded.flushed("run")
    assert (run.name, run[names.RUN_MODEL_CALLS]) == ("essay", 2)
    assert sorted(span.name for span in guarded.spans("step")) == ["draft", "draft", "essay"]


@both_ways
def test_twenty_interrupts_are_no_failures(guarded, model, way):
    @tool
    def refund(order: int) -> str:
        """Refund an order."""
        return interrupt("May I?")

    model.script(*[[call("refund", order=order)] for order in range(20)])
    agent = create_agent(chat(), [refund], checkpointer=InMemorySaver())
    state = invoke(agent, QUESTION, THREAD, way)
    while "__interrupt__" in state:
        state = invoke(agent, Command(resume="Refunded."), THREAD, way)
    assert not any(span.failed for span in guarded.flushed())
    runs = guarded.spans("run")
    assert [graph_names.INTERRUPTED in run for run in runs] == [True] * 20 + [False]
    assert runs[1][graph_names.FIRST_CHECKPOINT] == runs[0][graph_names.LAST_CHECKPOINT]
    assert [span.attributes.get(names.BLAMELESS) for span in guarded.spans("tool")] == ["interrupt", None] * 20


def test_a_session_budget_holds_across_the_invocations_of_a_thread(supervisor, model):
    reknit.init(service="support", session_budget=reknit.Budget(steps=2))
    agent = create_agent(chat(), checkpointer=InMemorySaver())
    agent.batch([QUESTION] * 2, THREAD)
    with pytest.raises(reknit.BudgetExceeded, match="the session"):
        agent.invoke(QUESTION, THREAD)
    agent.invoke(QUESTION, {"configurable": {"thread_id": "t2"}})


@both_ways
@pytest.mark.parametrize("steps", [1, 3])
def test_a_stop_leaves_a_result_for_each_of_four_parallel_calls(supervisor, model, way, steps):
    reknit.init(service="support", budget=reknit.Budget(steps=steps))
    model.script([call("search", query=word) for word in "abcd"])
    middleware = [ToolRetryMiddleware(initial_delay=600), HumanInTheLoopMiddleware({})]
    agent = create_agent(chat(), [search], middleware=middleware, checkpointer=InMemorySaver())
    with pytest.raises(reknit.BudgetExceeded):
        invoke(agent, QUESTION, {**THREAD, "max_concurrency": 1}, way)
    _, asked, *answers = agent.get_state(THREAD).values["messages"]
    assert [answer.tool_call_id for answer in answers] == [one["id"] for one in asked.tool_calls]
    assert [answer.status for answer in answers].count("success") == steps - 1
    assert invoke(agent, None, THREAD, way)["messages"][-1].text == "Done."  # a new run, with a new budget


@both_ways
def test_a_stop_passes_retry_and_fallback_middleware_at_once(supervisor, model, way):
    reknit.init(service="support", budget=reknit.Budget(steps=2))
    model.script([call("search", query="returns")])
    unseen = GenericFakeChatModel(messages=iter(["From a client that the guard does not cover."]))
    middleware = [ModelRetryMiddleware(initial_delay=600, max_delay=600), ModelFallbackMiddleware(chat("o3"), unseen)]
    agent = create_agent(chat(), [search], middleware=middleware, checkpointer=InMemorySaver())
    with pytest.raises(reknit.BudgetExceeded):
        invoke(agent, QUESTION, THREAD, way)
    assert [message.type for message in agent.get_state(THREAD).values["messages"]] == ["human", "ai", "tool"]
    assert [span.failed for span in supervisor.flushed("model")] == [False, True]


def test_middleware_still_retries_real_failures_and_each_attempt_links_to_the_last(guarded, model):
    model.decide = lambda request: "Done." if request["model"] == "o3" else reply({"error": {}}, 500)
    middleware = [ModelFallbackMiddleware(chat("o3")), ModelRetryMiddleware(initial_delay=0, on_failure="error")]
    assert create_agent(chat(), middleware=middleware).invoke(QUESTION)["messages"][-1].text == "Done."
    first, second, third, other = guarded.flushed("model")
    assert [span.raw.links[0].span_id.hex() for span in (second, third)] == [first.id, second.id]
    assert not other.failed


def test_a_node_is_not_retried_for_a_stop(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=0))
    builder = StateGraph(Count).add_node(think, retry_policy=RetryPolicy(initial_interval=0))
    with pytest.raises(reknit.BudgetExceeded):
        builder.add_edge(START, "think").compile().invoke({"n": 0})
    assert len(supervisor.flushed("model")) == 1


def test_a_cycle_that_swallows_errors_ends_at_the_stop(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=2))

    def stubborn(state):
        with contextlib.suppress(Exception):
            return think(state)

    graph = StateGraph(Count).add_node(stubborn).add_edge(START, "stubborn").add_edge("stubborn", "stubborn").compile()
    with pytest.raises(reknit.BudgetExceeded):
        graph.invoke({"n": 0})
    assert len(supervisor.flushed("step")) == 3


def test_an_open_circuit_is_told_through_a_tool_node_of_your_own_but_raised_to_code(guarded, model):
    def tools(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(search.invoke(one["args"]), tool_call_id=one["id"]) for one in calls]}

    guarded.grant(lease("break_circuit", target_kind="tool", target="search"))
    model.script([call("search", query="returns")])
    builder = StateGraph(MessagesState).add_node(tools).add_edge(START, "ask").add_edge("tools", "ask")
    builder.add_node("ask", lambda state: {"messages": [chat().invoke(state["messages"])]})
    builder.add_conditional_edges("ask", tools_condition).compile().invoke(QUESTION)
    assert "unavailable" in results(model.requests[-1])[0]
    with pytest.raises(reknit.CircuitOpen):
        search.invoke("returns")


def test_injected_arguments_and_new_ids_hide_no_loop(supervisor, model):
    @tool
    def note(text: str, runtime: ToolRuntime, id: Annotated[str, InjectedToolCallId]) -> Command:
        """Take a note."""
        return Command(update={"messages": [ToolMessage("Noted.", tool_call_id=id)]})

    reknit.init(service="support", stop_loops=True, capture_content=True)
    model.decide = lambda request: [call("note", text="Again.")]
    with pytest.raises(reknit.LoopDetected):
        create_agent(chat(), [note]).invoke(QUESTION, {"recursion_limit": 40})
    assert {span["gen_ai.tool.call.arguments"] for span in supervisor.flushed("tool")} == {'{"text":"Again."}'}


def test_a_fallback_gets_the_runtime_if_it_asks(supervisor, model):
    @tool
    def whoami(detail: str, runtime: ToolRuntime) -> str:
        """Name the user."""

    supervisor.leases = (lease("break_circuit", target_kind="tool", target="whoami"),)
    model.script([call("whoami", detail="name")])
    for fallback in (lambda detail: detail, lambda detail, runtime: runtime.context["user"]):
        reknit.init(service="support", tools={"whoami": {"fallback": fallback}})
        supervisor.grant(*supervisor.leases)
        create_agent(chat(), [whoami]).invoke(QUESTION, context={"user": "u1"})
    assert [results(request) for request in model.requests[1::2]] == [["name"], ["u1"]]


def test_an_error_that_the_tool_handles_is_still_a_failure(guarded):
    @tool
    def fetch(url: str) -> str:
        """Fetch a page."""
        raise ToolException("Not found.")

    fetch.handle_tool_error = True
    assert fetch.invoke("page") == "Not found."
    assert [span.failed for span in guarded.flushed("tool")] == [True]


def test_the_reader_of_a_stream_is_outside_the_run_and_may_leave_early(guarded, model):
    for _ in line(("plan", think), ("write", think)).stream({"n": 0}):
        search.invoke("returns")
        break
    (run,) = guarded.flushed("run")
    assert (run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS], run.failed) == (1, 0, False)


def test_a_stream_that_fastapi_reads_from_several_threads_is_one_run(guarded, model):
    graph, app = line(("plan", think), ("write", think)), FastAPI()
    app.get("/")(lambda: StreamingResponse(next(iter(update)) for update in graph.stream({"n": 0})))
    assert TestClient(app).get("/").text == "planwrite"
    assert [run[names.RUN_MODEL_CALLS] for run in guarded.flushed("run")] == [2]


def test_events_stream_from_one_run(guarded, model):
    async def kinds():
        return {one["event"] async for one in create_agent(chat(), [search]).astream_events(QUESTION)}

    model.script([call("search", query="returns")])
    assert {"on_tool_end", "on_chat_model_stream"} <= asyncio.run(kinds())
    assert [(run[names.RUN_INPUT_TOKENS], run[names.RUN_TOOL_CALLS]) for run in guarded.flushed("run")] == [
        (2 * INPUT, 1)
    ]
