"""In the subprocess: each request as a call of the engine."""

import os
import traceback
from contextlib import ExitStack

import msgspec

from reknit import startup
from reknit.config.graphs import Graph
from reknit.guard import state
from reknit.rewind.engine import Engine
from reknit.rewind.errors import RewindError
from reknit.rewind.isolation import CALLS, Reply
from reknit.rewind.loading import load
from reknit.rewind.names import FORKS_SERVICE


class Answerer:
    """The graph is loaded with the first request, so that what goes wrong has a reply to go in."""

    def __init__(self, settings: bytes, stack: ExitStack) -> None:
        self._settings, self._stack = Graph.model_validate(msgspec.json.decode(settings)), stack
        self._engine: Engine | None = None

    def answer(self, request: bytes) -> bytes:
        try:
            self._engine = self._engine or load(self._settings, self._stack)
            reply = _call(self._engine, request)
        except (Exception, SystemExit) as error:
            reply = _refusal(error)
        return msgspec.json.encode(reply)


def _call(engine: Engine, request: bytes) -> Reply:
    name, _, given = request.decode().partition(" ")
    arguments = msgspec.json.decode(given, type=CALLS[name][0])
    if name in ("fork", "search") and state.guard is state.IDLE:
        startup.init(service=arguments[0].target.service or os.environ.get("OTEL_SERVICE_NAME") or FORKS_SERVICE)
    return Reply(result=msgspec.Raw(msgspec.json.encode(getattr(engine, name)(*arguments))))


def _refusal(error: BaseException) -> Reply:
    message = str(error)
    if not isinstance(error, RewindError):
        message = f"The graph could not be used:\n{''.join(traceback.format_exception(error, limit=-3))}".strip()
    return Reply(
        result=msgspec.Raw(b"null"), error=message.encode(errors="replace").decode(), kind=type(error).__name__
    )
