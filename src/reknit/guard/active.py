"""Which guard a call belongs to."""

from reknit.guard import state
from reknit.guard.runs import current, open_frame
from reknit.guard.state import GuardState


def active_guard(outside: GuardState | None = None) -> GuardState:
    """The guard that a call made here belongs to: that of the run which it is in.

    Outside any run it belongs to `outside`, or else to the default guard.
    """
    frame = current.get()
    if frame is not None and frame.run.guard.standalone and frame.run.binds_calls():
        return frame.run.guard
    # A run of the default guard follows `reknit.init` and `reknit.testing`, which replace that guard.
    if outside is None or (state.guard.on and open_frame() is not None):
        return state.guard
    return outside
