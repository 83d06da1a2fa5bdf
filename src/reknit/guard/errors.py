"""What the guard raises when it refuses a call. A message never quotes a prompt or an argument."""

from typing import ClassVar


class ReknitError(Exception):
    """The guard refused a call."""

    reason: ClassVar[str] = "guard"
    run_id: str | None = None


class BudgetExceeded(ReknitError):
    """The call does not fit what is left of a budget, or its cost cannot be known."""

    reason = "budget"


class LoopDetected(ReknitError):
    """The run keeps making calls that bring nothing new."""

    reason = "loop"


class PlanViolation(ReknitError):
    """The call is outside the run's plan."""

    reason = "plan"
    tool: str | None = None
    step: str | None = None
    rules: tuple[str, ...] = ()  # those broken
    score: float | None = None


class CircuitOpen(ReknitError):
    """A cure has taken the tool out of service, and it has no fallback. The run may go on without it."""

    reason = "circuit"
