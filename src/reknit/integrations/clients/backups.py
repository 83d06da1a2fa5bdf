"""The clients that an agent declares as `providers`. No library is imported here."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from reknit.guard.model_calls.providers import DeclaredProvider

_EXAMPLE: Final = '{"spare": openai.AzureOpenAI(...)}'
_FORMATS: Final = {
    "openai": ("chat", "responses", "embeddings"),
    "anthropic": ("messages",),
    "groq": ("chat",),
}
_IS_ASYNC: Final = {"SyncAPIClient": False, "AsyncAPIClient": True}
_DEFAULT_HTTP_CLIENTS: Final = ("SyncHttpxClientWrapper", "AsyncHttpxClientWrapper")


class ProviderClients:
    """One provider's clients: the sync one, the async one, or both."""

    def __init__(self, library: str, by_kind: dict[bool, Any]) -> None:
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


def kind_of(client: object) -> tuple[str, bool] | None:
    """A client's library, and whether it is async; None if it is of no library that Reknit can send with."""
    for base in type(client).__mro__:
        library = base.__module__.partition(".")[0]
        if base.__name__ in _IS_ASYNC and library in _FORMATS:
            return library, _IS_ASYNC[base.__name__]
    return None


def _declare(name: object, given: object) -> DeclaredProvider:
    if not isinstance(name, str) or not name or name != name.strip():
        raise TypeError(f"a key of providers is a name with no spaces around it, as in {_EXAMPLE}")
    clients = list(given) if isinstance(given, tuple | list) and given else [given]
    by_kind = {}
    libraries = set()
    for client in clients:
        kind = kind_of(client)
        if kind is None:  # its value may be or hold a key, so only its type is named
            found = f"the class {client.__name__}" if isinstance(client, type) else f"a {type(client).__name__}"
            raise TypeError(
                f"providers[{name!r}] is {found}; give it a client of {', '.join(_FORMATS)}, as in {_EXAMPLE}"
            )
        libraries.add(kind[0])
        by_kind[kind[1]] = client
    if len(libraries) > 1 or len(by_kind) < len(clients):
        raise ValueError(f"providers[{name!r}] takes one client, or a sync and an async one of the same library")
    library = libraries.pop()
    return DeclaredProvider(name, ProviderClients(library, by_kind), _FORMATS[library])


def _counterpart(client: Any, library: str) -> Any:
    """The async client with a sync one's address, key and options, or the reverse; None if there can be none.

    The library's own `copy` lists the options, so it is run on a stand-in whose class makes the other kind.
    """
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
