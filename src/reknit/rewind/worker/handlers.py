"""In the subprocess: each request as a call of the engine."""

import traceback
from contextlib import ExitStack

import msgspec

from reknit.config.graphs import Graph
from reknit.rewind.engine import Engine
from reknit.rewind.errors import RewindError
from reknit.rewind.worker.importing import refusing_side_effects
from reknit.rewind.worker.isolation import CALLS, WorkerReply
from reknit.rewind.worker.loading import load
from reknit.rewind.worker.reporting import WorkerGuard


class RequestHandler:
    """Turns the parent's requests into calls of the engine.

    The graph is loaded with the first request, so that what goes wrong has a reply to go in.
    """

    def __init__(self, settings: bytes, stack: ExitStack) -> None:
        self._settings = Graph.model_validate(msgspec.json.decode(settings))
        self._stack = stack
        self._engine: Engine | None = None
        self._worker_guard = WorkerGuard(stack)

    def handle(self, request: bytes) -> bytes:
        """The reply to one request, which holds its result or its error."""
        try:
            reply = WorkerReply(result=msgspec.Raw(msgspec.json.encode(self._call(request))))
        except (Exception, SystemExit) as error:
            reply = _refusal(error)
        return msgspec.json.encode(reply)

    def _call(self, request: bytes) -> object:
        if self._engine is None:
            with refusing_side_effects(self._worker_guard.guard):
                engine = load(self._settings, self._stack)
            self._engine = engine  # only now: a script may have swallowed its refusal
        name, _, given = request.decode().partition(" ")
        arguments = msgspec.json.decode(given, type=CALLS[name][0])
        if name in ("fork", "search"):
            self._worker_guard.begin(arguments[0].target)
        return getattr(self._engine, name)(*arguments)


def _refusal(error: BaseException) -> WorkerReply:
    message = str(error)
    if not isinstance(error, RewindError):
        lines = (line for line in traceback.format_exception(error, limit=-3) if '"<frozen ' not in line)
        message = f"The graph could not be used:\n{''.join(lines)}".strip()
    return WorkerReply(
        result=msgspec.Raw(b"null"), error=message.encode(errors="replace").decode(), kind=type(error).__name__
    )
