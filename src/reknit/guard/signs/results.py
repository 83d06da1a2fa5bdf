"""The sign of a tool's result: whether it is empty, or an error in disguise."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

import msgspec

from reknit.formats.members import members_of
from reknit.protocol import signs

_OPENING: Final = 200  # characters
_LONGEST_PARSED: Final = 2048  # characters of JSON; a longer result has something to say
_DEEPEST: Final = 4  # wrappers around a result
_MOST_MEMBERS: Final = 16  # of an object that only wraps a result

_SAYS_ERROR: Final = re.compile(
    r"(?:(?:\w++\.)*\w++(?:(?<=Error)|(?<=Exception))"  # a class's name, read without going back
    r"|(?i:(?:an |tool |api |http |internal |server )?(?:error|exception)))"
    r"(?:\s*[:(]|\s*$| [45]\d\d\b|\s(?i:executing|calling|in|while|occurred)\b)"
    r"|Traceback \(most recent|Failed to "
    r"|(?i:(?:503 |the )?service (?:is )?(?:temporarily |currently )?unavailable)(?:[.,:;!]|\s*$)"
    r"""|\{\s*["']error["']\s*:\s*(?:[Tt]rue|["'{][^"'}]|\{["']|\w*(?:Error|Exception|Timeout)\()"""
)
# MCP's flag. Escaped, it is quoted content.
_IS_ERROR: Final = re.compile(r"""(?<!\\)["']is(?:Error|_error)["']\s*:\s*[Tt]rue""")
_SAYS_NOTHING: Final = re.compile(
    r"(?:null|none|n/a|nothing(?: was)? found|not found"
    r"|no (?:\w+ ){0,4}(?:results?|matches|found)\b[^\n.;:]{0,80})\.?\s*",
    re.IGNORECASE,
)
_NO_ERROR: Final = ("none", "null", "ok", "false")
_FINDINGS: Final = frozenset(
    {
        *("results", "result", "items", "data", "hits", "documents", "docs", "matches", "rows", "records"),
        *("entries", "chunks", "content", "output"),
    }
)
# Members that tell of the call itself. Beside any other, an error is part of a record that was fetched.
_ENVELOPE: Final = frozenset(
    {
        *("error", "errors", "status", "success", "ok", "code", "status_code", "statusCode", "error_code"),
        *("error_type", "error_message", "type", "message", "msg", "detail", "details", "reason", "query", "url"),
        *("request_id", "requestId", "trace_id", "timestamp", "retry_after", "retryable"),
    }
)


def sign_of_result(result: object) -> str:
    """OK, EMPTY or ERROR, by the result's shape and first words. None is empty. Nothing is iterated or called."""
    return _of_text(result, _DEEPEST) if type(result) is str else _sign(result, _DEEPEST)


def is_error(result: object) -> bool:
    """Whether a result says that its call failed."""
    return sign_of_result(result) == signs.ERROR


def _sign(result: object, depth: int) -> str:
    if result is None:
        return signs.EMPTY
    if not depth:
        return signs.OK
    if isinstance(result, str):
        return _of_text(result, depth)
    if isinstance(result, dict):
        return _of_object(result, depth)
    if isinstance(result, list | tuple):
        return _of_list(result, depth)
    if isinstance(result, set | frozenset | bytes):
        return signs.OK if result else signs.EMPTY
    if isinstance(result, Exception):
        return signs.ERROR
    kind = type(result)
    is_record = hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__dataclass_fields__")
    members = members_of(result) if is_record else None
    return _of_object(members, depth) if members else signs.OK


def _of_text(text: str, depth: int) -> str:
    opening = text[:_OPENING].lstrip()
    if not opening:
        return signs.OK if text.strip() else signs.EMPTY
    if opening[0] in "{[":
        if len(text) <= _LONGEST_PARSED:
            with suppress(ValueError, RecursionError):
                return _sign(msgspec.json.decode(text), depth)
        ends = text[:_LONGEST_PARSED] + text[-_LONGEST_PARSED:]
        if "rror" in ends and _IS_ERROR.search(ends):
            return signs.ERROR
    if _SAYS_ERROR.match(opening):
        return signs.ERROR
    return signs.EMPTY if len(text) < _OPENING and _SAYS_NOTHING.fullmatch(opening) else signs.OK


def _of_list(items: list[Any] | tuple[Any, ...], depth: int) -> str:
    if not items:
        return signs.EMPTY
    # A list of texts may be lines of a log, which tell of other calls' errors.
    return _sign(items[0], depth - 1) if len(items) == 1 and not isinstance(items[0], str) else signs.OK


def _of_object(members: Mapping[Any, Any], depth: int) -> str:
    if not members:
        return signs.EMPTY
    if members.get("isError") is True or members.get("is_error") is True:
        return signs.ERROR
    if len(members) > _MOST_MEMBERS:
        return signs.OK
    if _reports_failure(members):
        return signs.ERROR
    if "text" in members and _is_text(members.get("type"), "text"):
        return _sign(members["text"], depth - 1)
    if "content" in members and not members.keys().isdisjoint(("tool_call_id", "isError", "is_error")):
        structured = members.get("structuredContent") or members.get("structured_content")
        return _sign(members["content"] or structured, depth - 1)  # a framework's message, or MCP's
    return signs.EMPTY if _found_nothing(members, depth) else signs.OK


def _reports_failure(members: Mapping[Any, Any]) -> bool:
    has_error = _is_an_error(members.get("error"))
    if has_error and next(iter(members)) == "error":
        return True
    says_so = (
        has_error
        or members.get("success") is False
        or members.get("ok") is False
        or _is_text(members.get("status"), "error")
        or ("errors" in members and "data" in members and not _is_blank(members["errors"]))  # GraphQL
    )
    return says_so and all(key in _ENVELOPE or _is_blank(value) for key, value in members.items())


def _is_an_error(value: object) -> bool:
    """A number under that name is a measurement."""
    if isinstance(value, str):
        return bool(value) and value[:8].lower() not in _NO_ERROR
    return value is True or isinstance(value, Exception) or (isinstance(value, dict) and bool(value))


def _found_nothing(members: Mapping[Any, Any], depth: int) -> bool:
    """Whether it wraps an empty collection, beside nothing but counts and the like."""
    findings = [members[key] for key in _FINDINGS.intersection(members)]
    if len(findings) == len(members) and all(map(_is_blank, findings)):
        return True
    if not any(isinstance(found, list | tuple | dict) for found in findings):
        return False
    if any(_sign(found, depth - 1) != signs.EMPTY for found in findings):
        return False
    others = (value for key, value in members.items() if key not in _FINDINGS and key not in _ENVELOPE)
    return all(isinstance(value, int | float) or _is_blank(value) for value in others)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _is_text(value: object, text: str) -> bool:
    """An array would compare element by element."""
    return isinstance(value, str) and value == text
