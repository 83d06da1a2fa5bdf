"""What holds for the explicit adapters, beyond the contract that they share with the patches."""

import asyncio

import pytest
from langchain.agents.middleware import ModelFallbackMiddleware, ToolRetryMiddleware
from langchain.tools import ToolRuntime
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from pydantic_ai.capabilities import Hooks

import reknit
from reknit.integrations.langchain.middleware import GuardMiddleware
from reknit.integrations.openai_agents.tools import guard_tool
from reknit.integrations.pydantic_ai.capability import GuardCapability
from reknit.protocol import names
from tests.frameworks.drivers import ADAPTERS, QUESTION, AgentsSdk, LangChain, PydanticAi, PydanticAiCapability
from tests.frameworks.scripted import call, results
from tests.guard.fakes import lease

every_adapter = pytest.mark.parametrize("adapter", ADAPTERS.values(), ids=ADAPTERS)


def search(query: str) -> str:
    """Search the manual."""
    return f"Nothing on {query}."


def never_ending(model):
    model.decide = lambda request: [call("search", query=f"page {len(model.requests)}")]


@every_adapter
@pytest.mark.parametrize("way", ["sync", "async"])
def test_beside_the_patches_each_call_counts_once(guarded, model, adapter, way):
    model.script([call("search", query="returns")])
    assert adapter(search).run(way) == "Done."
    (run,) = guarded.flushed("run")
    assert (run[names.RUN_MODEL_CALLS], run[names.RUN_TOOL_CALLS], len(guarded.spans("tool"))) == (2, 1, 1)


@every_adapter
@pytest.mark.parametrize("patched", [True, False])
def test_an_adapter_serves_the_guard_that_it_is_given(guarded, model, switch_off, adapter, patched):
    switch_off(*(() if patched else adapter.patches_off))
    guard = reknit.Guard(service="billing", budget=reknit.Budget(steps=4))
    never_ending(model)
    with pytest.raises(reknit.BudgetExceeded):
        adapter(search, guard=guard).run()
    assert (len(model.requests), guarded.flushed()) == (2, [])  # nothing of it is the default guard's
    guard.shutdown()
    assert [run[names.RUN_STOPPED] for run in guarded.spans("run")] == ["budget"]


@every_adapter
@pytest.mark.parametrize("patched", [True, False])
def test_a_plan_holds_under_an_adapter(guarded, model, switch_off, adapter, patched):
    switch_off(*(() if patched else adapter.patches_off))
    paid = []

    def pay(amount: int) -> str:
        """Pay a bill."""
        paid.append(amount)
        return "Paid."

    model.script([call("pay", amount=1)], [call("pay", amount=2)])
    plan = reknit.Plan(goal="Pay once.", steps=[reknit.Step("pay", times=1)])
    with pytest.raises(reknit.PlanViolation), reknit.run("bill", plan=plan):
        adapter(pay).run()
    assert paid == [1]


def test_the_middleware_refuses_to_run_where_a_declared_budget_could_not_hold(supervisor, model, switch_off):
    switch_off("langchain", "langgraph")
    reknit.init(service="support", budget=reknit.Budget(steps=4))
    with pytest.raises(reknit.BudgetExceeded, match=r"put `with reknit.run\(...\)` around it"):
        LangChain(search).agent(middleware=[GuardMiddleware()]).invoke(QUESTION)
    assert model.requests == []


def test_a_guarded_tool_is_not_called_where_a_declared_budget_could_not_hold(supervisor, model, switch_off, caplog):
    switch_off("openai-agents")
    reknit.init(service="support", budget=reknit.Budget(steps=4))
    model.script([call("search", query="returns")])
    AgentsSdk(guard_tool(search)).run()
    assert "Nothing on" not in results(model.requests[-1])[0]
    assert "guard_tool was used outside a run" in caplog.text


def test_with_no_budget_the_middleware_works_outside_a_run_and_says_so(guarded, model, switch_off, caplog):
    switch_off("langchain", "langgraph")
    model.script([call("search", query="returns")])
    assert LangChain(search).agent(middleware=[GuardMiddleware()]).invoke(QUESTION)["messages"][-1].text == "Done."
    assert len(guarded.flushed("tool")) == 1
    assert "GuardMiddleware was used outside a run" in caplog.text


def test_a_stopped_run_reaches_no_fallback_model_that_the_guard_cannot_see(guarded, model, switch_off):
    switch_off("langchain", "langgraph")
    answers = iter(["From a client that the guard does not cover."])
    middleware = [ModelFallbackMiddleware(GenericFakeChatModel(messages=answers)), GuardMiddleware()]
    with pytest.raises(reknit.BudgetExceeded), reknit.run("clerk", budget=reknit.Budget(steps=0)):
        LangChain().agent(middleware=middleware).invoke(QUESTION)
    assert len(list(answers)) == 1


def test_the_middleware_counts_each_attempt_of_a_retry(guarded, model, switch_off):
    def search(query: str) -> str:
        """Search the manual."""
        raise ConnectionError

    switch_off("langchain")
    model.script([call("search", query="returns")])
    middleware = [ToolRetryMiddleware(max_retries=2, initial_delay=0), GuardMiddleware()]
    LangChain(search).agent(middleware=middleware).invoke(QUESTION)
    assert [span.failed for span in guarded.flushed("tool")] == [True] * 3


@pytest.mark.parametrize("way", ["sync", "async"])
def test_a_tool_node_takes_the_middlewares_hooks_and_still_injects(guarded, switch_off, way):
    def whose(runtime: ToolRuntime, config: RunnableConfig) -> str:
        """Name the call."""
        return f"{runtime.tool_call_id} {config['configurable']['user']}"

    switch_off("langchain", "langgraph")
    guarded.grant(lease("break_circuit", target_kind="tool", target="search"))
    hooks = GuardMiddleware()
    node = ToolNode([search, whose], wrap_tool_call=hooks.wrap_tool_call, awrap_tool_call=hooks.awrap_tool_call)
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    calls = [{"name": "search", "args": {"query": "x"}, "id": "c1"}, {"name": "whose", "args": {}, "id": "c2"}]
    given = {"messages": [AIMessage("", tool_calls=calls)]}, {"configurable": {"user": "u7"}}
    with reknit.run("clerk"):
        state = graph.invoke(*given) if way == "sync" else asyncio.run(graph.ainvoke(*given))
    refused, answered = state["messages"][1:]
    assert ("search is unavailable" in refused.text, refused.status, answered.text) == (True, "error", "c2 u7")


def test_a_guarded_tool_gets_its_context_which_is_no_argument(supervisor, model, switch_off):
    from agents.tool_context import ToolContext

    async def search(context: ToolContext, query: str) -> str:
        """Search the manual."""
        return "Found."

    switch_off("openai-agents")
    reknit.init(service="support", tools={"search": {"fallback": lambda context, query: context.tool_name + query}})
    supervisor.grant(lease("break_circuit", target_kind="tool", target="search"))
    model.script([call("search", query="!")])
    ADAPTERS["guard-tool"](search).run()
    assert results(model.requests[-1]) == ["search!"]


@pytest.mark.parametrize("make", [GuardMiddleware, GuardCapability, lambda guard: guard_tool(search, guard)])
def test_only_a_guard_is_taken_for_one(make):
    with pytest.raises(TypeError, match="not a Budget"):
        make(reknit.Budget(usd=1))


def test_guard_tool_goes_under_function_tool():
    from agents import function_tool

    with pytest.raises(TypeError, match=r"function_tool\(guard_tool"):
        guard_tool(function_tool(search))


def test_the_capability_takes_the_conversation_as_its_session(guarded, model, switch_off):
    switch_off("pydantic-ai")
    PydanticAiCapability().agent().run_sync("Help.", conversation_id="chat-17")
    assert [run[names.SESSION] for run in guarded.flushed("run")] == ["chat-17"]


def test_the_capability_raises_a_stop_that_another_error_hides(supervisor, model, switch_off):
    def hide(ctx, *, request_context, error):
        raise RuntimeError("The model is away.")

    switch_off("pydantic-ai")
    reknit.init(service="support", budget=reknit.Budget(steps=0))
    with pytest.raises(reknit.BudgetExceeded):
        PydanticAi().agent(capabilities=[Hooks(model_request_error=hide), GuardCapability()]).run_sync("Help.")
