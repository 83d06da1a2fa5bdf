"""The subprocess's guard. It sends forks' telemetry, but is no agent of the service.

An agent's runs are expected to count, and a fork's do not: the supervisor would take the service for silent.
"""

from contextlib import ExitStack
from uuid import uuid4

from reknit import startup
from reknit.core import workers
from reknit.guard import state
from reknit.guard.state import Guard, Settings
from reknit.rewind.names import FORKS_SERVICE
from reknit.rewind.telemetry import Target


class Reporting:
    def __init__(self, stack: ExitStack) -> None:
        self.guard, self._stack, self._started = Guard(Settings()), stack, False
        state.stand_in = self._configured

    def _configured(self, settings: Settings) -> Guard:
        """The graph's own `reknit.init` gives its prices and its tools' options, and connects nothing."""
        self.guard.settings = settings
        return self.guard

    def begin(self, target: Target) -> None:
        """Before each fork or search. All of them report as the first one's service."""
        from reknit.client.connection import Connection  # late: a timeline needs no exporter
        from reknit.telemetry.pipeline import Pipeline, describe

        state.guard = guard = self.guard
        if self._started:
            return
        resource = describe(target.service or FORKS_SERVICE, None, target.environment, str(uuid4()))
        post = Connection(startup._url()).post
        pipeline = Pipeline(resource, post, log_level=None, content=guard.settings.capture_content)
        guard.emit, self._started = pipeline.emit, True
        pipeline.start()
        self._stack.callback(workers.finish, pipeline.senders)
        self._stack.callback(workers.finish, [pipeline.sorter])  # which comes first
