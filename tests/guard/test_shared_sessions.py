"""Sessions' totals are sent to the supervisor while the collector ends dropped streams."""

import gc
from itertools import count

from reknit.guard.client.poller import LeasePoller
from reknit.guard.limits.budgets import Tally
from reknit.guard.state import GuardState, Settings
from reknit.protocol.leases import Pull, PullReply


def test_a_session_that_the_collector_shares_again_does_not_lose_the_report():
    guard = GuardState(Settings(), clock=lambda: 0.0)
    shared = guard.sessions.shared
    shared.update({f"session {number}": (Tally(), 0.0) for number in range(5000)})
    pulls = []
    numbers = count()

    def send(pull):
        pulls.append(pull)
        return PullReply(revision="")

    def end_dropped_stream(phase, details):
        shared[f"idle session {next(numbers)}"] = (Tally(), 0.0)

    poller = LeasePoller(guard, Pull(agent="process", service="shop", environment="test"), send)
    gc.callbacks.append(end_dropped_stream)
    try:
        poller._share()
    finally:
        gc.callbacks.remove(end_dropped_stream)
    assert "session 0" in pulls[0].spent
