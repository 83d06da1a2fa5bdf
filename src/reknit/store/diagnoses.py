"""The record of an incident's diagnosis."""

from dataclasses import dataclass
from typing import Literal

from reknit.store.changes import Change

Origin = Literal["yours", "theirs", "unknown"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    """What fails and how, and where the fault comes from, in a sentence each."""

    what: str  # empty if the telemetry says no more than the incident's summary
    why: str
    origin: Origin = "unknown"
    cause: str | None = None  # a condition that sets the bad runs apart, such as "service.version = 1.8"
    change: Change | None = None  # the one that brought that condition
    confidence: float | None = None  # in that cause, and so absent without one

    @property
    def text(self) -> str:
        """Both sentences."""
        return f"{self.what} {self.why}".strip()
