"""What LangChain's middleware and LiteLLM's Router add to a call. `benchmarks.guard` runs it in their environment."""

import json
import os
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

STEPS = 10  # tool calls in a run, which makes one more model call than that


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1e6 * median(taken) for name, taken in times.items()}


def search(query: str) -> str:
    """Look something up."""
    return query


def agents() -> dict[str, Callable[[], object]]:
    """A scripted agent: bare, with the tool middleware, and with the model middleware."""
    from langchain.agents import create_agent, middleware
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools: Any, **options: Any) -> Any:
            return self

        def _generate(self, messages: Any, stop: Any = None, run_manager: Any = None, **options: Any) -> Any:
            step = len(messages) // 2
            calls = [{"name": "search", "args": {"query": f"shoes {step}"}, "id": str(step)}] if step < STEPS else []
            return ChatResult(generations=[ChatGeneration(message=AIMessage("Hello.", tool_calls=calls))])

    def agent(*layers: Any) -> Callable[[], object]:
        graph = create_agent(Scripted(), [search], middleware=layers)
        return lambda: graph.invoke({"messages": [("user", "What depth did the survey record?")]})

    return {
        "bare": agent(),
        "tool": agent(middleware.ToolCallLimitMiddleware(run_limit=1000), middleware.ToolRetryMiddleware()),
        "model": agent(
            middleware.ModelCallLimitMiddleware(run_limit=1000),
            middleware.ModelRetryMiddleware(),
            middleware.ModelFallbackMiddleware(Scripted()),
        ),
    }


def langchain() -> dict[str, float]:
    taken = medians(agents(), 80)
    return {
        "langchain tool": (taken["tool"] - taken["bare"]) / STEPS,
        "langchain model": (taken["model"] - taken["bare"]) / (STEPS + 1),
    }


def litellm(url: str) -> dict[str, float]:
    import openai
    from litellm import Router

    messages: Any = [{"role": "user", "content": "What depth did the survey record?"}]
    client = openai.OpenAI(base_url=url, api_key="none")
    deployment = {"model": "openai/gpt-4o", "api_base": url, "api_key": "none"}
    router = Router(model_list=[{"model_name": "gpt-4o", "litellm_params": deployment}])
    calls: dict[str, Callable[[], object]] = {
        "bare": lambda: client.chat.completions.create(model="gpt-4o", messages=messages),
        "routed": lambda: router.completion(model="gpt-4o", messages=messages),
    }
    # One after the other: the Router logs on threads of its own, which would slow a bare call that followed.
    taken = {name: medians({name: call}, 400)[name] for name, call in calls.items()}
    return {"litellm": taken["routed"] - taken["bare"]}


if __name__ == "__main__":
    os.environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LANGSMITH_TRACING": "false"}  # neither calls home
    print(json.dumps(langchain() | litellm(sys.argv[1])))
