"""The providers and backups that an agent declares, and the checks on them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from reknit.formats.families import family_of, why_not_served
from reknit.guard.model_calls.endpoint import Endpoint

_EXAMPLE: Final = '{"gpt-4o": ("spare", "gpt-4.1")}'


@dataclass(frozen=True, slots=True)
class DeclaredProvider:
    """A provider that a request may be sent to, in place of the one that its caller chose."""

    name: str
    handle: Any = field(repr=False)  # what a driver sends with; the guard never looks into it
    library: str | None = None  # whose calls it takes, if it is a client
    url: str = ""  # its base address, if that is known


class Backup(NamedTuple):
    """Where a model's calls go when it fails."""

    provider: str | None  # None is the caller's own
    model: str


class Destination(NamedTuple):
    """A model at a provider, as one request can reach it."""

    provider: DeclaredProvider | None  # None is the caller's own
    endpoint: Endpoint
    model: str

    def __str__(self) -> str:
        return self.model if self.provider is None else f"{self.model} at {self.provider.name}"


# A driver's way to a model at a declared provider: the endpoint there, or else why it cannot send this request there.
# For the provider that the caller chose, it gives the very endpoint that the exchange was made with.
Reach = Callable[[DeclaredProvider, str], Endpoint | str]


def read_failover(given: object, providers: Mapping[str, DeclaredProvider]) -> dict[str, Backup]:
    """The option `failover`. Raises a TypeError or a ValueError that says how to mend it."""
    if not isinstance(given, Mapping):
        raise TypeError(f"failover maps each model to its backup, as in {_EXAMPLE}, and is no {type(given).__name__}")
    backups = {model: _read_backup(model, backup, providers) for model, backup in given.items()}
    in_use = {backup.provider for backup in backups.values()}
    others = [provider for provider in providers.values() if provider.name not in in_use]
    for model, backup in backups.items():
        if backup.provider is not None:
            _check_library(model, providers[backup.provider], others)
            if why := why_not_served(backup.model, providers[backup.provider].url):
                raise ValueError(f"failover[{model!r}]: the provider {backup.provider!r} {why}")
    return backups


def _read_backup(model: object, given: object, providers: Mapping[str, DeclaredProvider]) -> Backup:
    if not _is_name(model):
        raise TypeError(f"a key of failover is the name of a model, as in {_EXAMPLE}, not {model!r}")
    where = f"failover[{model!r}]"
    pair = (None, given) if isinstance(given, str) else given
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{where} takes a provider's name and a model, as in {_EXAMPLE}")
    provider, replacement = pair
    if not (_is_name(replacement) and (provider is None or _is_name(provider))):
        raise TypeError(f"{where} takes two names with no outer spaces, as in {_EXAMPLE}; put clients in providers")
    if provider is None and replacement in providers:
        raise ValueError(f"{where} names a provider and no model; write ({replacement!r}, {model!r})")
    if provider is None and replacement == model:
        raise ValueError(f"{where} maps the model to itself; name another model, or a provider: ('spare', {model!r})")
    if provider is not None and provider not in providers:
        advice = _advice(provider, replacement, providers)
        raise ValueError(f"{where} names the provider {provider!r}, which is not declared; {advice}")
    return Backup(provider, replacement)


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != "" and value == value.strip()


def _advice(provider: str, model: str, declared: Collection[str]) -> str:
    from difflib import get_close_matches

    if model in declared:
        return f"the provider comes first: ({model!r}, {provider!r})"
    if near := get_close_matches(provider, declared, 1, 0.7):
        return f"did you mean {near[0]!r}?"
    return "add it to providers" + (f", or use one of {sorted(declared)}" if declared else "")


def _check_library(model: str, backup: DeclaredProvider, others: list[DeclaredProvider]) -> None:
    """A proxy may serve a model in any format, and a declared client that is no backup is taken as such a one."""
    family = family_of(model)
    if family is None or backup.library in (None, "LiteLLM", *family.libraries):
        return
    if not any(other.library == backup.library for other in others):
        raise ValueError(
            f"failover[{model!r}]: the provider {backup.name!r} does not speak {family.owner}'s wire format, and "
            f"requests are not translated; give it a client of {family.libraries[0]}. If you do call {model} with "
            f"{backup.library}, as through a proxy, add the client that you call it with to providers as well"
        )
