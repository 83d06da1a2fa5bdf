"""Whether a write that failed may have had its effect all the same. It may, unless it is known not to have.

Errors are matched by name, since every client has its own.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from traceback import walk_tb
from typing import Final

_NO_CONNECTION: Final = re.compile(
    "ConnectionRefused|ConnectError|ConnectTimeout|ConnectionTimeoutError|PoolTimeout|NewConnectionError|gaierror"
    "|NameResolutionError|ClientConnectorError|EndpointConnectionError|SSLCertVerificationError|UnsupportedProtocol"
)
# A client's own wrappers, which keep their cause as the context.
_WRAPPERS: Final = frozenset({"ConnectionError", "MaxRetryError", "URLError", "APIConnectionError", "SSLError"})
_LOST_ANSWER: Final = re.compile(
    "ReadTimeout|WriteTimeout|ConnectionReset|ConnectionAborted|BrokenPipe|Disconnected|ProtocolError|ReadError"
    "|WriteError|IncompleteRead|ChunkedEncoding"
)
_SAYS_UNKNOWN: Final = re.compile(
    r"timed?[ _-]?out|deadline exceeded|internal server error|bad gateway|(?:http|status|code|error)\W{1,4}5\d\d\b"
    r"|service unavailable|\b5\d\d server error|connection ?(?:reset|aborted|closed|lost)|disconnected|broken ?pipe",
    re.IGNORECASE,
)
_BAD_ARGUMENTS: Final = frozenset({"ValidationError", "ModelBehaviorError"})
_FRAMEWORKS: Final = frozenset({"reknit", "pydantic", "langchain_core", "langgraph", "agents", "asyncio", "contextlib"})
# What frameworks raise for an MCP result that says that the call failed.
_MCP_FAILURES: Final = frozenset({"ToolException", "ModelRetry", "ToolFailed", "ToolError"})
REFUSED: Final = range(400, 499)  # 499 is a proxy's note that the client left
# A tool that fails as it asks a model, or that raises a status for its own caller, may have written before.
_MODEL_CLIENTS: Final = frozenset({"openai", "anthropic", "groq", "litellm"})
_WEB_FRAMEWORKS: Final = frozenset({"fastapi", "starlette", "rest_framework", "litestar"})
_LONGEST_CHAIN: Final = 10


def may_have_happened(
    failure: object, not_done_on: tuple[type[BaseException], ...] = (), *, after_write: bool = False
) -> bool:
    """Whether a call that failed, with this error or this result, may have had its effect.

    With `after_write`, it had already sent something that was not turned away.
    """
    if not isinstance(failure, BaseException) or _is_mcp_result(failure):
        return (_status(failure) or 0) >= 500 or bool(_SAYS_UNKNOWN.search(str(failure)[:2000]))
    if isinstance(failure, not_done_on) or _has_bad_arguments(failure):
        return False
    # A tool that tries again may be refused only because its first try got through.
    if after_write or any(_lost_its_answer(error) for error in _chain(failure, causes_only=False)):
        return True
    causes = list(_chain(failure, causes_only=True))
    if any(type(error).__module__.partition(".")[0] in _MODEL_CLIENTS for error in causes):
        return True
    return not any(map(_was_turned_away, causes))


def _chain(first: BaseException, *, causes_only: bool) -> Iterator[BaseException]:
    """An error and those behind it. One that was merely being handled says nothing of what the tool did next."""
    error: BaseException | None = first
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        follows_context = not causes_only or type(error).__name__ in _WRAPPERS
        error = error.__cause__ or (error.__context__ if follows_context else None)


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(error).__mro__)


def _was_turned_away(error: BaseException) -> bool:
    is_own_answer = type(error).__module__.partition(".")[0] in _WEB_FRAMEWORKS
    return _is_named(error, _NO_CONNECTION) or (_status(error) in REFUSED and not is_own_answer)


def _lost_its_answer(error: BaseException) -> bool:
    return _is_named(error, _LOST_ANSWER) or (_status(error) or 0) >= 500


def _status(failure: object) -> int | None:
    """The HTTP status, where httpx, requests, aiohttp, urllib, Stripe or boto3 keep it."""
    with suppress(Exception):  # an exception's own attributes may raise
        response = getattr(failure, "response", None)
        found = [getattr(failure, name, None) for name in ("status_code", "http_status", "status")]
        found.append(getattr(response, "status_code", None))
        if isinstance(response, dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        return next((status for status in found if isinstance(status, int)), None)
    return None


def _passed_through(error: BaseException) -> list[tuple[str, str]]:
    """The module and the name of each function in its traceback."""
    return [(str(code.f_globals.get("__name__")), code.f_code.co_name) for code, _ in walk_tb(error.__traceback__)]


def _has_bad_arguments(error: BaseException) -> bool:
    """Whether a framework refused the arguments before it entered the tool."""
    if type(error).__name__ not in _BAD_ARGUMENTS:
        return False
    places = _passed_through(error)
    before_the_tool = (module.partition(".")[0] in _FRAMEWORKS and name != "_format_output" for module, name in places)
    return bool(places) and all(before_the_tool)


def _is_mcp_result(error: BaseException) -> bool:
    if _MCP_FAILURES.isdisjoint(kind.__name__ for kind in type(error).__mro__):
        return False
    return any(
        module.startswith(("langchain_mcp", "langchain.mcp", "pydantic_ai.mcp")) for module, _ in _passed_through(error)
    )
