"""Pages update every two seconds, in every open tab, which an outside evidence source should not feel."""

from collections.abc import Callable, Hashable
from typing import Any, Final, TypeVar, cast

from fastapi import Request

from reknit.server.services import Services

KEPT_SECONDS: Final = 15.0

_Answer = TypeVar("_Answer")


def recent(request: Request, key: Hashable, read: Callable[[], _Answer]) -> _Answer:
    """What `read` gave for this key a moment ago, or else gives now. The embedded store is always read."""
    services: Services = request.app.state.services
    if services.evidence is services.embedded:
        return read()
    now = services.supervisor.clock()
    kept: dict[Hashable, tuple[float, Any]] = request.app.state.recent
    for old, (at, _) in kept.copy().items():
        if not at <= now < at + KEPT_SECONDS:
            kept.pop(old, None)
    found = kept.get(key)
    if found is None:
        answer = read()
        found = (services.supervisor.clock(), answer)
        kept[key] = found
    return cast(_Answer, found[1])
