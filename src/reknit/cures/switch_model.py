"""The `switch_model` cure."""

from typing import Any

from reknit.cures.base import Cure, CureRefused, NamedThing, Option, Params
from reknit.cures.ports import IncidentFacts, ModelRequest, PromptHistory
from reknit.cures.registry import register
from reknit.protocol.leases import Lease


@register
class SwitchModel(Cure):
    """Sends calls to other models: `models` maps the one asked for to the one to use, at `provider` if given."""

    name = "switch_model"
    position = 4
    options = (
        Option("models", dict[str, str], bounds={"min_length": 1}),
        Option("provider", str | None, None, bounds={"min_length": 1}),
    )
    narrow = True
    may_lower_quality = True
    changes_model = True

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options as they are, if they replace the failing model."""
        if incident.target_kind == "model" and incident.target not in params["models"]:
            raise CureRefused(f"{self.name} names no replacement for {incident.target}")
        return dict(params)

    def provider_named(self, params: Params) -> str | None:
        """Its `provider`."""
        return params.get("provider")

    def things_named(self, params: Params) -> list[NamedThing]:
        """Its models. Another provider names its own as it likes, so a replacement there cannot be checked."""
        models = params["models"]
        asked = [NamedThing("model", model) for model in models]
        if self.provider_named(params):
            return asked
        return [*asked, *(NamedThing("replacement", sent, replaces=model) for model, sent in models.items())]

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The models that it switches away from."""
        return {f"the model {model}" for model in _switches(params, incident)}

    def relies_on(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The models that it switches to. Two cures may share one, but neither may switch away from it."""
        place = f" at {provider}" if (provider := self.provider_named(params)) else ""
        return {f"the model {model}{place}" for model in _switches(params, incident).values()}

    def route_request(self, request: ModelRequest, lease: Lease) -> None:
        """Send the request to its model's replacement, if there is one."""
        replacement = lease.params["models"].get(request.model)
        provider = self.provider_named(lease.params)
        if replacement and provider:
            request.move(provider, replacement, lease)
        elif replacement:
            request.switch(replacement, lease)


def _switches(params: Params, incident: IncidentFacts) -> dict[str, str]:
    models = params["models"]
    if incident.target_kind != "model":
        return dict(models)
    return {asked: sent for asked, sent in models.items() if asked == incident.target}
