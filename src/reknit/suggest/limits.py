"""Limits and budgets from a service's healthy spread, each with what it would have stopped."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from statistics import median
from typing import Final

from reknit.suggest.profile import ServiceProfile
from reknit.suggest.spread import Spread

ENOUGH: Final = 100  # healthy values, with which the 99th percentile means something
_THRESHOLD_MARGIN: Final = 1.5  # as the detector has it
_BUDGET_MARGIN: Final = 2.0  # stopping a run is worse than counting it as bad
_FEW_MARGIN: Final = 2.0  # further, with a quarter of enough values or fewer
_MOST_UNKNOWN: Final = 0.05  # of the values; with more, the rest may be only the cheap ones
_TWO_DIGITS: Final = Context(prec=2, rounding=ROUND_CEILING)


@dataclass(frozen=True, slots=True, kw_only=True)
class SuggestedLimit:
    """A limit, and how the past would have fared under it."""

    value: float
    unit: str  # what is counted: "run", "session" or "day"
    healthy: int  # how many healthy ones it rests on
    median: float  # of those
    p99: float  # of the kind of run in which it is highest
    reserved: float  # the room in it for what a call reserves before it goes out
    over: int  # how many were over it, healthy or not,
    of: int  # of those whose figure is known
    share: float
    unknown: int


def suggested_limits(profile: ServiceProfile) -> dict[str, SuggestedLimit]:
    """Each limit that the service's figures support, by its key in the configuration or in `reknit.init`."""
    limits = {
        "budget.usd": _limit(profile.usd, _BUDGET_MARGIN),
        "budget.steps": _limit(profile.steps, _BUDGET_MARGIN, spare=3),
        "budget.tokens": _limit(profile.tokens, _BUDGET_MARGIN),
        "session_budget.usd": _limit(profile.session_usd(), _BUDGET_MARGIN, unit="session"),
        "daily_budget.usd": _limit(profile.daily_usd(), _BUDGET_MARGIN, unit="day"),
        "max_usd": _limit(profile.cure_usd, _BUDGET_MARGIN),
        "over_usd": _limit(profile.usd, _THRESHOLD_MARGIN, reserves=False),
        "over_tokens": _limit(profile.largest_prompt, _THRESHOLD_MARGIN),
    }
    return {key: limit for key, limit in limits.items() if limit}


def _limit(
    spread: Spread, margin: float, *, unit: str = "run", spare: int = 0, reserves: bool = True
) -> SuggestedLimit | None:
    every = spread.needed if reserves else spread.used
    p99 = spread.p99_used()
    if not p99 or spread.unknown > _MOST_UNKNOWN * (len(every) + spread.unknown):
        return None
    healthy = spread.healthy()
    reserved = spread.p99_reserved() if reserves else 0.0
    wanted = max(p99 * margin * (_FEW_MARGIN if len(healthy) <= ENOUGH // 4 else 1), p99 + spare) + reserved
    value = float(_TWO_DIGITS.create_decimal(f"{wanted:.9g}"))
    over = sum(one > value for one in every)
    return SuggestedLimit(
        value=value,
        unit=unit,
        healthy=len(healthy),
        median=median(healthy),
        p99=p99,
        reserved=reserved,
        over=over,
        of=len(every),
        share=over / len(every),
        unknown=spread.unknown,
    )
