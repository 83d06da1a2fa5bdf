"""The `page` entry of a list of cures."""

from typing import Any

from reknit.cures.base import Cure, CureRefused, Params
from reknit.cures.ports import IncidentFacts, PromptHistory
from reknit.cures.registry import register


@register
class PageOnCall(Cure):
    """Hands the incident to a person. No cure listed after it is tried."""

    name = "page"
    position = 1000
    applied_by = "person"
    may_hold_out = False

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """Refuse, since there is nothing to apply."""
        raise CureRefused(f"{self.name} is no cure to apply")
