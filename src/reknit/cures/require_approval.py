"""The `require_approval` cure."""

from reknit.cures.base import Cure
from reknit.cures.registry import register


@register
class RequireApproval(Cure):
    """Asks a person before a run goes on with a call that leaves its plan."""

    name = "require_approval"
    position = 7
    may_hold_out = False
    stops_runs = True
    asks_person = True
