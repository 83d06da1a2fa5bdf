"""The sign of a model's answer."""

import re
from collections.abc import Mapping
from typing import Any, Final

import msgspec

from reknit.formats import Body, WireFormat
from reknit.formats.answers import Answer, Excerpt, ToolUse
from reknit.guard.signs.refusals import is_refusal
from reknit.protocol import signs

_LABEL_TOKENS: Final = 16  # the least that some APIs let a request ask for
_CLOSERS: Final = {"{": "}", "[": "]"}
_OPENS_JSON: Final = re.compile(r'(?:```json)?\s*(?:\{|\[\s*["{\[])')
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_any_json = msgspec.json.Decoder(msgspec.Raw).decode


def asks_for_label(cap: int | None) -> bool:
    """Whether a request's cap is so low that it expects to be reached, as a classifier's or a health check's does."""
    return cap is not None and cap <= _LABEL_TOKENS


def finish_reason(answer: Answer) -> str | None:
    """Why the model stopped. Some providers say "stop" after a refusal or a tool call too."""
    if answer.finish != signs.STOP:
        return answer.finish
    if answer.refused:
        return signs.REFUSED
    return signs.TOOL_CALLS if answer.calls else signs.STOP


def sign_of_finish(finish: str | None, *, is_label: bool) -> str | None:
    """The bad sign that a finish reason gives by itself, if any."""
    if finish in (signs.FILTERED, signs.REFUSED):
        return finish
    return signs.CUT_OFF if finish == signs.LENGTH and not is_label else None


def sign_of_answer(answer: Answer, *, is_label: bool) -> str:
    """OK, or what is wrong with an answer, as far as shows without its request."""
    if bad := sign_of_finish(answer.finish, is_label=is_label):
        return bad
    if answer.refused:
        return signs.REFUSED
    if answer.calls or answer.has_more:
        return signs.OK
    if not answer.text.start:
        return signs.EMPTY
    is_data = _OPENS_JSON.match(answer.text.start)  # which may quote anyone's words
    return signs.REFUSED if not is_data and is_refusal(answer.text.start) else signs.OK


def is_malformed(answer: Answer, format: WireFormat, body: Body) -> bool:
    """Whether an answer breaks the schema that the request asked for, or that of a tool which it calls."""
    for call in answer.calls.values():
        if not _is_valid_call(call, format.tool_schema(body, call.name)):
            return True
    if answer.calls or answer.has_more:
        return False
    schema = format.answer_schema(body)
    return schema is not None and not _fits(answer.text, schema)


def _is_valid_call(call: ToolUse, schema: Mapping[str, Any] | None) -> bool:
    if schema is None:
        return False
    if call.arguments.start:
        return call.arguments.start[0] == "{" and _fits(call.arguments, schema)
    return _has_required(call.parsed or {}, schema)


def _fits(text: Excerpt, schema: Mapping[str, Any]) -> bool:
    """Whether it is JSON with the required members. Their types are left to the caller, who may convert them."""
    if not text.is_whole:
        return _CLOSERS.get(text.start[0]) == text.last
    try:
        if text.start.startswith("{") or schema.get("type") == "object":
            return _has_required(_members(text.start), schema)
        _any_json(text.start)
    except (ValueError, RecursionError):
        return False
    return True


def _has_required(members: Mapping[str, Any], schema: Mapping[str, Any]) -> bool:
    required = schema.get("required")
    return not isinstance(required, list | tuple) or all(map(members.__contains__, required))
