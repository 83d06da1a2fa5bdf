"""Who may call the gateway, and which headers and credentials go on in each direction."""

import re
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple
from urllib.parse import unquote

from multidict import CIMultiDict, CIMultiDictProxy

from reknit.gateway.errors import Refusal
from reknit.gateway.providers import Upstream
from reknit.protocol.gateway import KEY_HEADERS, TOKEN_HEADER
from reknit.protocol.roles import ROLES

Headers = CIMultiDictProxy[str]

_HOP_BY_HOP: Final = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te", "trailer"}
    | {"transfer-encoding", "upgrade", "http2-settings"}
)
_NOT_SENT_ON: Final = _HOP_BY_HOP | {"host", "content-length", "expect"}
_NOT_SENT_BACK: Final = _HOP_BY_HOP | {"alt-svc"}
# Any other header could be a credential for the first provider.
_SENT_TO_A_BACKUP: Final = frozenset(
    {"content-type", "content-encoding", "accept", "accept-encoding", "user-agent", "traceparent", "tracestate"}
    | {"anthropic-version", "anthropic-beta", "openai-beta"}
)
_PARAMETERS_FOR_A_BACKUP: Final = ("alt", "api-version", "beta")
_ANY_TOKEN: Final = "|".join(rf"rk_{role}_[\w-]{{20}}" for role in ROLES)


class Outgoing(NamedTuple):
    """The headers and the query with which a request goes to one provider."""

    headers: CIMultiDict[str]
    query: str


class Credentials:
    """Checks a request's token, and keeps every token from going further.

    Args:
        accepts: Whether a token may use the gateway now.
        tokens: Gives all such tokens.
    """

    def __init__(self, accepts: Callable[[str], bool], tokens: Callable[[], Sequence[str]]) -> None:
        self._accepts = accepts
        self._tokens = tokens
        self._known: Sequence[str] = ()
        self._token_shapes = re.compile(_ANY_TOKEN)

    def check(self, headers: Headers, query: str) -> bool:
        """Raise a Refusal unless the request has a token. True if that is in its own header, not the key's place."""
        if (token := headers.get(TOKEN_HEADER)) is not None and self._accepts(token.strip()):
            return True
        keys = [headers[name].rpartition(" ")[2] for name in KEY_HEADERS if name in headers]
        keys += [unquote(pair[4:]) for pair in query.split("&") if pair.startswith("key=")]
        if any(map(self._accepts, keys)):
            return False
        raise Refusal(401, "token", f"send the agent token as the API key, or in the {TOKEN_HEADER} header")

    def outgoing(self, headers: Headers, query: str, provider: Upstream, key_header: str) -> Outgoing:
        """What goes to the provider that the client chose. `key_header` is for a client that filled in none."""
        has_token = self._finder()
        unwanted = _NOT_SENT_ON | _named_in_connection(headers)
        sent = CIMultiDict[str]()
        for name, value in headers.items():
            lower = name.lower()
            if not (lower in unwanted or lower.startswith("reknit-") or has_token(value)):
                sent.add(name, value)
        pairs = [pair for pair in query.split("&") if not has_token(unquote(pair))] if query else []
        if provider.key is not None:
            pairs = [pair for pair in pairs if not pair.startswith("key=")]
            _put_key(sent, provider.key, [name for name in KEY_HEADERS if name in headers] or [key_header])
        return Outgoing(sent, "&".join(pairs))

    def has_token(self, text: str) -> bool:
        """Whether the text holds one of Reknit's tokens."""
        return self._finder()(text) is not None

    def _finder(self) -> Callable[[str], re.Match[str] | None]:
        tokens = self._tokens()
        if tokens != self._known:
            self._known = tokens
            # A short token, as in a trial on a laptop, would be found inside any header.
            whole = [re.escape(one) if len(one) > 15 else rf"(?<![^ =]){re.escape(one)}$" for one in tokens]
            self._token_shapes = re.compile("|".join([_ANY_TOKEN, *whole]))
        return self._token_shapes.search


def for_backup(first: Outgoing, backup: Upstream, key_header: str) -> Outgoing:
    """What goes to another provider than the client chose: nothing that could be the first one's key."""
    sent = CIMultiDict([(name, value) for name, value in first.headers.items() if name.lower() in _SENT_TO_A_BACKUP])
    if backup.key is not None:
        _put_key(sent, backup.key, [key_header])
    pairs = [pair for pair in first.query.split("&") if pair.partition("=")[0] in _PARAMETERS_FOR_A_BACKUP]
    return Outgoing(sent, "&".join(pairs))


def for_client(headers: Headers) -> CIMultiDict[str]:
    """The headers of a provider's response that are about the response, and not about the connection."""
    kept = headers.copy()
    for name in (_NOT_SENT_BACK | _named_in_connection(headers)).intersection(map(str.lower, headers)):
        kept.popall(name, None)
    return kept


def _named_in_connection(headers: Headers) -> set[str]:
    return {name.strip() for name in headers.get("Connection", "").lower().split(",")}


def _put_key(headers: CIMultiDict[str], key: str, names: Sequence[str]) -> None:
    for name in names:
        headers[name] = f"Bearer {key}" if name == "Authorization" else key
