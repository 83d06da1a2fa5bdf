"""The `trim_context` cure."""

from typing import Any, Final

from reknit.cures.base import Cure, CureRefused, Option, Params
from reknit.cures.ports import IncidentFacts, ModelRequest, PromptHistory
from reknit.cures.registry import register
from reknit.protocol.leases import Lease

_SIZED_FAILURE: Final = "context_overload"  # the mode whose threshold is a prompt's size
_SHARE_OF_THRESHOLD: Final = 0.8  # a guard's count of tokens is an estimate


@register
class TrimContext(Cure):
    """Cuts each prompt down to `max_tokens`, which is by default a little under the measure's threshold."""

    name = "trim_context"
    position = 2
    options = (Option("max_tokens", int | None, None, bounds={"ge": 64}, filled_in=True),)
    narrow = True
    spares_healthy_names = True  # one size does not fit a chat and a batch
    may_lower_quality = True

    def unfit_for(self, params: Params, failure: str) -> str | None:
        """Why `max_tokens` cannot be left out under this failure mode."""
        if params["max_tokens"] is None and failure != _SIZED_FAILURE:
            return f"{self.name} needs max_tokens here, since only {_SIZED_FAILURE} has a size to trim to"
        return None

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options, with a size to trim to."""
        if params["max_tokens"] is not None:
            return dict(params)
        if incident.failure != _SIZED_FAILURE or incident.threshold is None:
            raise CureRefused(f"{self.name} needs max_tokens, since no size is known to be too large")
        return {**params, "max_tokens": int(_SHARE_OF_THRESHOLD * incident.threshold)}

    def change_prompt(self, request: ModelRequest, lease: Lease) -> None:
        """Trim the prompt."""
        request.trim(lease.params["max_tokens"], lease)
