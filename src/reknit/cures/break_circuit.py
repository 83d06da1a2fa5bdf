"""The `break_circuit` cure."""

from typing import Any

from reknit.cures.base import Cure, CureRefused, Params
from reknit.cures.ports import IncidentFacts, PromptHistory
from reknit.cures.registry import register
from reknit.protocol.leases import Lease
from reknit.protocol.signs import MCP_PREFIX


@register
class BreakCircuit(Cure):
    """Stops calling a failing tool. Its fallback runs instead, or the model is told to go on without it."""

    name = "break_circuit"
    position = 1
    needs_tool = True
    narrow = True
    may_lower_quality = True

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options as they are, if the incident is a tool's."""
        if incident.target_kind != "tool":
            raise CureRefused(f"{self.name} needs a tool, and this incident's target is a {incident.target_kind}")
        if incident.target.startswith(MCP_PREFIX):
            raise CureRefused(f"{self.name} stops a tool's calls, and {incident.target} is a connection to a server")
        return dict(params)

    def blocks_tool(self, tool: str, lease: Lease) -> bool:
        """Whether this tool is the lease's target."""
        return lease.target == tool
