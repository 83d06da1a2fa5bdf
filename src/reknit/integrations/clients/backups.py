"""The clients that an agent declares as `providers`. No library is imported here."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, Final, NamedTuple

from reknit.guard.model_calls.providers import DeclaredProvider

_EXAMPLE: Final = '{"spare": openai.AzureOpenAI(...)}'
# Each library's paths for the wire formats that it speaks.
PATHS: Final = {
    "openai": {"chat": "/chat/completions", "responses": "/responses", "embeddings": "/embeddings"},
    "anthropic": {"messages": "/v1/messages"},
    "groq": {"chat": "/openai/v1/chat/completions"},
}
_DEFAULT_HTTP_CLIENTS: Final = ("SyncHttpxClientWrapper", "AsyncHttpxClientWrapper")


class ClientKind(NamedTuple):
    """What sort of client an object is."""

    library: str
    is_async: bool


_KINDS: Final = {  # by the package and the name of a base class
    **{(library, "SyncAPIClient"): ClientKind(library, False) for library in PATHS},
    **{(library, "AsyncAPIClient"): ClientKind(library, True) for library in PATHS},
    ("google", "BaseApiClient"): ClientKind("google-genai", False),  # which makes both kinds of call
    ("botocore", "BaseClient"): ClientKind("Bedrock", False),
    ("aiobotocore", "AioBaseClient"): ClientKind("Bedrock", True),
    ("litellm", "LiteLLM"): ClientKind("LiteLLM", False),  # only its options are used, for both kinds of call
}


class ProviderClients:
    """One provider's clients: the sync one, the async one, or both."""

    def __init__(self, library: str, by_kind: dict[bool, Any], given: object) -> None:
        self._given = given  # google-genai closes a client's connections when nothing refers to it
        self.library = library
        self._by_kind = by_kind

    def client(self, *, is_async: bool) -> Any:
        """The client of this kind. If only the other was given, one with the same options, or None."""
        if is_async not in self._by_kind:
            self._by_kind[is_async] = _counterpart(self._by_kind[not is_async], self.library)
        return self._by_kind[is_async]


def declare_providers(given: object) -> dict[str, DeclaredProvider]:
    """The option `providers`. Raises a TypeError or a ValueError that says how to mend it."""
    if not isinstance(given, Mapping):
        raise TypeError(f"providers maps names to clients, as in {_EXAMPLE}, and is no {type(given).__name__}")
    return {name: _declare(name, clients) for name, clients in given.items()}


def client_at(provider: DeclaredProvider, own: object) -> Any:
    """The provider's client that can stand in for the caller's own, or else a string that says why none can."""
    clients: ProviderClients = provider.handle
    kind = kind_of(own)
    if kind is None or kind.library != clients.library:
        wanted = kind.library if kind else "their library"
        return f"the provider {provider.name} is a client of {clients.library}; give it one of {wanted}"
    client = clients.client(is_async=kind.is_async)
    if client is None:
        wanted = "async" if kind.is_async else "sync"
        return f"the provider {provider.name} has no {wanted} client; give it both, as a pair"
    return client


def kind_of(client: object) -> ClientKind | None:
    """None if an object is no client that Reknit can send with."""
    kind: Any = type(client)
    return _kind_of_class(kind)


@lru_cache(maxsize=64)
def _kind_of_class(own: type) -> ClientKind | None:
    for base in own.__mro__:
        if kind := _KINDS.get((base.__module__.partition(".")[0], base.__name__)):
            return kind
    return None


def _declare(name: object, given: object) -> DeclaredProvider:
    if not isinstance(name, str) or not name or name != name.strip():
        raise TypeError(f"a key of providers is a name with no spaces around it, as in {_EXAMPLE}")
    clients = list(given) if isinstance(given, tuple | list) and given else [given]
    by_kind = {}
    libraries = set()
    for outer in clients:
        client = getattr(outer, "_api_client", outer)  # google-genai's sends through this
        kind = kind_of(client)
        if kind is None or (kind.library == "Bedrock" and type(client).__name__ != "BedrockRuntime"):
            # its value may be or hold a key, so only its type is named
            found = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__name__}"
            libraries_known = ", ".join(dict.fromkeys(known.library for known in _KINDS.values()))
            raise TypeError(f"providers[{name!r}] is {found}; give it a client of {libraries_known}, as in {_EXAMPLE}")
        libraries.add(kind.library)
        by_kind[kind.is_async] = client
    if len(libraries) > 1 or len(by_kind) < len(clients):
        raise ValueError(f"providers[{name!r}] takes one client, or a sync and an async one of the same library")
    library = libraries.pop()
    url = _address_of(next(iter(by_kind.values())), library)
    return DeclaredProvider(name, ProviderClients(library, by_kind, clients), library, url)


def _address_of(client: Any, library: str) -> str:
    """Empty for LiteLLM, whose names for models choose the provider."""
    if library == "google-genai":
        return str(client._http_options.base_url)
    if library == "Bedrock":
        return str(client.meta.endpoint_url)
    return str(client.base_url) if library in PATHS else ""


def _counterpart(client: Any, library: str) -> Any:
    """The async client with a sync one's address, key and options, or the reverse; None if there can be none.

    The library's own `copy` lists the options, so it is run on a stand-in whose class makes the other kind.
    """
    if library not in PATHS:
        return None
    own = type(client)
    name = own.__name__.removeprefix("Async") if own.__name__.startswith("Async") else f"Async{own.__name__}"
    other = getattr(sys.modules[library], name, None)
    is_plain = own.__module__.partition(".")[0] == library and type(client._client).__name__ in _DEFAULT_HTTP_CLIENTS
    if other is None or not is_plain:  # a proxy or a certificate of the user's own would be lost
        return None

    def make(**options: Any) -> Any:
        # Azure's async client takes a sync source of tokens as well.
        may_stay = ("azure_ad_token_provider",) if name.startswith("Async") else ()
        if any(_holds_code(value) for key, value in options.items() if key not in may_stay):
            raise TypeError("a function is either sync or async")
        return other(**options)

    stand_in: Any = object.__new__(type(own.__name__, (own,), {"__class__": property(lambda self: make)}))
    vars(stand_in).update(vars(client), _client=None)
    with suppress(Exception):
        return stand_in.copy()
    return None


def _holds_code(value: object) -> bool:
    return any(map(callable, value)) if isinstance(value, list | tuple) else callable(value)
