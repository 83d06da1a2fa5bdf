"""`reknit.Run`: what the code inside a run can do with it."""

from typing import Any, Final

from reknit.guard import runs
from reknit.guard.large_values import is_large
from reknit.guard.telemetry.spans import attribute
from reknit.protocol import names

_RESERVED: Final = frozenset({names.KIND, names.RUN_ID, names.RUN_NAME, names.SESSION, names.TREATED, names.HOLDOUT})


class Run:
    """One piece of work, as `reknit.run` gives it. It is not made directly.

    Example:
        with reknit.run("answer") as run:
            run.set(customer_tier="gold")
            run.score("answered", 1)
    """

    __slots__ = ("_state",)

    def __init__(self, state: runs.RunState) -> None:
        self._state = state

    @property
    def id(self) -> str:
        """The run's id, for `reknit.score` and `reknit runs ID`."""
        return self._state.id

    def score(self, name: str, value: float) -> None:
        """Record how good the outcome was, from 0 to 1."""
        self._state.score(name, value)

    def fail(self, reason: str) -> None:
        """Count the run as failed, though it raises nothing. The reason is exported."""
        self._state.fail(reason)

    def set(self, **attributes: Any) -> None:
        """Put attributes of your own on the run's span. They are exported."""
        for key, value in attributes.items():
            if key in _RESERVED:
                self._state.guard.warn(f"run.set cannot change {key}, which the guard sets")
            elif is_large([self._state.span.attributes, attribute(value)]):  # a receiver would refuse the whole span
                self._state.guard.warn("run.set keeps about a megabyte of attributes on a run, and drops the rest")
            else:
                self._state.span.set_attribute(key, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other._state is self._state

    def __hash__(self) -> int:
        return hash(self._state)

    def __repr__(self) -> str:
        return f"<reknit.Run {self._state.name!r} {self.id}>"


def state_of(run: Run) -> runs.RunState:
    """The guard's own record of a run."""
    return run._state
