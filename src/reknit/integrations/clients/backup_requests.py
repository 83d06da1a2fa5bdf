"""Send a request that was made for one client of openai, anthropic or groq through a declared provider's client."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

from reknit.formats import Body

# Each library's paths for the wire formats that it speaks.
PATHS: Final = {
    "openai": {"chat": "/chat/completions", "responses": "/responses", "embeddings": "/embeddings"},
    "anthropic": {"messages": "/v1/messages"},
    "groq": {"chat": "/openai/v1/chat/completions"},
}
_RAW_RESPONSE: Final = "X-Stainless-Raw-Response"
# A call's other headers may hold the first provider's key, or name its account.
_PORTABLE_HEADERS: Final = ("accept", "anthropic-beta", "openai-beta")
_LIBRARYS_HEADERS: Final = ("x-stainless-", "____stainless_")
_PORTABLE_OPTIONS: Final = (
    *("timeout", "max_retries", "post_parser", "security", "stream_mode", "synthesize_event_and_data"),
    *("qualifiers", "span_name", "span_route", "span_attributes"),
)


def backup_options(options: Any, library: str, path: str, body: Body) -> Any:
    """A request for a backup's client, with nothing in it that could be meant for the first provider alone."""
    given = options.__dict__
    kept = {name: given[name] for name in _PORTABLE_OPTIONS if name in options.model_fields_set}
    if isinstance(options.headers, Mapping):
        kept["headers"] = {name: value for name, value in options.headers.items() if _is_portable(name.lower())}
    if options.url.endswith("?beta=true"):
        path += "?beta=true"
    return type(options).construct(method="post", url=path, json_data=body, **kept)


def _is_portable(header: str) -> bool:
    return header in _PORTABLE_HEADERS or header.startswith(_LIBRARYS_HEADERS)


def connection_error(library: str, response: Any, error: Exception) -> Exception:
    """What a library raises for this error of its HTTP client, when none of a response has been handed over."""
    module = sys.modules[library]
    is_timeout = any(kind.__name__ == "TimeoutException" for kind in type(error).__mro__)
    made: Exception = (module.APITimeoutError if is_timeout else module.APIConnectionError)(request=response.request)
    return made


def add_to_message(error: BaseException, note: str) -> None:
    """Make a client's error say more. It keeps its type, by which applications decide whether to try again."""
    with suppress(Exception):
        message = f"{error} (Reknit: {note})"
        error.args = (message, *error.args[1:])
        if isinstance(getattr(error, "message", None), str):
            error.message = message  # type: ignore[attr-defined]
