"""What the guard adds to a turn in the frameworks of the environment that `make frameworks` builds.

The same invocation runs with the guard on and off, taking turns in one process. The model is simulated in memory,
behind one real openai client, and the telemetry is discarded.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from itertools import count
from statistics import median
from typing import Any

import httpx
import openai

import reknit
from benchmarks.guard import COMPLETION
from reknit import integrations
from reknit.guard import state
from testkit import offline  # noqa: F401

TURNS = 10
ROUNDS = 40
_numbers = count()
_requests = count()
_loop = asyncio.new_event_loop()


def search(query: str) -> str:
    """Look something up.

    Args:
        query: What to look for.
    """
    return f"result {next(_numbers)}"


def respond(request: httpx.Request) -> httpx.Response:
    """Nine calls of the tool, and then the answer."""
    turn = next(_requests) % TURNS
    reply = json.loads(COMPLETION)
    choice = reply["choices"][0]
    function = {"name": "search", "arguments": json.dumps({"query": f"shoes {turn}"})}
    if turn == TURNS - 1:
        function = {"name": "final_answer", "arguments": '{"answer": "Hello."}'}
    if function["name"].encode() in request.content:  # only smolagents answers by a tool
        choice["message"]["tool_calls"] = [{"index": 0, "id": f"c{turn}", "type": "function", "function": function}]
        choice["message"]["content"] = None
        choice["finish_reason"] = "tool_calls"
    if not json.loads(request.content).get("stream"):
        return httpx.Response(200, json=reply)
    choice["delta"] = choice.pop("message")
    chunks = [reply | {"usage": None}, reply | {"choices": []}]
    events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return httpx.Response(200, stream=httpx.ByteStream(events.encode()), headers={"content-type": "text/event-stream"})


_transport = httpx.MockTransport(respond)
_sync = openai.OpenAI(base_url="http://127.0.0.1", http_client=httpx.Client(transport=_transport))
_async = openai.AsyncOpenAI(base_url="http://127.0.0.1", http_client=httpx.AsyncClient(transport=_transport))


def crew() -> Callable[[], object]:
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    llm: Any = LLM("gpt-4o", base_url="http://127.0.0.1")
    llm._client = _sync
    agent = Agent(role="clerk", goal="Help.", backstory="Kind.", llm=llm, tools=[tool(search)])
    return Crew(agents=[agent], tasks=[Task(description="Hi", expected_output="An answer.", agent=agent)]).kickoff


def adk() -> Callable[[], object]:
    from google.adk.agents import Agent
    from google.adk.integrations.openai import OpenAILlm
    from google.adk.runners import Runner
    from google.adk.sessions import InMemorySessionService
    from google.genai.types import Content, Part

    agent = Agent(name="clerk", model=OpenAILlm(model="gpt-4o", client=_async), tools=[search])
    runner = Runner(app_name="shop", agent=agent, session_service=InMemorySessionService(), auto_create_session=True)
    question = Content(role="user", parts=[Part(text="Hi")])

    async def ask() -> None:
        async for _ in runner.run_async(user_id="ann", session_id=str(next(_numbers)), new_message=question):
            pass

    return lambda: _loop.run_until_complete(ask())


def strands() -> Callable[[], object]:
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    agent = Agent(OpenAIModel(client=_async, model_id="gpt-4o"), tools=[tool(search)], callback_handler=None)

    def ask() -> None:
        agent.messages.clear()
        _loop.run_until_complete(agent.invoke_async("Hi"))

    return ask


def smolagents() -> Callable[[], object]:
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("gpt-4o", api_base="http://127.0.0.1")
    model.client = _sync
    agent = ToolCallingAgent([tool(search)], model, verbosity_level=-1)
    return lambda: agent.run("Hi")


def llama_index() -> Callable[[], object]:
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    agent = FunctionAgent(llm=OpenAI("gpt-4o", async_openai_client=_async), tools=[search])

    async def ask() -> None:
        await agent.run(user_msg="Hi")

    return lambda: _loop.run_until_complete(ask())


def main() -> None:
    logging.getLogger("crewai").setLevel(logging.ERROR)  # it warns at every call that its token count is a guess
    integrations.install()
    guard = state.GuardState(state.Settings(stop_loops=True, budget=reknit.Budget(usd=1e6, steps=10**6)))
    cases = {"CrewAI": crew, "ADK": adk, "Strands": strands, "smolagents": smolagents, "LlamaIndex": llama_index}
    print("A turn is a model call and a tool call.\n\n| Median CPU | Without the guard | Added |\n|---|---|---|")
    for label, make in cases.items():
        times: dict[state.GuardState, list[float]] = {state.IDLE: [], guard: []}
        works = {side: make() for side in times}  # an agent each, since the guard leaves middleware on Strands'
        for round_ in range(ROUNDS):
            for state.guard in list(times)[:: 1 if round_ % 2 else -1]:
                started = guard.runs_started
                start = time.process_time()
                works[state.guard]()
                times[state.guard].append(1e6 * (time.process_time() - start) / TURNS)
                assert guard.runs_started - started == (state.guard is guard)
        bare = median(times[state.IDLE])
        added = median(on - off for off, on in zip(*times.values(), strict=True))
        print(f"| A turn of {label} | {bare:,.0f} µs | {added:,.0f} µs ({added / bare:.1%}) |", flush=True)


if __name__ == "__main__":
    main()
