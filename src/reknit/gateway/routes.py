"""From a request's path to its service, its provider and its wire format."""

import re
from collections.abc import Mapping
from typing import Final, NamedTuple
from urllib.parse import quote, unquote

from reknit.config.gateway import NAME
from reknit.formats import WireFormat, format_for
from reknit.formats.turns import Turns, turns_of
from reknit.gateway.errors import Refusal
from reknit.gateway.providers import Upstream

# Servers differ in what they take for a separator, and in how often they decode.
_LEAVES_BASE: Final = re.compile(r"[/\\]\.{1,2}(?:[/\\;]|$)|[\x00-\x1f]|%(?:2e|2f|5c|25)", re.IGNORECASE)
_SEPARATORS: Final = re.compile(r"[/\\]+")


class Route(NamedTuple):
    """What the path `/SERVICE/PROVIDER/...` says."""

    service: str
    provider: Upstream
    path: str  # at the provider, as the client spelled it
    plain_path: str  # as a lenient server would read it, so that no spelling of a model call escapes the guard
    format: WireFormat | None  # of a POST
    turns: Turns | None


def read_route(path: str, providers: Mapping[str, Upstream]) -> Route:
    """The route of a path that is still percent-encoded. Raises Refusal."""
    service, _, rest = path.removeprefix("/").partition("/")
    name = rest.partition("/")[0]
    provider = providers.get(name)
    if provider is None or not NAME.fullmatch(service):
        known = ", ".join(providers)
        raise Refusal(404, "no_route", f"the base address is /SERVICE/PROVIDER, and the providers are {known}")
    added = rest.removeprefix(name)
    if leaves_base(added):
        raise Refusal(400, "bad_path", "a path may not lead out of the provider's address")
    plain_path = _SEPARATORS.sub("/", unquote(provider.path + added)).rstrip("/")
    format = format_for(plain_path) or format_for(_loosely(plain_path))
    turns = turns_of(format) if format else None
    return Route(service, provider, provider.path + added, plain_path, format, turns)


def _loosely(path: str) -> str:
    """A path as lenient servers read it: in any case, and without parameters or spaces at its end."""
    return path.partition(";")[0].lower().rstrip("/ ")


def moved_path(plain_path: str, first: Upstream, provider: Upstream) -> str:
    """The path at a provider for one at the first, which a cure may have given another model. Raises Refusal."""
    path = quote(plain_path, safe="/:@%")
    if leaves_base(path):
        raise Refusal(400, "bad_path", "the model's name would lead out of the provider's address")
    return path if provider is first else provider.path + path.removeprefix(first.path)


def leaves_base(path: str) -> bool:
    """Whether some server could read a path as going up from where it starts."""
    return _LEAVES_BASE.search(unquote(path)) is not None
