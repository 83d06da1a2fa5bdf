import asyncio
from types import SimpleNamespace

import agents
import openai
import pytest

import reknit
from reknit.protocol import names
from tests.frameworks.drivers import AgentsSdk
from tests.frameworks.scripted import call, history, results
from tests.guard.fakes import lease, reply


def search(query: str) -> str:
    """Search the manual."""
    return f"Nothing on {query}."


def run(agent, given="Help.", streamed=False, **options):
    async def wait():
        if not streamed:
            return await agents.Runner.run(agent, given, **options)
        result = agents.Runner.run_streamed(agent, given, **options)
        async for _ in result.stream_events():
            pass
        return result

    return asyncio.run(wait())


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
def test_after_a_handoff_the_spans_name_the_next_agent(guarded, model, streamed):
    billing = AgentsSdk(search).agent().clone(name="billing")
    model.script([call("transfer_to_billing")], [call("search", query="invoice")])
    run(AgentsSdk().agent(handoffs=[billing]), streamed=streamed)
    assert [span[names.AGENT] for span in guarded.flushed("model")] == ["clerk", "billing", "billing"]
    assert [span.name for span in guarded.spans("step")] == ["clerk", "billing", "billing"]
    assert [span[names.AGENT] for span in guarded.spans("tool") + guarded.spans("run")] == ["billing", "clerk"]


@both_ways
def test_a_stop_leaves_a_result_for_each_of_four_parallel_calls(supervisor, model, streamed):
    reknit.init(service="support", budget=reknit.Budget(steps=3))
    model.script([call("search", query=word) for word in "abcd"])
    session, agent = agents.SQLiteSession("chat-17"), AgentsSdk(search).agent()
    with pytest.raises(reknit.BudgetExceeded):
        run(agent, streamed=streamed, session=session)
    assert run(agent, "Go on.", session=session).final_output == "Done."
    sent = [(item["type"], item["call_id"]) for item in history(model.requests[-1]) if "call_id" in item]
    assert sorted(sent) == [(kind, f"call_{n}") for kind in ("function_call", "function_call_output") for n in range(4)]
    assert [span[names.SESSION] for span in supervisor.flushed("run")] == ["chat-17"] * 2
    session.close()


@both_ways
@pytest.mark.parametrize("behavior", ["run_llm_again", "stop_on_first_tool"])
def test_a_stop_inside_an_agent_used_as_a_tool_reaches_the_caller(supervisor, model, streamed, behavior):
    reknit.init(service="support", budget=reknit.Budget(steps=2))
    expert = AgentsSdk().agent().clone(name="expert").as_tool("ask", "Ask an expert.")
    model.script([call("ask", input="Why?")])
    with pytest.raises(reknit.BudgetExceeded):
        run(AgentsSdk().agent(tool_use_behavior=behavior).clone(tools=[expert]), streamed=streamed)
    assert [(span[names.AGENT], span.failed) for span in supervisor.flushed("model")][:2] == [
        ("clerk", False),
        ("expert", True),
    ]
    assert supervisor.spans("tool")[0][names.BLAMELESS] == "guard"


@pytest.mark.parametrize("handler", [None, lambda context, error: "Too slow."])
def test_a_timeout_is_a_failure(guarded, model, handler):
    @agents.function_tool(timeout=0.01, timeout_error_function=handler)
    async def wait() -> str:
        await asyncio.Event().wait()

    model.script([call("wait")])
    run(AgentsSdk().agent().clone(tools=[wait]))
    assert [span.failed for span in guarded.flushed("tool")] == [True]


def test_a_pause_for_approval_is_no_failure_and_the_tool_keeps_its_agent(guarded, model):
    billing = AgentsSdk().agent().clone(name="billing", tools=[agents.function_tool(search, needs_approval=True)])
    model.script([call("transfer_to_billing")], [call("search", query="invoice")])
    clerk = AgentsSdk().agent(handoffs=[billing])
    paused = run(clerk)
    state = paused.to_state()
    state.approve(paused.interruptions[0])
    assert run(clerk, state).final_output == "Done."
    assert not any(span.failed for span in guarded.flushed())
    assert [span[names.AGENT] for span in guarded.spans("tool")] == ["billing"]


def test_a_fallback_gets_the_context_if_it_asks(supervisor, model):
    def whoami(context: agents.RunContextWrapper, detail: str) -> str:
        """Name the user."""

    model.script([call("whoami", detail="name")])
    for fallback in (lambda detail: detail, lambda context, detail: context.context["user"]):
        reknit.init(service="support", tools={"whoami": {"fallback": fallback}})
        supervisor.grant(lease("break_circuit", target_kind="tool", target="whoami"))
        run(AgentsSdk(whoami).agent(), context={"user": "u1"})
    assert [results(request) for request in model.requests[1::2]] == [["name"], ["u1"]]


def screen(act):
    methods = dict.fromkeys(agents.Computer.__abstractmethods__, lambda self, *given: "aGk=")
    return type("Screen", (agents.Computer,), methods | {"click": act, "environment": "mac", "dimensions": (8, 8)})()


NATIVE_TOOLS = {
    "shell": (lambda act: agents.ShellTool(executor=act), "shell_call", {"action": {"commands": ["ls"]}}),
    "local_shell": (
        lambda act: agents.LocalShellTool(executor=act),
        "local_shell_call",
        {"action": {"type": "exec", "command": ["ls"], "env": {}}},
    ),
    "sql": (lambda act: agents.CustomTool("sql", "Query.", act), "custom_tool_call", {"name": "sql", "input": "ls"}),
    "apply_patch": (
        lambda act: agents.ApplyPatchTool(editor=SimpleNamespace(delete_file=act)),
        "apply_patch_call",
        {"operation": {"type": "delete_file", "path": "ls"}},
    ),
    "computer": (
        lambda act: agents.ComputerTool(screen(act)),
        "computer_call",
        {"action": {"type": "click", "x": 1, "y": 2, "button": "left"}, "pending_safety_checks": []},
    ),
}
CONDITIONS = {
    "shell": "args.commands == ['ls']",
    "local_shell": "args.command == ['ls']",
    "sql": "args.input == 'ls'",
    "apply_patch": "args.path == 'ls'",
    "computer": "args.actions[0].x == 1",
}


@pytest.mark.parametrize("name", NATIVE_TOOLS)
def test_a_plan_holds_for_a_tool_that_is_no_function(guarded, model, name):
    make, kind, members = NATIVE_TOOLS[name]
    acts = []

    def decide(request):
        item = {"type": kind, "id": "i", "call_id": f"c{len(model.requests)}", "status": "completed", **members}
        return reply({"id": "r", "model": "gpt-4o", "status": "completed", "output": [item]})

    model.decide = decide
    client = openai.AsyncOpenAI(base_url=model.url, api_key="none")
    tool = make(lambda *given: acts.append(given) or "Done.")
    agent = agents.Agent("clerk", model=agents.OpenAIResponsesModel("gpt-4o", client), tools=[tool])
    plan = reknit.Plan("Twice", [reknit.Step(name, times=2, require=CONDITIONS[name])])
    with pytest.raises(reknit.PlanViolation), reknit.run("work", plan=plan):
        run(agent)
    assert len(acts) == 2
