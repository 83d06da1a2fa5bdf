"""What a backtest found. It holds no verdict, since no cure was tried."""

from dataclasses import dataclass
from typing import Literal, Self

from reknit.common.time import Time
from reknit.store.incidents import CureSpec

CureStep = Literal["applied", "proposed", "needs_guard"]  # the last would be one of the others, given a guard


@dataclass(frozen=True, slots=True, kw_only=True)
class WouldBeCure:
    """A cure that the policy would have picked."""

    incident: int = 0
    at: Time
    action: CureStep
    cure: str
    description: str

    @classmethod
    def of(cls, spec: CureSpec, action: CureStep, now: float) -> Self:
        """The record of a cure, without the options of an outside action, which can hold secrets."""
        return cls(at=now, action=action, cure=spec.cure, description=spec.description)


@dataclass(frozen=True, slots=True, kw_only=True)
class WouldBePage:
    """A page that a person would have got."""

    incident: int
    at: Time
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class WouldBeIncident:
    """An incident that would have opened."""

    id: int  # from 1, in the order of opening
    service: str
    environment: str
    failure: str
    target: str
    summary: str
    diagnosis: str
    symptoms: tuple[str, ...]
    onset: Time
    opened_at: Time
    paged_at: Time | None
    recovered_at: Time | None  # None if the recording does not show the fault's end
    closed_at: Time | None
    relapses: int  # how often it was detected again after it had passed
    refusal: str | None  # why no cure was applied
    run_ids: tuple[str, ...]  # some of the runs that showed it


@dataclass(frozen=True, slots=True, kw_only=True)
class Backtest:
    """All that a configuration would have done over a recording."""

    start: Time
    end: Time
    spans: int
    runs: int
    services: list[str]
    incidents: list[WouldBeIncident]
    pages: list[WouldBePage]
    cures: list[WouldBeCure]
    learning: list[str]  # what had too few values to be judged closely, even at the end
    warnings: list[str]  # as `reknit status` would give them
    notes: list[str]  # where the recording cannot show what would have happened
