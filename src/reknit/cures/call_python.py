"""The `call_python` cure."""

import re
from typing import Any

from reknit.cures.base import Cure, Option, Params
from reknit.cures.ports import CureDelivery, IncidentFacts, Resources
from reknit.cures.registry import register


def _importable_name(handler: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", handler):
        raise ValueError("write it as module:object, such as my_cures:restart")
    return handler


@register
class CallPython(Cure):
    """Calls a `handler` of the user's, in the supervisor's process, to apply a cure and to undo it."""

    name = "call_python"
    position = 9
    options = (
        Option("handler", str, check=_importable_name),
        Option("options", dict[str, Any], {}),
    )
    applied_by = "supervisor"
    may_hold_out = False

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The handler, for this target."""
        return {f"the action {params.get('handler')} for {incident.target}"}

    def check_ready(self, params: Params, resources: Resources) -> None:
        """Raise if the handler cannot be loaded."""
        resources.handler(params["handler"])

    def deliver(self, params: Params, delivery: CureDelivery) -> None:
        """Call the handler."""
        delivery.call_handler(params["handler"], params["options"])
