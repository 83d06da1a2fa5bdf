"""Which guard a call belongs to."""

from reknit.guard import state
from reknit.guard.state import Guard


def active_guard() -> Guard:
    """The guard that a call made here belongs to."""
    return state.guard
