"""The `roll_back_prompt` cure."""

from typing import Any

from reknit.cures.base import Cure, CureRefused, NamedThing, Option, Params, entry_of
from reknit.cures.ports import IncidentFacts, PromptHistory
from reknit.cures.registry import register
from reknit.protocol.leases import Lease


@register
class RollBackPrompt(Cure):
    """Goes back to the versions in `prompts`, which are by default the last that measured healthy."""

    name = "roll_back_prompt"
    position = 6
    may_lower_quality = True
    options = (Option("prompts", dict[str, str], {}, filled_in=True),)

    def fill_in(self, params: Params, incident: IncidentFacts, prompts: PromptHistory) -> dict[str, Any]:
        """The options, with the versions to go back to."""
        if params["prompts"]:
            return dict(params)
        in_use = prompts.versions_in_use()
        # A prompt whose version in use has itself measured healthy is suspected last.
        changed = {name: version for name, version in in_use.items() if not prompts.is_healthy_version(name, version)}
        suspects = changed or in_use
        earlier = {name: prompts.last_healthy_version(name, version) for name, version in suspects.items()}
        found = {name: version for name, version in earlier.items() if version}
        if not found:
            raise CureRefused(f"{self.name} finds no other prompt version that measured healthy")
        return {**params, "prompts": found}

    def things_named(self, params: Params) -> list[NamedThing]:
        """Its prompts, and their versions."""
        prompts = params["prompts"]
        versions = [NamedThing("version", version, prompt=name) for name, version in prompts.items()]
        return [*(NamedThing("prompt", name) for name in prompts), *versions]

    def touches(self, params: Params, incident: IncidentFacts) -> set[str]:
        """The prompts that it rolls back."""
        return {f"the prompt {name}" for name in params["prompts"]}

    def prompt_version(self, prompt: str, lease: Lease) -> str | None:
        """The version that the lease gives this prompt."""
        version: str | None = entry_of(lease, "prompts", prompt)
        return version
