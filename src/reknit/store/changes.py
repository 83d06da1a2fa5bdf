"""The record of a change to a service: a release, or a new prompt, model, tool or setting."""

from dataclasses import dataclass
from typing import Literal

from reknit.common.time import Time
from reknit.protocol.records import Scope

ChangeKind = Literal["release", "prompt", "system_prompt", "tools", "settings", "model", "knob", "answering_model"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """A version that a service's runs began to use."""

    at: Time  # when the first run that was seen with it began
    service: str
    environment: str
    kind: ChangeKind
    subject: str = ""  # the prompt's, the knob's or the agent's name, or the model that was asked for
    before: str | None = None  # the version that it took the place of, where that is clear
    after: str
    release: str | None = None  # the one that it came with
    is_rollback: bool = False  # the service had used this version before
    behaviour: str | None = None  # how runs with it differ, if a notice said so

    @property
    def scope(self) -> Scope:
        """Its service and environment."""
        return Scope(self.service, self.environment)
