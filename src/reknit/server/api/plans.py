"""The plan check for agents in other languages, and what the guard asks about a violation."""

import asyncio
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from reknit.evidence.attributes import label
from reknit.evidence.protocol import Evidence
from reknit.guard.plans import rules as plan_rules
from reknit.guard.plans.rules import Action, Progress, Rule
from reknit.guard.plans.spec import PlanSpec
from reknit.protocol import plan_names
from reknit.protocol.approvals import ViolationContext
from reknit.server.api.explain import advisor_of
from reknit.server.auth import AGENT
from reknit.server.services import Running

router = APIRouter(prefix="/api/v1/plans", tags=["Plans"], dependencies=[AGENT])

_RECENT: Final = 500  # runs, among which those of a trace are looked for, besides its first
_INSIGHT_SECONDS: Final = 8.0  # less than the guard waits
_LOOKS: Final = 8
_MOST_RUNS: Final = 20

Count = Annotated[int, Field(ge=0, le=10**9)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PlanProgress(_Body):
    """How much of its plan a run has used. Take it from `next` in the last reply, unchanged."""

    used: dict[str, Count] = {}
    done: dict[str, Count] = {}
    totals: dict[str, float] = {}
    violations: Count = 0


class CheckRequest(_Body):
    """A tool call to judge against a plan."""

    plan: dict[str, Any]  # as in a plan's YAML file
    tool: str
    arguments: dict[str, Any] = {}
    read_only: bool = False
    can_roll_back: bool = False
    progress: PlanProgress | None = None  # null for a run's first call


@dataclass(frozen=True, slots=True, kw_only=True)
class CheckResult:
    """What to do about a call, and why."""

    action: Action
    score: float
    step: str | None
    rules: list[Rule]
    explanation: str | None
    # The `progress` to send with the next call, by how this one ends. One that is not made has failed.
    next: dict[Literal["succeeded", "failed", "unknown"], Progress]


class ViolationQuery(_Body):
    """A run that has left its plan, and asks what the supervisor knows."""

    run_id: str
    trace_id: str
    spans_services: bool = False
    explanation: Annotated[str, Field(max_length=8192)] = ""


@router.post("/check")
def check_call(body: CheckRequest) -> CheckResult:
    """Judge a call before it is made. Nothing is kept: the caller carries the run's progress."""
    try:
        plan = PlanSpec.from_data(body.plan)
    except ValueError as error:
        raise HTTPException(422, f"The plan cannot be used: {error}") from None
    failed = Progress(**(body.progress or PlanProgress()).model_dump())
    step, adds, broken = plan_rules.assess(plan, failed, body.tool, body.arguments, body.read_only)
    score = plan_rules.score(broken, failed.violations)
    failed.violations += bool(broken)
    unknown = deepcopy(failed)
    unknown.use(step, adds)
    succeeded = deepcopy(unknown)
    succeeded.succeed(step)
    return CheckResult(
        action=plan_rules.respond(plan, broken, score, can_ask=plan.ask, can_roll_back=body.can_roll_back),
        score=score,
        step=step,
        rules=list(dict.fromkeys(one.rule for one in broken)),
        explanation=plan_rules.explain(plan, body.tool, broken) if broken else None,
        next={"succeeded": succeeded, "failed": failed, "unknown": unknown},
    )


@router.post("/background")
def get_background(services: Running, body: ViolationQuery) -> ViolationContext:
    """How often the other runs of a trace have left their plans."""
    violations = _violations_elsewhere(services.evidence, body) if body.spans_services else 0
    models = services.supervisor.config.models
    return ViolationContext(violations=violations, investigator=bool(models.use) and models.investigate)


@router.post("/insight")
async def get_insight(services: Running, body: ViolationQuery) -> str | None:
    """What the investigator adds to an explanation, or null if it has nothing sound to add in time."""
    run_id = label(body.run_id)
    with suppress(TimeoutError):
        async with asyncio.timeout(_INSIGHT_SECONDS):
            for _ in range(_LOOKS):  # the run's first spans may still be on their way
                if await run_in_threadpool(services.evidence.run, run_id):
                    enriched = await advisor_of(services).enrich(body.explanation, run_id)
                    return enriched.removeprefix(body.explanation).strip() or None
                await asyncio.sleep(0.25)
    return None


def _violations_elsewhere(evidence: Evidence, asker: ViolationQuery) -> int:
    recent = [run.id for run in evidence.runs(limit=_RECENT) if run.trace_id == asker.trace_id]
    details = (evidence.run(id) for id in (label(asker.trace_id), *recent[:_MOST_RUNS]))
    return len(
        {
            span.span_id
            for detail in details
            if detail is not None and detail.run.id != asker.run_id
            for span in detail.spans
            if span.name == plan_names.EVALUATION and plan_names.RULES in span.attributes
        }
    )
