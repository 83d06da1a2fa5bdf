"""What changes an incident is done by the leader. Any other replica hands it over, and waits for the outcome."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Final, ParamSpec, TypeVar, get_type_hints

import msgspec
from pydantic import validate_call
from pydantic_core import to_jsonable_python
from sqlalchemy.exc import SQLAlchemyError

from reknit.store.database import as_text
from reknit.store.replica_messages import ReplicaMessages
from reknit.supervisor.errors import NoLeader, Refused, UnknownTarget

if TYPE_CHECKING:
    from reknit.supervisor.replica import Supervisor

log = logging.getLogger("reknit.replicas")

LEADER_CALL_TIMEOUT_SECONDS: Final = 12.0  # seconds; a takeover fits in it
_POLL: Final = 0.05


_FAILURES: Final = {kind.__name__: kind for kind in (Refused, UnknownTarget, NoLeader)}


class Actor:
    """Someone on whose behalf incidents are changed."""

    def __init__(self, supervisor: "Supervisor", by: str = "reknit") -> None:
        self._supervisor = supervisor
        self._by = by


@dataclass(frozen=True, slots=True)
class _Request:
    name: str
    by: str
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class _Reply:
    result: Any = None
    failure: tuple[str, str] | None = None  # the exception's name and text


_A = TypeVar("_A", bound=Actor)
_P = ParamSpec("_P")
_T = TypeVar("_T")
_methods: dict[str, Callable[..., Any]] = {}


def on_leader(method: Callable[Concatenate[_A, _P], _T]) -> Callable[Concatenate[_A, _P], _T]:
    """Its arguments and its result cross as JSON, by their annotations."""
    _methods[method.__qualname__] = method

    @wraps(method)
    def call(actor: _A, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        supervisor = actor._supervisor
        if supervisor.replica_messages is None or supervisor.leading:
            return method(actor, *args, **kwargs)
        request = _Request(method.__qualname__, actor._by, *to_jsonable_python([args, kwargs], exclude_none=True))
        reply = _await(
            supervisor.replica_messages, supervisor.replica_messages.ask(as_text(request), supervisor.clock())
        )
        if reply.failure:
            raise _FAILURES[reply.failure[0]](reply.failure[1])
        result: _T = msgspec.convert(reply.result, get_type_hints(method)["return"])
        return result

    return call


def serve_leader_calls(supervisor: "Supervisor", replica_messages: ReplicaMessages) -> None:
    for id, text in replica_messages.take(since=supervisor.clock() - LEADER_CALL_TIMEOUT_SECONDS):
        try:
            request = msgspec.json.decode(text, type=_Request)
            kind = next(kind for kind in Actor.__subclasses__() if request.name.startswith(f"{kind.__name__}."))
            actor = kind(supervisor, request.by)
            method = validate_call(_methods[request.name])
            reply = _Reply(method(actor, *request.args, **request.kwargs))
        except (Refused, UnknownTarget, NoLeader) as error:
            reply = _Reply(failure=(type(error).__name__, str(error)))
        except Exception:
            log.exception("Another replica's request failed")
            reply = _Reply(failure=("NoLeader", "The leading replica failed at this; its log has the details."))
        replica_messages.answer(id, as_text(reply))


def _await(replica_messages: ReplicaMessages, id: str) -> _Reply:
    """The leader may act on it whether or not this replica can reach the database, so no error here says it failed."""
    deadline = time.monotonic() + LEADER_CALL_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL)
        with suppress(SQLAlchemyError):
            if (reply := replica_messages.reply_to(id)) is not None:
                return msgspec.json.decode(reply, type=_Reply)
    with suppress(SQLAlchemyError):
        if replica_messages.withdraw(id):
            raise NoLeader("No replica is leading, so nothing was done. Try again.")
    raise NoLeader("The leading replica has not answered, and may have done this. See `reknit cures` before you retry.")
