import asyncio

import pydantic_ai
import pytest
from pydantic import BaseModel
from pydantic_ai.models.fallback import FallbackModel

import reknit
from reknit.protocol import names
from tests.frameworks.drivers import PydanticAi
from tests.frameworks.scripted import call, results
from tests.guard.fakes import lease


def search(query: str) -> str:
    """Search the manual."""
    return f"Nothing on {query}."


def test_every_other_way_to_run_is_one_run_under_the_inferred_name(guarded, model):
    helper = pydantic_ai.Agent("openai-responses:gpt-4o", tools=[search])

    async def others():
        async with helper.iter("Help.") as nodes:
            async for _ in nodes:
                pass

    async def events(agent):
        async with agent.run_stream_events("Help.") as stream:
            async for _ in stream:
                pass

    model.script([call("search", query="returns")])
    asyncio.run(others())
    asyncio.run(events(PydanticAi(search).agent()))
    with PydanticAi(search).agent().run_stream_sync("Help.") as result:
        assert result.get_output() == "Done."
    found = [
        (run.name, run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS], run.failed) for run in guarded.flushed("run")
    ]
    assert found == [("helper", 2, 1, False), ("clerk", 2, 1, False), ("clerk", 2, 1, False)]


@pytest.mark.parametrize("way", ["sync", "async", "stream"])
def test_each_node_is_one_step_around_its_calls(guarded, model, way):
    model.script([call("search", query="returns")])
    PydanticAi(search).run(way)
    (run,), steps = guarded.flushed("run"), {step.id: step for step in guarded.spans("step")}
    calls = [span for span in guarded.spans() if span[names.KIND] in ("model", "tool")]
    assert [steps.pop(one.parent).name for one in calls] == ["ModelRequestNode", "CallToolsNode", "ModelRequestNode"]
    assert [step.name for step in steps.values()] in ([], ["CallToolsNode"])  # which reads the answer
    assert {(step.parent, step[names.AGENT], step.failed) for step in guarded.spans("step")} == {
        (run.id, "clerk", False)
    }


def test_a_stop_leaves_a_result_for_each_of_four_parallel_calls(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=3))
    model.script([call("search", query=word) for word in "abcd"])
    agent = PydanticAi(search).agent()
    with pydantic_ai.capture_run_messages() as messages, pytest.raises(reknit.BudgetExceeded):
        agent.run_sync("Help.")
    assert agent.run_sync("Go on.", message_history=messages).output == "Done."
    assert sorted("was refused" in result for result in results(model.requests[-1])) == [False, False, True, True]
    assert len({run[names.SESSION] for run in supervisor.flushed("run")}) == 1


def test_a_stop_passes_a_fallback_model(supervisor, model):
    reknit.init(service="support", budget=reknit.Budget(steps=0))
    either = FallbackModel("openai-chat:gpt-4o", "openai-chat:gpt-4o-mini", fallback_on=Exception)
    with pytest.raises(reknit.BudgetExceeded):
        pydantic_ai.Agent(either).run_sync("Help.")
    assert model.requests == []


def test_approval_is_no_failure_and_a_retry_is_one(guarded, model):
    def refund(order: int) -> str:
        """Refund an order."""
        raise pydantic_ai.ApprovalRequired() if order else pydantic_ai.ModelRetry("No such order.")

    model.script([call("refund", order=0)], [call("refund", order=1)])
    result = PydanticAi(refund).agent(output_type=[str, pydantic_ai.DeferredToolRequests]).run_sync("Help.")
    assert len(result.output.approvals) == 1
    assert [span.failed for span in guarded.flushed("tool") + guarded.spans("run")] == [True, False, False]


def test_a_loop_of_retries_is_stopped(supervisor, model):
    def refund(order: int) -> str:
        """Refund an order."""
        raise pydantic_ai.ModelRetry("No such order.")

    reknit.init(service="support", stop_loops=True)
    model.decide = lambda request: [call("refund", order=1)]
    with pytest.raises(reknit.LoopDetected):
        PydanticAi(refund).agent(retries=30).run_sync("Help.")


def test_structured_output_is_no_tool_call(guarded, model):
    class Verdict(BaseModel):
        fine: bool

    model.script([call("final_result", fine=True)])
    assert PydanticAi().agent(output_type=Verdict).run_sync("Help.").output.fine
    assert guarded.flushed("tool") == []


def test_a_fallback_gets_the_context_if_it_asks(supervisor, model):
    def whoami(context: pydantic_ai.RunContext, detail: str) -> str:
        """Name the user."""

    model.script([call("whoami", detail="name")])
    for fallback in (lambda detail: detail, lambda context, detail: context.deps):
        reknit.init(service="support", tools={"whoami": {"fallback": fallback}})
        supervisor.grant(lease("break_circuit", target_kind="tool", target="whoami"))
        PydanticAi(whoami).agent().run_sync("Help.", deps="u1")
    assert [results(request) for request in model.requests[1::2]] == [["name"], ["u1"]]
