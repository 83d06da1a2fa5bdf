"""Send a request that was made for one client of openai, anthropic or groq through a declared provider's client."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import cache
from typing import Any, Final

from reknit.formats import Body, format_for
from reknit.guard.model_calls.unanswered import is_connection_error
from reknit.integrations.clients.backups import PATHS, kind_of

# A call's other headers may hold the first provider's key, or name its account.
_PORTABLE_HEADERS: Final = ("accept", "anthropic-beta", "openai-beta")
_LIBRARYS_HEADERS: Final = ("x-stainless-", "____stainless_")
_PORTABLE_OPTIONS: Final = (
    *("timeout", "max_retries", "post_parser", "security", "stream_mode", "synthesize_event_and_data"),
    *("qualifiers", "span_name", "span_route", "span_attributes"),
)


def backup_path(backup: Any, path: str) -> str | None:
    """The path at which a backup's client takes calls in the format of this one; None if it takes none."""
    kind = kind_of(backup)
    format = format_for(path)
    return PATHS[kind.library].get(format.name) if kind and format else None


def backup_options(options: Any, backup: Any, path: str, body: Body) -> Any:
    """A request for a backup's client, with nothing in it that could be meant for the first provider alone."""
    given = options.__dict__
    kept = {name: given[name] for name in _PORTABLE_OPTIONS if name in given}
    if isinstance(options.headers, Mapping):
        kept["headers"] = {name: value for name, value in options.headers.items() if _is_portable(name.lower())}
    query = "?beta=true" if options.url.endswith("?beta=true") else ""
    made = copy(_blank(type(options).construct))
    made.__dict__.update(kept, url=f"{backup_path(backup, path)}{query}", json_data=body, params={})
    return made


@cache
def _blank(construct: Callable[..., Any]) -> Any:
    """A library's options with nothing set. Making them takes several times as long as a copy."""
    return construct(method="post", url="")


def _is_portable(header: str) -> bool:
    return header in _PORTABLE_HEADERS or header.startswith(_LIBRARYS_HEADERS)


@contextmanager
def connection_errors(library: str, response: Any) -> Iterator[None]:
    """A block that reads a response before its caller has it, and so fails with the library's own errors."""
    try:
        yield
    except Exception as error:
        if not is_connection_error(error):
            raise
        module = sys.modules[library]
        is_timeout = any(kind.__name__ == "TimeoutException" for kind in type(error).__mro__)
        raise (module.APITimeoutError if is_timeout else module.APIConnectionError)(request=response.request) from error


def add_to_message(error: BaseException, note: str | None) -> None:
    """Make a client's error say more. It keeps its type, by which applications decide whether to try again."""
    if note is None or not isinstance(error, Exception):
        return
    with suppress(Exception):
        message = f"{error} (Reknit: {note})"
        error.args = (message, *error.args[1:])
        if isinstance(getattr(error, "message", None), str):
            error.message = message  # type: ignore[attr-defined]
