"""The faults, each with the cures that an operator would list for it."""

from dataclasses import dataclass
from typing import Any, Literal

from testkit.worlds import responses
from testkit.worlds.responses import Reply, Result

MAIN_MODEL = "gpt-4o"
SPARE_MODEL = "gpt-4.1"
CHEAP_MODEL = "gpt-4o-mini"
TOKEN_VARIABLE = "REKNIT_CURE_TOKEN"


@dataclass(frozen=True, slots=True)
class Fault:
    """One way for the service to go wrong, and what a call that it strikes gets."""

    modes: tuple[str, ...]  # the failure modes under which the cure is listed
    cures: tuple[str, ...]  # a world lists one of them
    strikes: Literal["model", "tool", "process"] = "model"
    weight: float = 1
    reply: Reply | None = None
    result: Result | None = None
    slowdown: float = 1
    more_tokens: float = 1
    price: Literal["seconds", "usd"] | None = None  # where the fault is slowness or cost: what a cure must lower


_SWITCH = ("switch_model",)
_ROLL_BACK = ("roll_back_prompt",)

FAULTS = {
    "tool errors": Fault(("tool_errors",), ("break_circuit",), "tool", weight=3, result=responses.SEARCH_ERROR),
    "model errors": Fault(("model_errors",), _SWITCH, weight=3, reply=responses.SERVER_ERROR),
    "slow tool": Fault(("slow_calls",), ("break_circuit",), "tool", slowdown=12, price="seconds"),
    "slow model": Fault(("slow_calls",), _SWITCH, slowdown=8, price="seconds"),
    # It is slowness where callers cancel, and an error where the client times out first.
    "model hangs": Fault(("slow_calls", "model_errors"), _SWITCH, reply=responses.NO_REPLY),
    "cost spike": Fault(("cost_spike",), (*_SWITCH, *_ROLL_BACK), weight=1.5, more_tokens=6, price="usd"),
    "large prompts": Fault(("context_overload",), ("set_knob",), weight=0.5, more_tokens=8),
    "refused prompts": Fault(("context_overload",), ("set_knob",), weight=0.5, reply=responses.OVERFLOW),
    "loops": Fault(("runaway_loop",), _ROLL_BACK, reply=Reply(responses.SEARCH_AGAIN)),
    "wrong answers": Fault(("quality_drop",), (*_SWITCH, *_ROLL_BACK), reply=responses.WRONG_REPLY),
    "failed runs": Fault(("run_failures",), _ROLL_BACK, reply=Reply(responses.UNPARSABLE)),
    "plan drift": Fault(("plan_drift",), _ROLL_BACK, weight=0.7, reply=Reply(responses.CANCEL_ORDER)),
    "dead process": Fault(("telemetry_silence",), ("call_webhook",), "process", weight=0.5),
    "refusals": Fault(("bad_answers",), (*_SWITCH, *_ROLL_BACK), reply=Reply("I'm sorry, but I can't help with that.")),
    "empty results": Fault(("empty_results",), ("break_circuit",), "tool", weight=0.7, result=Result([])),
}


def cure_entry(cure: str, backup_model: str) -> dict[str, Any]:
    """A cure as the configuration lists it. The world plays the webhook's receiver, so nothing is ever sent."""
    options: dict[str, dict[str, Any]] = {
        "break_circuit": {},
        "switch_model": {"models": {MAIN_MODEL: backup_model}},
        "roll_back_prompt": {"prompts": {"answer": "v1"}},
        "set_knob": {"values": {"max_docs": 5}},
        "call_webhook": {"url": "https://ops.invalid/restart"},
    }
    return {cure: options[cure]}
