"""What the guard raises when it refuses a call. A message never quotes a prompt or an argument."""

from typing import ClassVar


class ReknitError(Exception):
    """The guard refused a call. It is the base of the other errors.

    Attributes:
        run_id: The run in which the call was refused.

    Example:
        try:
            agent.answer(question)
        except reknit.ReknitError as error:
            log.warning("run %s was stopped: %s", error.run_id, error)
    """

    reason: ClassVar[str] = "guard"
    run_id: str | None = None
    exported: str | None = None  # what telemetry says in place of the message, if that may hold a user's words


class BudgetExceeded(ReknitError):
    """The call does not fit what is left of a budget, or its cost cannot be known.

    Example:
        try:
            with reknit.run("answer", budget_usd=0.50):
                reply = agent.answer(question)
        except reknit.BudgetExceeded:
            reply = "I could not finish that."
    """

    reason = "budget"


class LoopDetected(ReknitError):
    """The run keeps making calls that bring nothing new.

    Example:
        try:
            result = search(query)
        except reknit.LoopDetected as error:
            result = str(error)  # worded for the model; a run that goes on looping is stopped
    """

    reason = "loop"


class PlanViolation(ReknitError):
    """The call is outside the run's plan.

    Attributes:
        tool: The tool that was called.
        step: The plan's step that the call came nearest to.
        rules: The kinds of rule that it broke, such as "over_limit".
        score: How grave it was, from 0 to 1.

    Example:
        try:
            book_trip(request)
        except reknit.PlanViolation as error:
            log.warning("%s broke %s", error.tool, error.rules)
    """

    reason = "plan"
    tool: str | None = None
    step: str | None = None
    rules: tuple[str, ...] = ()  # those broken
    score: float | None = None


class CircuitOpen(ReknitError):
    """A cure has taken the tool out of service, and it has no fallback. The run may go on without it.

    Example:
        try:
            result = search(query)
        except reknit.CircuitOpen as error:
            result = str(error)  # worded for the model
    """

    reason = "circuit"
