"""Tell Reknit's gateway that this process's guard has a call, so that it is counted and cured once."""

from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote

from reknit.guard.model_calls.call import ModelCall
from reknit.guard.options import supervisor_url
from reknit.protocol.gateway import (
    GUARDED_HEADER,
    KEY_HEADERS,
    PRIVATE_PREFIX,
    RUN_HEADER,
    SESSION_HEADER,
    TOKEN_HEADER,
)
from reknit.protocol.tokens import find_token

_PLACES: Final = frozenset(name.lower().encode() for name in (TOKEN_HEADER, *KEY_HEADERS))


def mark_for_gateway(request: Any, call: ModelCall) -> None:
    """Add the headers to an httpx request that carries Reknit's token. One for a provider has none, and is left."""
    if call.guard.scope is None:  # it reports to nobody, so the gateway must
        return
    if _has_token(request.headers) or f"/{PRIVATE_PREFIX}" in call.request.endpoint.url:
        request.headers[GUARDED_HEADER] = "1"
        request.headers.setdefault(RUN_HEADER, call.run.id)
        if call.run.session is not None:
            request.headers.setdefault(SESSION_HEADER, quote(call.run.session, safe=":@/+="))


def _has_token(headers: Any) -> bool:
    for name, value in headers.raw:  # noqa: SIM110 - a generator takes twice as long
        if name.lower() in _PLACES and _is_token(name, value):
            return True
    return False


@lru_cache(maxsize=64)
def _is_token(header: bytes, value: bytes) -> bool:
    key = value.decode(errors="replace").rpartition(" ")[2]
    is_own_header = header.lower() == TOKEN_HEADER.lower().encode()
    return is_own_header or key.startswith("rk_agent_") or key == find_token("agent", supervisor_url())
