"""A model begins to fail; the supervisor has the gateway switch it, and judges that against a holdout.

The provider is simulated here. The agent, the gateway and the supervisor are real, in their own processes.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, Final

import msgspec
from rich.console import Console
from rich.text import Text

from reknit.client.codec import to_json
from reknit.demo.harness.chat import ChatRequest, completion
from reknit.demo.harness.processes import Sandbox, wait_until
from reknit.demo.harness.serving import JsonServer, Reply, Request, error_reply
from reknit.demo.proxied.agent import MODEL
from reknit.presentation.incident_status import incident_status
from reknit.store.incidents import Incident

SERVICE: Final = "support"
BACKUP: Final = "gpt-4.1"
HEALTHY_RUNS: Final = 40
_RATE: Final = 10.0  # runs a second
_KEY_VARIABLE: Final = "SIMULATED_PROVIDER_KEY"


class SimulatedModels:
    """A provider whose models look an order up and then answer, unless they are failing."""

    def __init__(self) -> None:
        self.key = secrets.token_urlsafe()
        self.failing: set[str] = set()

    def answer(self, request: Request) -> Reply:
        """Answer a request in OpenAI's chat format."""
        if request.headers.get("Authorization") != f"Bearer {self.key}":
            return error_reply(401, "Incorrect API key provided.")
        chat = msgspec.json.decode(request.body, type=ChatRequest)
        if chat.model in self.failing:
            return error_reply(503, "The model is overloaded.")
        if chat.text_of("tool"):
            return completion(chat.model, {"content": "Your order has shipped."}, 120, 8)
        function = {"name": "find_order", "arguments": "{}"}
        call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return completion(chat.model, {"content": None, "tool_calls": [call]}, 90, 14)


def configuration(provider_url: str) -> dict[str, Any]:
    """The reknit.yaml that the supervisor and the gateway share."""
    return {
        "policy": {"mode": "live"},
        "providers": {"main": {"url": provider_url, "key_env": _KEY_VARIABLE}},
        "failures": {"model_errors": {"cures": [{"switch_model": {"models": {MODEL: BACKUP}}}]}},
    }


def start_gateway(sandbox: Sandbox, key: str) -> Mapping[str, str]:
    """Start a gateway that holds the provider's key, and give the variables that send a client there."""
    url = sandbox.start_gateway({_KEY_VARIABLE: key})
    return {"OPENAI_BASE_URL": f"{url}/{SERVICE}/main", "OPENAI_API_KEY": sandbox.tokens["agent"]}


def play(console: Console) -> dict[str, Any]:
    """Run the demo, printing each step as it is seen to happen, and give what `--json` shows."""

    def say(label: str, line: str, style: str = "dim") -> None:
        console.print(Text.assemble((f"{label:>10}  ", style), line), soft_wrap=True)

    say("starting", "A supervisor, a gateway, and an agent that does not import Reknit. The provider is simulated.")
    models = SimulatedModels()
    with closing(JsonServer(models.answer)) as provider, Sandbox(configuration(f"{provider.url}/v1")) as sandbox:
        sandbox.start_supervisor()
        variables = start_gateway(sandbox, models.key)
        say("address", f"The agent's one change: OPENAI_BASE_URL={variables['OPENAI_BASE_URL']}")
        sandbox.start_agent("agent", ["reknit.demo.proxied.agent", str(_RATE)], {**variables, "no_proxy": "127.0.0.1"})
        wait_until(sandbox, lambda: len(sandbox.api.runs(limit=HEALTHY_RUNS)) >= HEALTHY_RUNS)
        say("healthy", f"The gateway has made {HEALTHY_RUNS} runs of the conversations that pass through it.")

        models.failing.add(MODEL)
        began = time.monotonic()
        say("fault", f"{MODEL} begins to answer 503.", "red")
        incident = wait_until(sandbox, lambda: model_incident(sandbox, lambda one: bool(one.treatments)))
        cure = f"the gateway sends calls to {BACKUP}, and holds some conversations out"
        say("cure", f"After {time.monotonic() - began:.0f} s, {incident.failure} is open: {cure}.", "cyan")
        incident = wait_until(sandbox, lambda: model_incident(sandbox, lambda one: one.verdict is not None))
        status = incident_status(incident)
        reason = incident.treatments[-1].judgement.reason
        say("verdict", f"{status.text} after {time.monotonic() - began:.0f} s. {reason}", status.terminal_style)
        return {"incidents": to_json(sandbox.api.incidents())}


def model_incident(sandbox: Sandbox, condition: Callable[[Incident], bool]) -> Incident | None:
    """The incident of the failing model, if it meets a condition."""
    return next((one for one in sandbox.api.incidents() if one.failure == "model_errors" and condition(one)), None)
