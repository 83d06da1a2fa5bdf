import asyncio

import pytest

import reknit
from reknit.protocol import names
from tests.frameworks.scripted import call, results
from tests.frameworks.separate.drivers import LlamaIndex
from tests.frameworks.separate.tools import agents_of, circuit, in_turn, outcomes, search


def finish(workflow, **options):
    async def run():
        return await workflow.run(**options)

    return asyncio.run(run())


def test_each_agent_of_a_workflow_is_a_step_and_a_handoff_no_tool_call(guarded, model):
    from llama_index.core.agent.workflow import AgentWorkflow

    team = [LlamaIndex().agent(description="Greets."), LlamaIndex(search).agent("billing", description="Bills.")]
    in_turn(model, [call("handoff", to_agent="billing", reason="Yours.")], [call("search", query="x")])
    finish(AgentWorkflow(team, root_agent="clerk"), user_msg="Help.")
    assert agents_of(guarded, "model") == ["clerk", "billing", "billing"]
    assert (agents_of(guarded, "tool"), [run.name for run in guarded.spans("run")]) == (["billing"], ["clerk"])


@pytest.mark.parametrize("swallows", [False, True])
def test_a_users_own_workflow_is_a_run_whose_stop_is_not_retried_or_swallowed(supervisor, swallows):
    from llama_index.core.tools import FunctionTool
    from workflows import Workflow, step
    from workflows.events import StartEvent, StopEvent
    from workflows.retry_policy import retry_policy, stop_after_attempt, wait_fixed

    reknit.init(service="support", budget=reknit.Budget(steps=1))
    tool = FunctionTool.from_defaults(search)

    class Research(Workflow):
        @step(retry_policy=retry_policy(wait=wait_fixed(0), stop=stop_after_attempt(5)))
        def read(self, ev: StartEvent) -> StopEvent:
            try:
                return StopEvent([tool("a"), tool(query="b")])
            except reknit.ReknitError:
                if not swallows:
                    raise
            return StopEvent("All is well.")

    with pytest.raises(reknit.BudgetExceeded):
        finish(Research())
    assert (outcomes(supervisor, "tool"), [run.name for run in supervisor.spans("run")]) == (
        ["ok", "guard"],
        ["Research"],
    )


def test_a_run_lasts_until_the_handler_that_it_started_has_ended(guarded, model):
    async def start_then_wait():
        with reknit.run("ticket"):
            handler = LlamaIndex(search).agent().run(user_msg="Help.")
        await handler

    model.script([call("search", query="x")])
    asyncio.run(start_then_wait())
    assert [(run.name, run[names.RUN_MODEL_CALLS]) for run in guarded.flushed("run")] == [("ticket", 2)]


def test_a_tool_that_waits_for_a_person_has_not_failed_and_nor_has_a_cancelled_run(guarded, model):
    from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

    async def refund(ctx: Context, order: str) -> str:
        """Refund an order."""
        return await ctx.wait_for_event(HumanResponseEvent, waiter_event=InputRequiredEvent())

    async def give_up():
        handler = LlamaIndex(refund).agent().run(user_msg="Help.")
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                await handler.cancel_run()

    model.script([call("refund", order="A17")])
    asyncio.run(give_up())
    assert (outcomes(guarded, "tool"), outcomes(guarded, "run")) == (["interrupt"], ["cancelled"])


def test_a_fallback_may_ask_for_the_context(supervisor, model):
    from llama_index.core.workflow import Context

    async def search(ctx: Context, query: str) -> str:
        """Search the manual."""

    reknit.init(service="support", tools={"search": {"fallback": lambda ctx, query: type(ctx).__name__ + query}})
    supervisor.grant(circuit())
    model.script([call("search", query="!")])
    LlamaIndex(search).run()
    assert results(model.requests[-1]) == ["Context!"]


def test_a_query_is_one_run_and_as_a_tool_passes_the_gate(guarded, model):
    from llama_index.core.query_engine import CustomQueryEngine
    from llama_index.core.tools import QueryEngineTool

    class Twice(CustomQueryEngine):
        def custom_query(self, query_str):
            llm = LlamaIndex().llm()
            return llm.complete(llm.complete(query_str).text).text

    Twice().query("Help.")
    guarded.grant(circuit("manual"))
    with pytest.raises(reknit.CircuitOpen):
        QueryEngineTool.from_defaults(Twice(), name="manual")("Help.")
    assert [(run.name, run[names.RUN_MODEL_CALLS]) for run in guarded.flushed("run")] == [("Twice", 2)]


@pytest.mark.parametrize("way", ["query", "aquery"])
def test_a_streamed_answer_is_part_of_its_query(guarded, model, way):
    from llama_index.core import SummaryIndex
    from llama_index.core.schema import TextNode

    engine = SummaryIndex([TextNode(text="Returns are free.")]).as_query_engine(LlamaIndex().llm(), streaming=True)

    async def read():
        return "".join([text async for text in (await engine.aquery("Help.")).async_response_gen()])

    assert (str(engine.query("Help.")) if way == "query" else asyncio.run(read())) == "Done."
    assert [(run[names.RUN_MODEL_CALLS], run.failed) for run in guarded.flushed("run")] == [(1, False)]


def test_a_chat_is_a_run(guarded, model):
    from llama_index.core.chat_engine import SimpleChatEngine

    assert str(SimpleChatEngine.from_defaults(llm=LlamaIndex().llm()).chat("Help.")) == "Done."
    assert [run.name for run in guarded.flushed("run")] == ["SimpleChatEngine"]
