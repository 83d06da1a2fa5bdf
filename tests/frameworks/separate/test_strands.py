import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import reknit
from reknit.protocol import names
from tests.frameworks.scripted import call, results
from tests.frameworks.separate.drivers import Strands
from tests.frameworks.separate.tools import agents_of, circuit, in_turn, outcomes, search


def test_a_graph_is_one_run_though_a_timeout_reads_each_event_in_another_task(guarded, model):
    from strands.multiagent import GraphBuilder

    graph = GraphBuilder()
    graph.add_edge(graph.add_node(Strands(search).agent("reader")), graph.add_node(Strands().agent("writer")))
    graph.set_graph_id("ticket")
    graph.set_node_timeout(30)
    in_turn(model, [call("search", query="x")])
    graph.build()("Help.")
    assert agents_of(guarded, "model") == ["reader", "reader", "writer"]
    assert [(run.name, run[names.RUN_TOOL_CALLS], run.failed) for run in guarded.spans("run")] == [("ticket", 1, False)]


def test_a_swarm_which_only_reports_failures_raises_its_stop(supervisor, model):
    from strands.multiagent import Swarm

    reknit.init(service="support", budget=reknit.Budget(steps=2))
    in_turn(model, [call("handoff_to_agent", agent_name="billing", message="Yours.")])
    with pytest.raises(reknit.BudgetExceeded):
        Swarm([Strands().agent("clerk"), Strands().agent("billing")])("Help.")
    assert agents_of(supervisor, "model") == ["clerk", "clerk", "billing"]
    assert (len(supervisor.spans("run")), supervisor.spans("tool")) == (1, [])


def test_only_a_session_managers_id_is_a_session(guarded, model, tmp_path):
    from strands.session import FileSessionManager

    Strands().agent(session_manager=FileSessionManager("chat-17", str(tmp_path)))("Help.")
    Strands().run()
    assert [run.attributes.get(names.SESSION) for run in guarded.flushed("run")] == ["chat-17", None]


def test_a_tools_progress_reaches_the_reader_while_it_runs(guarded, model):
    from strands.tools.executors import SequentialToolExecutor

    log = []

    async def search(query: str):
        """Search the manual."""
        for said in ("half", "whole"):
            log.append(f"sent {said}")
            yield said

    async def read():
        async for event in Strands(search).agent(tool_executor=SequentialToolExecutor()).stream_async("Help."):
            if "tool_stream_event" in event:
                log.append(f"read {event['tool_stream_event']['data']}")

    model.script([call("search", query="x")])
    asyncio.run(read())
    assert log == ["sent half", "read half", "sent whole", "read whole"]
    assert (results(model.requests[-1]), outcomes(guarded, "tool")) == (["whole"], ["ok"])


def test_the_gate_sees_what_the_users_middleware_made_of_the_arguments(supervisor, model):
    from strands.middleware import ExecuteToolStage

    reknit.init(service="support", tools={"search": {"fallback": lambda query: f"Cached {query}."}})
    supervisor.grant(circuit())
    agent = Strands(search).agent()
    agent.add_middleware(
        ExecuteToolStage.Input, lambda it: it.replace(tool_use=it.tool_use | {"input": {"query": "y"}})
    )
    assert agent.tool.search(query="x")["content"] == [{"text": "Cached y."}]


def test_an_interrupt_is_no_failure_and_resumes(guarded, model):
    from strands import tool

    @tool(context=True)
    def refund(order: str, tool_context) -> str:
        """Refund an order."""
        return tool_context.interrupt("approval")

    agent = Strands().agent()
    agent.tool_registry.register_tool(refund)
    model.script([call("refund", order="A17")])
    (asked,) = agent("Help.").interrupts
    agent([{"interruptResponse": {"interruptId": asked.id, "response": "Yes."}}])
    assert (outcomes(guarded, "tool"), outcomes(guarded, "run")) == (["interrupt", "ok"], ["ok", "ok"])


def test_after_a_stop_the_history_can_go_on(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=2))
    model.script([call("search", query="a"), call("search", query="b")])
    agent = Strands(search).agent()
    with pytest.raises(reknit.BudgetExceeded):
        agent("Help.")
    assert str(agent("Go on.")).strip() == "Done."
    assert len(results(model.requests[-1])) == 2


def test_the_reader_of_a_stream_keeps_its_own_span(guarded, model):
    async def read():
        with TracerProvider().get_tracer("shop").start_as_current_span("request") as own:
            seen = [trace.get_current_span() async for _ in Strands().agent().stream_async("Help.")]
            assert {*seen, trace.get_current_span()} == {own}

    asyncio.run(read())
