"""The `call_webhook` cure."""

from reknit.cures.base import Cure, Option, Params
from reknit.cures.ports import CureDelivery, IncidentFacts, Resources
from reknit.cures.registry import register


@register
class CallWebhook(Cure):
    """Posts to an address of the user's to apply a cure, and again to undo it."""

    name = "call_webhook"
    position = 8
    options = (
        Option("url", str, is_url=True),
        Option("undo_url", str | None, None, is_url=True),  # None sends the undo to `url`
        Option("token_env", str, "REKNIT_CURE_TOKEN"),  # the variable that holds the bearer token
    )
    applied_by = "supervisor"
    may_hold_out = False

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The address, for this target."""
        return {f"the action {params.get('url')} for {incident.target}"}

    def check_ready(self, params: Params, resources: Resources) -> None:
        """Raise if the token is not set."""
        resources.variable(params["token_env"])

    def deliver(self, params: Params, delivery: CureDelivery) -> None:
        """Post the action and the incident."""
        url = params["url"]
        if delivery.action == "undo" and params["undo_url"]:
            url = params["undo_url"]
        payload = {"id": delivery.id, "action": delivery.action, "incident": delivery.incident}
        token = delivery.variable(params["token_env"])
        delivery.post(url, payload, {"Authorization": f"Bearer {token}"})
