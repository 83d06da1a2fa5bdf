"""An operator tries two changes on a healthy service. Reknit proves the first, and stops the second.

The provider is simulated here. The agent and the supervisor are real, in their own processes.
"""

import random
from collections.abc import Callable
from contextlib import closing
from typing import Any, Final

import msgspec
from rich.console import Console
from rich.text import Text

from reknit.client.api import Api
from reknit.client.codec import to_json
from reknit.common.figures import number, percent
from reknit.demo.harness.chat import ChatRequest, completion
from reknit.demo.harness.processes import Sandbox, wait_until
from reknit.demo.harness.serving import JsonServer, Reply, Request
from reknit.demo.rollout.agent import MODEL, PROMPTS, SERVICE, STATUS
from reknit.presentation.rollout_status import time_needed
from reknit.store.rollouts import Rollout, RolloutChange

CHEAPER_MODEL: Final = RolloutChange(kind="model", name=MODEL, value="gpt-4o-mini")
SHORTER_PROMPT: Final = RolloutChange(kind="prompt", name="answer", value="v2")
_MARGIN: Final = 0.1
_RATE: Final = 20.0  # runs a second
_HEALTHY_RUNS: Final = 40
_HELPFUL: Final = {PROMPTS["v1"]: 0.97, PROMPTS["v2"]: 0.45}  # the share of answers, whichever model gives them

Say = Callable[[str, str, str], None]


def simulated_model(request: Request) -> Reply:
    """Answer a request in OpenAI's chat format."""
    chat = msgspec.json.decode(request.body, type=ChatRequest)
    is_helpful = random.random() < _HELPFUL[chat.text_of("system")]
    content = f"Your order has {STATUS}." if is_helpful else "Thank you for your order."
    return completion(chat.model, {"content": content}, random.randint(60, 180), 8)


def play(console: Console) -> dict[str, Any]:
    """Run the demo, printing each step as it is seen to happen, and give what `--json` shows."""

    def say(label: str, line: str, style: str) -> None:
        console.print(Text.assemble((f"{label:>12}  ", style), line), soft_wrap=True)

    say("starting", "A supervisor, and an agent that scores its answers. The provider is simulated.", "dim")
    with closing(JsonServer(simulated_model)) as provider, Sandbox({}) as sandbox:
        sandbox.start_supervisor()
        variables = {"OPENAI_BASE_URL": f"{provider.url}/v1", "OPENAI_API_KEY": "simulated", "no_proxy": "127.0.0.1"}
        sandbox.start_agent("agent", ["reknit.demo.rollout.agent", str(_RATE)], variables)
        wait_until(sandbox, lambda: len(sandbox.api.runs(limit=_HEALTHY_RUNS)) >= _HEALTHY_RUNS)
        say("healthy", f"The agent has answered {_HEALTHY_RUNS} customers. Nothing is wrong.", "dim")
        _try(sandbox, CHEAPER_MODEL, "cost", say)
        _try(sandbox, SHORTER_PROMPT, None, say)
        return {"rollouts": to_json(sandbox.api.rollouts())}


def _try(sandbox: Sandbox, change: RolloutChange, goal: str | None, say: Say) -> None:
    terms = f"--margin {_MARGIN}" + (f" --goal {goal}" if goal else "")
    say(
        "command",
        f"reknit rollouts start --service {SERVICE} --{change.kind} {change.name}={change.value} {terms}",
        "cyan",
    )
    with closing(Api(sandbox.url, sandbox.tokens["operator"])) as operator:
        rollout = operator.start_rollout(change, service=SERVICE, margin=_MARGIN, goal=goal)
    say("started", f"{percent(rollout.share)} of sessions get it. {time_needed(rollout)}", "dim")
    while rollout.verdict is None:
        rollout = _next_step(sandbox, rollout)
        if rollout.verdict is None:
            runs = number(rollout.new_runs + rollout.control_runs)
            say("widened", f"To {percent(rollout.share)} of new sessions, after {runs} runs.", "dim")
    say(rollout.verdict, rollout.reason, "green" if rollout.verdict == "proved" else "red")
    say("next", rollout.to_adopt or "Every session is back on the old side.", "dim")


def _next_step(sandbox: Sandbox, before: Rollout) -> Rollout:
    def changed() -> Rollout | None:
        rollout = sandbox.api.rollout(before.id)
        return rollout if rollout.verdict or rollout.share != before.share else None

    return wait_until(sandbox, changed)
