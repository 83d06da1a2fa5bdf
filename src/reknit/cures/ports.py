"""What a cure's hooks may ask of the guard and the supervisor, which implement these protocols."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from reknit.protocol.leases import Lease


class ModelRequest(Protocol):
    """A model call's request, before it is sent. Its methods record on the call's span what they change."""

    @property
    def model(self) -> str:
        """The model that it would go to now."""

    def trim(self, max_tokens: int, lease: Lease) -> None:
        """Cut the prompt down to about so many of the model's tokens."""

    def switch(self, model: str, lease: Lease) -> None:
        """Address it to another model, if that model can take it."""

    def move(self, provider: str, model: str, lease: Lease) -> None:
        """Address it to a model at a provider that the agent has declared, if that can take it."""


class IncidentFacts(Protocol):
    """The incident that a cure is for."""

    @property
    def service(self) -> str:
        """The service that has the fault."""

    @property
    def failure(self) -> str:
        """The failure mode's name."""

    @property
    def target_kind(self) -> str:
        """What kind of thing is failing, such as `tool` or `model`."""

    @property
    def target(self) -> str:
        """Its name; empty for the whole service."""

    @property
    def threshold(self) -> float | None:
        """The size above which an event counts as bad, if the mode measures one."""


class PromptHistory(Protocol):
    """What the supervisor has measured of a service's prompt versions."""

    def versions_in_use(self) -> Mapping[str, str]:
        """For each prompt, the version that most of the failing runs had."""

    def is_healthy_version(self, name: str, version: str) -> bool:
        """Whether this version has measured healthy."""

    def last_healthy_version(self, name: str, version: str) -> str | None:
        """The latest version, other than this one, that measured healthy."""


class Resources(Protocol):
    """What the supervisor can look up for a cure that it applies itself. Each method raises if it cannot."""

    def variable(self, name: str) -> str:
        """The value of an environment variable."""

    def handler(self, path: str) -> object:
        """The user's handler at `module:object`."""


class CureDelivery(Resources, Protocol):
    """One attempt to apply or undo a cure that the supervisor applies itself. A method raises to be tried again."""

    @property
    def id(self) -> str:
        """The lease's id: the same for every retry, and for the undo."""

    @property
    def action(self) -> Literal["apply", "undo"]:
        """Which of the two this is."""

    @property
    def incident(self) -> Mapping[str, Any]:
        """The incident, as JSON."""

    def post(self, url: str, payload: Mapping[str, Any], headers: Mapping[str, str]) -> None:
        """Send JSON, with this delivery's idempotency key."""

    def call_handler(self, path: str, options: Mapping[str, Any]) -> None:
        """Call the method of the user's handler that `action` names."""
