"""What the explicit adapters share: which guard they serve, and how they make sure of a run."""

from contextlib import AbstractContextManager, nullcontext

from reknit.guard import state
from reknit.guard.active import active_guard
from reknit.guard.errors import BudgetExceeded
from reknit.guard.runs import open_frame
from reknit.integrations.steps import Invocation
from reknit.startup import Guard


class ExplicitAdapter:
    """An object that the user hands to a framework's public hook."""

    guard: Guard | None = None  # None for the active one


def checked_guard(guard: Guard | None) -> Guard | None:
    """An adapter's `guard` argument, refused where it is written if it is something else."""
    if not isinstance(guard, Guard | None):
        raise TypeError(f"guard is a reknit.Guard, or None for the active one, not a {type(guard).__name__}")
    return guard


def state_of(guard: Guard | None) -> state.GuardState:
    """The state of the guard that an adapter serves."""
    return active_guard() if guard is None else guard._state()


def invocation(guard: Guard | None, name: str, session: str | None) -> Invocation:
    """The block of an agent's invocation. The session is used only if it opens a run, rather than a step."""
    outer = open_frame()
    is_step = outer is not None and (guard is None or outer.run.guard is state_of(guard))
    return Invocation(name, session=None if is_step else session, guard=None if guard is None else guard._state)


def within_run(guard: Guard | None, adapter: str) -> AbstractContextManager[object]:
    """Bracket one call of an adapter whose framework has no public hook around a whole invocation.

    Outside a run, every call would get a whole budget to itself. So if one is declared, the call is refused.
    """
    chosen = state_of(guard)
    outer = open_frame()
    if not chosen.on or (outer is not None and outer.run.guard is chosen):
        return nullcontext()
    opener = "reknit.run" if guard is None else "guard.run"
    why = f"{adapter} was used outside a run of its guard, where no limit holds over the invocation"
    problem = f"{why}; put `with {opener}(...)` around it"
    chosen.warn(problem)
    declared = chosen.settings.budget or chosen.settings.session_budget or (outer is not None and outer.limits)
    if declared and chosen.acts:
        raise BudgetExceeded(problem)
    return nullcontext() if guard is None else invocation(guard, adapter, None)
