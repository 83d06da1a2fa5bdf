import asyncio

import pytest

import reknit
from reknit.protocol import names
from tests.frameworks.scripted import call, results
from tests.frameworks.separate.drivers import Adk
from tests.frameworks.separate.tools import agents_of, circuit, in_turn, outcomes, search


def events(agent):
    return list(Adk().runner(agent).run(**Adk().question()))


def test_a_transfer_is_a_step_and_no_tool_call(guarded, model):
    in_turn(model, [call("transfer_to_agent", agent_name="billing")], [call("search", query="x")])
    events(Adk().agent(sub_agents=[Adk(search).agent("billing")]))
    assert agents_of(guarded, "model") == ["clerk", "billing", "billing"]
    assert agents_of(guarded, "tool") == ["billing"]
    assert [(run.name, run[names.SESSION], run.failed) for run in guarded.spans("run")] == [("clerk", "chat-17", False)]
    assert set(outcomes(guarded, "step")) == {"ok"}


def test_an_agent_as_a_tool_has_a_session_of_its_own_but_stays_in_the_run(guarded, model):
    from google.adk.tools.agent_tool import AgentTool

    in_turn(model, [call("billing", request="Help.")])
    events(Adk(AgentTool(Adk().agent("billing"))).agent())
    assert agents_of(guarded, "model") == ["clerk", "billing", "clerk"]
    assert len(guarded.spans("run")) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_parallel_agents_share_one_budget(supervisor, model):
    from google.adk.agents import ParallelAgent

    reknit.init(service="support", budget=reknit.Budget(steps=2))
    with pytest.raises(reknit.BudgetExceeded):
        events(ParallelAgent(name="team", sub_agents=[Adk().agent(name) for name in "abc"]))
    assert len(model.requests) <= 2
    assert [run[names.RUN_STOPPED] for run in supervisor.flushed("run")] == ["budget"]


def test_a_workflows_node_is_not_retried_after_a_stop(supervisor):
    from google.adk.workflow import START, RetryConfig, Workflow, node

    reknit.init(service="support", budget=reknit.Budget(steps=1))
    attempts = []

    @node(retry_config=RetryConfig(max_attempts=5, initial_delay=0.01))
    def work():
        attempts.append(1)
        for query in "ab":
            reknit.tool(search)(query)

    with pytest.raises(reknit.BudgetExceeded):
        events(Workflow(name="job", edges=[(START, work)]))
    assert (attempts, [run.name for run in supervisor.flushed("run")]) == ([1], ["job"])


@pytest.mark.parametrize(("until", "outcome"), [("is_final_response", "ok"), ("get_function_calls", "cancelled")])
def test_leaving_the_events_cancels_the_run_only_before_its_answer(guarded, model, until, outcome):
    async def read():
        async for event in Adk(search).runner().run_async(**Adk().question()):
            if getattr(event, until)():
                break

    model.script([call("search", query="x")])
    asyncio.run(read())
    assert outcomes(guarded, "run") == [outcome]


@pytest.mark.parametrize(
    ("result", "outcome"),
    [({"error": "Down."}, "failed"), ({"status": "error"}, "failed"), ({"isError": True}, "failed"), ({}, "ok")],
)
def test_adks_ways_to_report_failure_are_failures(guarded, model, result, outcome):
    def search(query: str) -> dict:
        """Search the manual."""
        return result

    model.script([call("search", query="x")])
    Adk(search).run()
    assert outcomes(guarded, "tool") == [outcome]


def test_a_tool_that_asks_for_confirmation_has_not_failed(guarded, model):
    def refund(order: str, tool_context) -> dict:
        """Refund an order."""
        tool_context.request_confirmation(hint="Sure?")
        tool_context.actions.skip_summarization = True
        return {"error": "Waiting."}

    model.script([call("refund", order="A17")])
    events(Adk(refund).agent())
    assert outcomes(guarded, "tool") == ["interrupt"]


def test_a_fallback_may_ask_for_the_tool_context(supervisor, model):
    reknit.init(service="support", tools={"search": {"fallback": lambda query, tool_context: tool_context.agent_name}})
    supervisor.grant(circuit())
    model.script([call("search", query="x")])
    Adk(search).run()
    assert results(model.requests[-1]) == ['{"result": "clerk"}']


def test_a_tool_class_defined_later_passes_the_gate_once(guarded, model):
    from google.adk.tools import FunctionTool

    class Logged(FunctionTool):
        async def run_async(self, *, args, tool_context):
            return await super().run_async(args=args, tool_context=tool_context)

    model.script([call("search", query="x")])
    Adk(Logged(search)).run()
    assert outcomes(guarded, "tool") == ["ok"]
