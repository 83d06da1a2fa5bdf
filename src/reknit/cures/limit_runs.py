"""The `limit_runs` cure."""

from typing import Any

from reknit.cures.base import Cure, CureRefused, Option, Params, RunLimits
from reknit.cures.ports import IncidentFacts, PromptHistory
from reknit.cures.registry import register
from reknit.protocol.leases import Lease


@register
class LimitRuns(Cure):
    """Stops a run that loops, or that passes `max_steps` or `max_usd`."""

    name = "limit_runs"
    position = 5
    options = (
        Option("max_steps", int | None, None, bounds={"ge": 1}),
        Option("max_usd", float | None, None, bounds={"gt": 0}),
    )
    may_hold_out = False
    stops_runs = True
    stops_loops = True

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options. Against a cost spike, one with no limit takes the measure's threshold."""
        if incident.failure != "cost_spike" or any(params.values()):
            return dict(params)
        if incident.threshold is None:
            raise CureRefused(f"{self.name} needs max_usd or max_steps")
        return {**params, "max_usd": incident.threshold}

    def run_limits(self, lease: Lease) -> RunLimits | None:
        """The lease's limits."""
        return RunLimits(steps=lease.params.get("max_steps"), usd=lease.params.get("max_usd"))
