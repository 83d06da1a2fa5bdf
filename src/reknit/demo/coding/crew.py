"""A planner, a coder, a tester and a reviewer. `python -m reknit.demo.coding.crew URL FILE` gives them each task."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Final, TypedDict

import openai
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime

import reknit
from reknit.demo.coding.scratch import run_unittest
from reknit.demo.coding.tasks import GUARDRAIL, WEAK, CodingTask, tasks

_WRITE: Final = "Write the Python function, and nothing else."
CODER_PROMPTS: Final = {"plain": _WRITE, "guardrail": f"{_WRITE} {GUARDRAIL}"}


class Work(TypedDict, total=False):
    """The graph's state."""

    task: str
    tests: str  # the coder never sees them
    plan: str
    code: str
    passed: bool
    report: str
    review: str


@dataclass(frozen=True)
class Provider:
    """The graph's run-time context: where the simulated provider is."""

    url: str


@cache
def _client(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=url, api_key="simulated", http_client=openai.DefaultHttpxClient(trust_env=False))


def _ask(runtime: Runtime[Provider], system: str, user: str) -> str:
    messages: Any = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    reply = _client(runtime.context.url).chat.completions.create(model=WEAK, messages=messages, max_tokens=300)
    return reply.choices[0].message.content or ""


@reknit.tool(read_only=True)
def run_tests(code: str, tests: str) -> tuple[bool, str]:
    """The tester's tool: whether the code passes its tests, and their output."""
    return run_unittest(code, tests)


def planner(state: Work, runtime: Runtime[Provider]) -> Work:
    """The node that plans the task."""
    return {"plan": _ask(runtime, "Plan the work in a few numbered steps.", state["task"])}


def coder(state: Work, runtime: Runtime[Provider]) -> Work:
    """The node that writes the code, and whose mistake the demo rewinds."""
    system = reknit.prompt("coder", CODER_PROMPTS, current="plain")
    return {"code": _ask(runtime, system, f"{state['task']}\n{state['plan']}")}


def tester(state: Work) -> Work:
    """The node that runs the task's tests."""
    passed, report = run_tests(state["code"], state["tests"])
    return {"passed": passed, "report": report}


def reviewer(state: Work, runtime: Runtime[Provider]) -> Work:
    """The node that approves or rejects the code."""
    return {"review": _ask(runtime, "Review the code and its test report.", f"{state['code']}\n{state['report']}")}


builder = StateGraph(Work, context_schema=Provider)
builder.add_node(planner).add_node(coder).add_node(tester).add_node(reviewer)
for _edge in ((START, "planner"), ("planner", "coder"), ("coder", "tester"), ("tester", "reviewer")):
    builder.add_edge(*_edge)


def gate(state: Work) -> tuple[bool, str]:
    """Whether the final code passes its tests. It runs them itself, rather than take the crew's word."""
    return run_unittest(state["code"], state["tests"])


def judge(state: Work) -> float:
    """1 if the reviewer approved, and otherwise 0."""
    return float(state["review"].startswith("APPROVE"))


def failed_if(output: Mapping[str, Any]) -> bool:
    """Whether a node's output reports failed tests."""
    return output.get("passed") is False


def main(url: str, file: str) -> None:
    """Give the crew every task, each in a thread of its own, and print `done`."""
    reknit.init(service="coding-crew")
    with SqliteSaver.from_conn_string(file) as saver, ThreadPoolExecutor(2) as pool:
        crew = builder.compile(checkpointer=saver, name="coding crew")

        def work(number: int, task: CodingTask) -> None:
            given: Work = {"task": task.text, "tests": task.tests}
            crew.invoke(given, {"configurable": {"thread_id": f"task-{number:02}"}}, context=Provider(url))

        list(pool.map(work, range(1, 100), tasks()))
    reknit.shutdown()
    print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
