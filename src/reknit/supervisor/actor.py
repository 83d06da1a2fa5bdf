"""The base of whatever changes incidents on someone's behalf, from any replica."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import msgspec
from pydantic import validate_call

from reknit.supervisor.cluster.leader_calls import HANDLERS, call_leader
from reknit.supervisor.replica import Supervisor


class Actor:
    """Someone on whose behalf incidents are changed."""

    def __init__(self, supervisor: Supervisor, by: str = "reknit") -> None:
        self._supervisor = supervisor
        self._by = by


_A = TypeVar("_A", bound=Actor)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def on_leader(method: Callable[Concatenate[_A, _P], _T]) -> Callable[Concatenate[_A, _P], _T]:
    """Make an actor's method run on the leader. Its arguments and its result cross as JSON, by their annotations."""
    name = method.__qualname__

    def serve(leader: Supervisor, by: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kind = next(kind for kind in Actor.__subclasses__() if name.startswith(f"{kind.__name__}."))
        validated: Callable[..., Any] = validate_call(method)
        return validated(kind(leader, by), *args, **kwargs)

    @wraps(method)
    def call(actor: _A, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        supervisor = actor._supervisor
        if supervisor.replica_messages is None or supervisor.leading:
            return method(actor, *args, **kwargs)
        answer = call_leader(supervisor.replica_messages, name, actor._by, args, kwargs, supervisor.clock())
        result: _T = msgspec.convert(answer, get_type_hints(method)["return"])
        return result

    HANDLERS[name] = serve
    return call
