"""The faults that the demo can inject. To add one, add an entry."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from reknit.cures.break_circuit import BreakCircuit
from reknit.cures.call_webhook import CallWebhook
from reknit.cures.require_approval import RequireApproval
from reknit.cures.roll_back_prompt import RollBackPrompt
from reknit.cures.set_knob import SetKnob
from reknit.cures.switch_model import SwitchModel
from reknit.demo.research.conditions import Conditions
from reknit.demo.research.provider import SLOW_SECONDS
from reknit.measures.modes import (
    context_overload,
    cost_spike,
    model_errors,
    plan_drift,
    quality_drop,
    run_failures,
    runaway_loop,
    slow_calls,
    telemetry_silence,
    tool_errors,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Fault:
    """A fault to inject, with the cure that the demo's configuration permits for it."""

    name: str  # the failure mode that it should be detected as
    story: str
    conditions: Mapping[str, Any]  # what it changes in the world
    cure: str
    options: Mapping[str, Any] = field(default_factory=dict)  # the cure's
    limits: Mapping[str, Any] = field(default_factory=dict)  # the mode's other settings, sized for the simulation
    default: bool = False
    real_model: bool = False  # it needs nothing of the simulated provider


FAULTS: Final = {
    fault.name: fault
    for fault in (
        Fault(
            name=tool_errors.MODE.name,
            story="the search tool fails half the time",
            conditions={"search_errors": 0.5},
            cure=BreakCircuit.name,
            default=True,
            real_model=True,
        ),
        Fault(
            name=context_overload.MODE.name,
            story="a fifth of runs retrieve 15 documents instead of 1 to 8",
            conditions={"flooded_queries": 0.2},
            cure=SetKnob.name,
            options={"values": {"max_docs": 5}},
            limits={"over_tokens": 4500},
            default=True,
            real_model=True,
        ),
        Fault(
            name=cost_spike.MODE.name,
            story="a release moves the summarizer to a far dearer model",
            conditions={"summarizer_model": "gpt-4-turbo"},
            cure=SwitchModel.name,
            options={"models": {"gpt-4-turbo": "gpt-4o-mini"}},
            limits={"over_usd": 0.003},
            default=True,
        ),
        Fault(
            name=model_errors.MODE.name,
            story="the orchestrator's model answers 503 to three calls in five",
            conditions={"overloaded_model": "gpt-4.1-mini"},
            cure=SwitchModel.name,
            options={"models": {"gpt-4.1-mini": "gpt-5-mini"}},
        ),
        Fault(
            name=runaway_loop.MODE.name,
            story="a new prompt makes the searcher repeat the same search",
            conditions={"searcher_prompt": "v2"},
            cure=RollBackPrompt.name,
            options={"prompts": {"searcher": "v1"}},
        ),
        Fault(
            name=slow_calls.MODE.name,
            story=f"the searcher's model takes {SLOW_SECONDS:g} seconds a call",
            conditions={"slow_model": "gpt-4.1-nano"},
            cure=SwitchModel.name,
            options={"models": {"gpt-4.1-nano": "gpt-5-nano"}},
            limits={"over_seconds": 2},
        ),
        Fault(
            name=quality_drop.MODE.name,
            story="a new prompt makes the summarizer leave the figure out of its answers",
            conditions={"summarizer_prompt": "v2"},
            cure=RollBackPrompt.name,
            options={"prompts": {"summarizer": "v1"}},
        ),
        Fault(
            name=run_failures.MODE.name,
            story="a new prompt makes the orchestrator refuse good questions",
            conditions={"orchestrator_prompt": "v2"},
            cure=RollBackPrompt.name,
            options={"prompts": {"orchestrator": "v1"}},
        ),
        Fault(
            name=plan_drift.MODE.name,
            story="a release files half the answers outside the plan; a simulated reviewer is on call",
            conditions={"odd_collection": "soundings"},
            cure=RequireApproval.name,
            real_model=True,
        ),
        Fault(
            name=telemetry_silence.MODE.name,
            story="the crew's gateway session hangs, and every run with it",
            conditions={"gateway_stuck": True},
            cure=CallWebhook.name,
            limits={"after": "10s"},
        ),
    )
}


def available(*, real_model: bool) -> dict[str, Fault]:
    """The faults that can be injected, by name. A real model rules some out."""
    return {name: fault for name, fault in FAULTS.items() if fault.real_model or not real_model}


def find(name: str, among: Mapping[str, Fault]) -> Fault:
    """A fault by its name, as people type it. Raises ValueError with the choices."""
    key = name.strip().lower().replace("-", "_")
    if key in among:
        return among[key]
    if key in FAULTS:
        raise ValueError(f"{key} needs the simulated provider. With a real model, choose from: {', '.join(among)}.")
    near = difflib.get_close_matches(key, among, n=1)
    hint = f" Did you mean {near[0]}?" if near else ""
    raise ValueError(f"There is no fault called {name!r}.{hint} Choose from: {', '.join(among)}.")


def choose(names: Sequence[str], *, real_model: bool) -> list[Fault]:
    """The faults that `--fault` names, or else the default ones."""
    among = available(real_model=real_model)
    if not names:
        return [fault for fault in among.values() if fault.default]
    chosen = (find(name, among) for name in names if name.lower() != "none")
    return list({fault.name: fault for fault in chosen}.values())


def conditions(faults: Iterable[Fault]) -> Conditions:
    """The state of the world with these faults on."""
    return Conditions(**{key: value for fault in faults for key, value in fault.conditions.items()})


def configuration(*, restart_url: str, real_model: bool) -> dict[str, Any]:
    """The supervisor's reknit.yaml. A real model's sizes are its own, so they are left to be learned."""
    failures = {}
    for name, fault in available(real_model=real_model).items():
        options = {"url": restart_url} if fault.cure == CallWebhook.name else dict(fault.options)
        failures[name] = {"cures": [{fault.cure: options}], **({} if real_model else fault.limits)}
    return {"policy": {"mode": "live", "max_cures_per_hour": 100, "max_relapses": 100}, "failures": failures}
