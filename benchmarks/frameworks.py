"""What the guard adds inside each framework: the same work with it on and off, taking turns in one process.

The model is simulated in memory, behind the real openai client, and the telemetry is discarded.
"""

import asyncio
import json
import time
from collections.abc import Callable
from itertools import count
from statistics import median
from typing import Any, TypedDict

import agents
import httpx2
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import reknit
from benchmarks.guard import COMPLETION
from reknit import integrations
from reknit.guard import state

STEPS = 10
NOWHERE: dict[str, Any] = {"api_key": "none", "base_url": "http://127.0.0.1"}
_numbers = count()


def search(query: str) -> str:
    """Look something up."""
    return f"result {next(_numbers)}"


def respond(request: httpx2.Request) -> httpx2.Response:
    reply = json.loads(COMPLETION)
    step = len(json.loads(request.content)["messages"]) // 2
    if step < STEPS:
        function = {"name": "search", "arguments": json.dumps({"query": f"shoes {step}"})}
        reply["choices"][0]["message"]["tool_calls"] = [{"id": f"c{step}", "type": "function", "function": function}]
    return httpx2.Response(200, json=reply)


class Count(TypedDict):
    n: int


def cases() -> dict[str, tuple[Callable[[], object], int]]:
    """Each does ten of a thing, and is repeated so many times."""
    transport = httpx2.MockTransport(respond)
    loop = asyncio.new_event_loop()
    client = openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport), **NOWHERE)
    nodes: Any = [(f"node{step}", lambda state: {"n": state["n"] + 1}) for step in range(STEPS)]
    graph = StateGraph(Count).add_sequence(nodes).add_edge(START, "node0").compile()
    lookup = tool(search)
    chain = create_agent(
        ChatOpenAI(model="gpt-4o", http_client=httpx2.Client(transport=transport), **NOWHERE), [search]
    )
    sdk = agents.Agent(
        "a", model=agents.OpenAIChatCompletionsModel("gpt-4o", client), tools=[agents.function_tool(search)]
    )
    typed = pydantic_ai.Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)), tools=[search])
    question: Any = {"messages": "Hi"}

    def calls() -> None:
        for _ in range(STEPS):
            lookup.invoke({"type": "tool_call", "name": "search", "args": {"query": "shoes"}, "id": "c"})

    return {
        "A LangChain tool call": (calls, 300),
        "A LangGraph node": (lambda: graph.invoke({"n": 0}), 150),
        "A turn of `create_agent`": (lambda: chain.invoke(question), 25),
        "A turn of the Agents SDK": (lambda: loop.run_until_complete(agents.Runner.run(sdk, "Hi", max_turns=20)), 25),
        "A turn of Pydantic AI": (lambda: loop.run_until_complete(typed.run("Hi")), 25),
    }


def main() -> None:
    agents.set_tracing_disabled(True)
    integrations.install()
    guard = state.GuardState(state.Settings(stop_loops=True, budget=reknit.Budget(usd=1e6, steps=10**6)))
    print("A turn is a model call and a tool call.\n\n| Median CPU | Without the guard | Added |\n|---|---|---|")
    for label, (work, rounds) in cases().items():
        times: dict[state.GuardState, list[float]] = {state.IDLE: [], guard: []}
        for _ in range(rounds):
            for state.guard, taken in times.items():
                with reknit.run("answer"):
                    start = time.process_time()
                    work()
                    taken.append(1e6 * (time.process_time() - start) / STEPS)
        bare = median(times[state.IDLE])
        added = median(on - off for off, on in zip(*times.values(), strict=True))  # a shared core's speed drifts
        print(f"| {label} | {bare:,.0f} µs | {added:,.0f} µs ({added / bare:.0%}) |")


if __name__ == "__main__":
    main()
