"""Work that a run handed to another process, where its plan and budget cannot be checked."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from reknit.guard.errors import BudgetExceeded, PlanViolation, ReknitError

if TYPE_CHECKING:
    from reknit.guard.runs import Frame


class LostRun(NamedTuple):
    """The run that a piece of work came from. It is plain data, so that it can travel with the work."""

    name: str
    id: str
    has_plan: bool

    def refusal(self) -> ReknitError:
        """The error for a call of that work, which says how to mend it."""
        limit = "plan" if self.has_plan else "budget"
        error = (PlanViolation if self.has_plan else BudgetExceeded)(
            f"the run {self.name!r} handed this work to another process, where its {limit} cannot hold; use a thread,"
            " or give the work limits of its own by opening `with reknit.run(...)` inside it"
        )
        error.run_id = self.id
        return error


lost: ContextVar[LostRun | None] = ContextVar("reknit_lost_run", default=None)


def lost_by_leaving(frame: "Frame | None") -> LostRun | None:
    """What work would lose by going from this frame to another process. None if it is under no limit."""
    if frame is None or not frame.run.binds_calls():
        return lost.get()
    if not frame.limits or not frame.run.guard.on:
        return frame.run.lost
    has_plan = any(hasattr(limit, "plan_state") for limit in frame.limits)
    return LostRun(frame.run.name or "", frame.run.id, has_plan)
