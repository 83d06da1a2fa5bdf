"""A rollout's status and figures as people read them, for the commands, the console and the tools."""

from typing import Final

from reknit.common.figures import counted, dollars, elapsed, percent, rough_dollars
from reknit.common.time import format_duration
from reknit.store.rollouts import OutcomeResult, Rollout

_TONES: Final = {None: "busy", "proved": "good", "harmful": "bad", "no_gain": "plain", "inconclusive": "warn"}
FINDINGS: Final = {None: "", "no_worse": "no worse", "worse": "worse", "better": "better"}


def rollout_tone(rollout: Rollout) -> str:
    """How a rollout's status is coloured."""
    return _TONES[rollout.verdict]


def rollout_status(rollout: Rollout) -> str:
    """Where a rollout stands, in a word or two."""
    if rollout.state == "holding":
        return "proved, holding"
    return (rollout.verdict or "running").replace("_", " ")


def time_needed(rollout: Rollout) -> str | None:
    """About how long a running rollout will take, if the change is no worse."""
    if not rollout.sessions_left:
        return None
    sessions = counted(round(rollout.sessions_left, -1) or 10, "more session")
    if rollout.seconds_left is None:
        return f"If the change is no worse, that takes about {sessions} to show. No recent run says how soon."
    time = format_duration(rollout.seconds_left)
    return f"If the change is no worse, that takes about {time} to show at today's traffic ({sessions})."


def saving_text(rollout: Rollout) -> str | None:
    """What the change would save or cost in a month if every run had it, with the interval."""
    saving = rollout.monthly_saving_usd
    low = rollout.monthly_saving_low
    high = rollout.monthly_saving_high
    if saving is None or low is None or high is None:
        return None
    amount = rough_dollars(abs(saving))
    if saving >= 0:
        return f"Would save {amount} a month at today's traffic ({rough_dollars(low)} to {rough_dollars(high)})."
    return f"Would cost {amount} more a month at today's traffic ({rough_dollars(-high)} to {rough_dollars(-low)})."


def outcome_value(value: float | None, unit: str) -> str | None:
    """One side's mean in an outcome."""
    if value is None:
        return None
    return {"share": percent, "seconds": elapsed, "usd": dollars}[unit](value)


def outcome_difference(outcome: OutcomeResult) -> str | None:
    """The new side's mean minus the control's."""
    if outcome.difference is None:
        return None
    return _signed(outcome.difference, outcome.unit) + " points" * (outcome.unit == "share")


def outcome_interval(outcome: OutcomeResult) -> str | None:
    """The interval of that difference."""
    if outcome.low is None or outcome.high is None:
        return None
    return f"{_signed(outcome.low, outcome.unit)} to {_signed(outcome.high, outcome.unit)}"


def _signed(value: float, unit: str) -> str:
    size = f"{100 * abs(value):.1f}" if unit == "share" else outcome_value(abs(value), unit)
    return f"{'-' if value < 0 else '+'}{size}"
