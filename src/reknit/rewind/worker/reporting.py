"""The subprocess's guard. It sends forks' telemetry, but is no agent of the service.

An agent's runs are expected to count, and a fork's do not: the supervisor would take the service for silent.
"""

from contextlib import ExitStack
from uuid import uuid4

from reknit.common import background
from reknit.guard import state
from reknit.guard.options import supervisor_url
from reknit.guard.state import GuardState, Settings
from reknit.rewind.names import FORKS_SERVICE
from reknit.rewind.requests import Target


class WorkerGuard:
    """The subprocess's guard, and the export of its forks' telemetry."""

    def __init__(self, stack: ExitStack) -> None:
        self.guard = GuardState(Settings())
        self._stack = stack
        self._started = False
        state.stand_in = self._configured

    def _configured(self, settings: Settings) -> GuardState:
        """The graph's own `reknit.init` gives its prices and its tools' options, and connects nothing."""
        self.guard.settings = settings
        return self.guard

    def begin(self, target: Target) -> None:
        """Start exporting, before each fork or search. All of them report as the first one's service."""
        from reknit.guard.client.connection import Connection  # late: a timeline needs no exporter
        from reknit.guard.telemetry.pipeline import Pipeline, describe

        state.guard = guard = self.guard
        if self._started:
            return
        resource = describe(target.service or FORKS_SERVICE, None, target.environment, str(uuid4()))
        post = Connection(supervisor_url()).post
        pipeline = Pipeline(resource, post, log_level=None, content=guard.settings.capture_content)
        guard.emit = pipeline.emit
        self._started = True
        pipeline.start()
        self._stack.callback(background.finish, pipeline.senders)
        self._stack.callback(background.finish, [pipeline.sorter])  # which comes first
