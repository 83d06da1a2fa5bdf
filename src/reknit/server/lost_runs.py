"""Tell a run that is under way from one whose agent has gone. Neither has its own span yet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from reknit.presentation.approval_status import is_unheard
from reknit.protocol.approvals import Approval
from reknit.protocol.records import RunSummary, Scope
from reknit.server.services import Services
from reknit.store.approvals import ApprovalStore

# Seconds without a span
_AFTER_A_QUESTION: Final = 15.0
_WITH_NO_AGENT_AT_WORK: Final = 300.0
_AT_MOST: Final = 3600.0
_APPROVALS_READ: Final = 200


def marked(services: Services, runs: Sequence[RunSummary]) -> list[RunSummary]:
    """The runs, with `lost` set on those that seem to have no agent any more."""
    now = services.supervisor.clock()
    silences = {run.id: now - run.started_at - run.duration for run in runs if run.status == "running"}
    if all(silence <= _AFTER_A_QUESTION for silence in silences.values()):
        return list(runs)
    approvals = {one.run_id: one for one in reversed(ApprovalStore(services.database).latest(_APPROVALS_READ))}
    at_work = {Scope(agent.service, agent.environment) for agent in services.supervisor.agents() if agent.runs_open}
    return [
        replace(run, lost=_is_lost(run, silences[run.id], approvals.get(run.id), at_work, now))
        if run.id in silences
        else run
        for run in runs
    ]


def _is_lost(run: RunSummary, silence: float, approval: Approval | None, at_work: set[Scope], now: float) -> bool:
    if approval is not None and is_unheard(approval, now):
        went_on = now - silence > (approval.heard_at or approval.asked_at) + _AFTER_A_QUESTION
        if not went_on:
            return silence > _AFTER_A_QUESTION
    elif approval is not None and approval.state == "pending":
        return False
    is_guarded = run.id != run.trace_id  # only a guard says how many runs it has open
    if is_guarded and Scope(run.service, run.environment) not in at_work:
        return silence > _WITH_NO_AGENT_AT_WORK
    return silence > _AT_MOST
