"""What changes an incident is done by the leader. Any other replica hands it over, and waits for the outcome."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from pydantic_core import to_jsonable_python
from sqlalchemy.exc import SQLAlchemyError

from reknit.store.database import as_text
from reknit.store.replica_messages import ReplicaMessages
from reknit.supervisor.errors import NoLeader, Refused, UnknownTarget

log = logging.getLogger("reknit.replicas")

LEADER_CALL_TIMEOUT_SECONDS: Final = 12.0  # seconds; a takeover fits in it
_POLL: Final = 0.05


_FAILURES: Final = {kind.__name__: kind for kind in (Refused, UnknownTarget, NoLeader)}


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


# Takes the leading supervisor, who is asking, and the call's arguments.
Handler = Callable[[Any, str, list[Any], dict[str, Any]], Any]
HANDLERS: Final[dict[str, Handler]] = {}  # by the call's name


def call_leader(
    replica_messages: ReplicaMessages, name: str, by: str, args: Sequence[Any], kwargs: Mapping[str, Any], now: float
) -> Any:
    """Have the leader make a call, and give its result as JSON or raise its refusal."""
    request = _Request(name, by, *to_jsonable_python([args, kwargs], exclude_none=True))
    reply = _await(replica_messages, replica_messages.ask(as_text(request), now))
    if reply.failure:
        kind, text = reply.failure
        raise _FAILURES[kind](text)
    return reply.result


def serve_leader_calls(leader: object, replica_messages: ReplicaMessages, now: float) -> None:
    """Make the calls that other replicas have left, and answer each."""
    for id, text in replica_messages.take(since=now - LEADER_CALL_TIMEOUT_SECONDS):
        try:
            request = msgspec.json.decode(text, type=_Request)
            reply = _Reply(HANDLERS[request.name](leader, request.by, request.args, request.kwargs))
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
