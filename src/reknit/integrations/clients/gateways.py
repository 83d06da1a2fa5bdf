"""Tell Reknit's gateway that this process's guard has a call, so that it is counted and cured once."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Final
from urllib.parse import quote

from reknit.formats.providers import provider_at
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.options import supervisor_url
from reknit.protocol.gateway import (
    DAY_CHARGED_HEADER,
    GUARDED_HEADER,
    KEY_HEADERS,
    PRIVATE_PREFIX,
    RUN_HEADER,
    SESSION_CHARGED_HEADER,
    SESSION_HEADER,
    TOKEN_HEADER,
    scope_name,
)
from reknit.protocol.tokens import find_token

_PLACES: Final = frozenset(name.lower().encode() for name in (TOKEN_HEADER, *KEY_HEADERS))


def may_reach_gateway(call: ModelCall) -> bool:
    """Not so for a call to a provider's own address, whose headers then need no search."""
    return provider_at(call.request.endpoint.url) is None


def gateway_headers(headers: Mapping[bytes, bytes], address: str, call: ModelCall) -> dict[str, str]:
    """The headers to add to a request that carries Reknit's token, given its own by their names in lower case."""
    scope = call.guard.scope
    if scope is None:  # it reports to nobody, so the gateway must
        return {}
    if not (_has_token(headers) or f"/{PRIVATE_PREFIX}" in address):
        return {}
    run = call.run
    added = {GUARDED_HEADER: "1", RUN_HEADER: run.id}
    if run.session is not None:
        added[SESSION_HEADER] = quote(run.session, safe=":@/+=")
    if call.today is not None:
        added[DAY_CHARGED_HEADER] = scope_name(*scope)
    if run.session_tally is not None and run.session_tally.budgeted:
        added[SESSION_CHARGED_HEADER] = scope_name(*scope)
    return added


def _has_token(headers: Mapping[bytes, bytes]) -> bool:
    for name in _PLACES:  # noqa: SIM110 - a generator takes twice as long
        if name in headers and _is_token(name, headers[name]):
            return True
    return False


@lru_cache(maxsize=64)
def _is_token(header: bytes, value: bytes) -> bool:
    key = value.decode(errors="replace").rpartition(" ")[2]
    is_own_header = header == TOKEN_HEADER.lower().encode()
    return is_own_header or key.startswith("rk_agent_") or key == find_token("agent", supervisor_url())
