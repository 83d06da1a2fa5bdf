"""One message of a conversation, whichever API or framework wrote it, read by the guard's wire formats."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

from reknit.evidence.attributes import label
from reknit.evidence.files.base import Json
from reknit.evidence.files.fields import first_of
from reknit.evidence.files.usage import find_usage
from reknit.evidence.recorded_signs import parsed
from reknit.formats.answers import Answer
from reknit.formats.converse import CONVERSE
from reknit.formats.members import members_of
from reknit.formats.protojson import items, member
from reknit.formats.responses import RESPONSES
from reknit.formats.turns import CHAT_TURNS, GEMINI_TURNS, MESSAGES_TURNS, ToolResult

_USERS: Final = frozenset({"user", "human", "system", "developer", "environment", "observation", "exit", "request"})
_RESULTS: Final = frozenset({"tool", "function", "ipython", "toolresult", "tool_result", "function_response"})
_AGENTS: Final = frozenset({"assistant", "ai", "model", "response"})
_ASIDES: Final = frozenset({"item_reference", "compaction", "remove"})
_LANGCHAIN_CLASS: Final = re.compile(r"message(chunk)?$")
_CALL_PARTS: Final = ("tool-call", "tool_call", "toolCall", "function_call")
_OWN_CALLS: Final = ("function_call", "custom_tool_call", "local_shell_call", "tool_call")
_RESULT_PARTS: Final = ("tool-result", "tool-error", "tool-return", "tool_call_response")
_ABOUT_A_TOOL: Final = re.compile(r"tool|function", re.IGNORECASE)
_HOSTED: Final = re.compile(r"server_tool|mcp_tool|builtin-tool|_tool_result$|tool_reference|invalid_tool_call")
_CALL_ID: Final = ("tool_call_id", "toolCallId", "call_id", "tool_use_id", "id")
_TOOL_NAME: Final = ("name", "toolName", "tool_name")


class AskedCall(NamedTuple):
    """A tool call as the model asked for it."""

    id: str
    name: str
    arguments: Json


class Message(NamedTuple):
    """What one message holds."""

    fields: Json  # without a framework's wrapping
    by_agent: bool
    is_item: bool  # in the Responses API, one reply is several items in a row
    calls: list[AskedCall]
    results: list[ToolResult]
    may_be_agent: bool = False  # its role is a name, and nothing tells whether a model wrote it


def is_message(value: Any) -> bool:
    """Whether a value bears the signs of a conversation's message."""
    if not isinstance(value, dict):
        return False
    if isinstance(value.get("role"), str) or ("lc" in value and "kwargs" in value):
        return True
    kind = value.get("type")
    if kind in ("human", "ai", "tool", "system"):
        return "content" in value or isinstance(value.get("data"), dict)
    return kind in ("function_call", "function_call_output") or ("kind" in value and "parts" in value)


def read_message(given: Any) -> Message:
    """Read a message. Raises ValueError if it, or a part of it that is about a tool, is not understood."""
    if not isinstance(given, dict):
        raise ValueError('it must be an object with a "role"')
    fields = _unwrapped(given)
    role = _role_of(fields)
    if role in _RESULTS or (fields.get("tool_call_id") and role not in _AGENTS):
        parts = parts_of(fields)
        in_parts = [result for part in parts for result in _results_in(part)] if parts else None
        return Message(fields, False, False, [], in_parts or [_result(fields)])
    if "role" not in fields and role not in _AGENTS and role not in _USERS:
        return _read_item(fields, role)
    asked = _listed_calls(fields) or []
    if not asked and "additional_kwargs" in fields:  # where LangChain once kept them
        asked = _listed_calls(members_of(fields["additional_kwargs"])) or []
    calls: list[AskedCall] = []
    for one in asked if isinstance(asked, list) else [asked]:
        calls += _chat_call(one)
    results: list[ToolResult] = []
    for part in parts_of(fields):
        found = [] if asked else _calls_in(part)  # LangChain keeps the provider's parts beside its own list
        answered = _results_in(part)
        if not (asked or found or answered):
            _check_understood(part)
        calls += found
        results += answered
    # Agents go by many names, and a simulated user may have tools too.
    is_named = role not in _AGENTS and role not in _USERS
    by_agent = role in _AGENTS or (is_named and bool(calls or find_usage(fields)[0]))
    return Message(fields, by_agent, fields.get("type") == "message", calls, results, is_named and not by_agent)


def _listed_calls(fields: Mapping[str, Any]) -> Any:
    return fields.get("tool_calls") or fields.get("toolCalls") or fields.get("function_call")


def _unwrapped(message: Json) -> Json:
    """LangChain keeps a message's fields under `data`, or with `dumps` under `kwargs`."""
    if "lc" in message:
        match message:
            case {"kwargs": dict(fields), "id": [*_, str(kind)]}:
                return {**fields, "type": kind}
    return {**message, **message["data"]} if isinstance(message.get("data"), dict) else message


def _role_of(message: Json) -> str:
    role = message.get("role") or first_of(message, "role", "type", "kind")
    if role is None and "parts" in message:
        return "user"  # Gemini's default
    if not isinstance(role, str) or not role.strip():
        raise ValueError('it must be an object with a "role"')
    role = role.strip().lower()
    return role if "role" in message else _LANGCHAIN_CLASS.sub("", role) or role


def parts_of(message: Json) -> list[Json]:
    """The parts of a message's content."""
    content = message.get("parts") or message.get("content")
    return (
        [] if not content or isinstance(content, str) else [part for part in items(content) if isinstance(part, dict)]
    )


def _read_item(item: Json, kind: str) -> Message:
    if kind.endswith("_output"):
        failed = item.get("status") == "failed"
        return Message(item, False, True, [], [ToolResult(item.get("call_id"), None, item.get("output", ""), failed)])
    if kind.endswith("_call"):
        given = _arguments(first_of(item, "arguments", "input", "action", "operation"))
        if kind in _OWN_CALLS and not item.get("call_id"):  # the wire format would take it for a hosted tool's
            return Message(item, True, True, _chat_call({"name": kind.removesuffix("_call"), **item}), [])
        wire = {"type": kind, "name": item.get("name"), "call_id": item.get("call_id"), "arguments": given}
        answer = RESPONSES.read_answer({"output": [{**wire, "input": given}]})
        return Message(item, True, True, _asked(answer), [])
    if kind == "reasoning" or kind in _ASIDES:
        return Message(item, kind == "reasoning", True, [], [])
    raise ValueError(f"its type, {label(kind)[:40]!r}, is not one that Reknit knows")


def _chat_call(given: Any) -> list[AskedCall]:
    """A call in OpenAI's shape, or in one of the frameworks' that differ from it only in their names."""
    if not isinstance(given, dict):
        raise ValueError("each tool call must be an object")
    inner = members_of(given.get("function") or given.get("custom")) or given
    function = {
        "name": first_of(inner, *_TOOL_NAME, "function"),
        "arguments": _arguments(first_of(inner, "arguments", "args", "input", "parameters", "action")),
    }
    call = {"id": str(first_of(given, *_CALL_ID) or ""), "function": function}
    return _asked(CHAT_TURNS.as_answer([{"tool_calls": [call]}]))


def _calls_in(part: Json) -> list[AskedCall]:
    """Each part is read by itself, since an `Answer` keeps only so many calls."""
    kind = part.get("type") or part.get("part_kind")
    if kind == "tool_use":
        return _asked(MESSAGES_TURNS.as_answer([{"content": [{**part, "input": _arguments(part.get("input"))}]}]))
    if kind in _CALL_PARTS:
        return _chat_call(part)
    if isinstance(use := part.get("toolUse"), dict):
        calls = _asked(CONVERSE.read_answer({"output": {"message": {"content": [{"toolUse": use}]}}}))
        return [call._replace(id=str(use.get("toolUseId") or "")) for call in calls]
    if isinstance(call := member(part, "functionCall"), dict):
        return _asked(GEMINI_TURNS.as_answer([{"parts": [{"functionCall": call}]}]))
    return []


def _results_in(part: Json) -> list[ToolResult]:
    kind = part.get("type") or part.get("part_kind")
    if kind == "tool_result":
        return list(MESSAGES_TURNS.results({"content": [part]}))
    if kind in _RESULT_PARTS or (kind == "retry-prompt" and part.get("tool_name")):
        result = _result(part)
        return [result._replace(failed=result.failed or kind in ("tool-error", "retry-prompt"))]
    if isinstance(block := part.get("toolResult"), dict):
        return [_result({**block, "id": block.get("toolUseId")})]
    if isinstance(member(part, "functionResponse"), dict):
        return list(GEMINI_TURNS.results({"parts": [part]}))
    return []


def _result(given: Json) -> ToolResult:
    content = first_of(given, "content", "output", "result", "response")
    error = given.get("error")
    failed = bool(error or given.get("is_error") or given.get("isError") or given.get("status") == "error")
    if isinstance(content, dict) and content.keys() == {"type", "value"}:  # Vercel's
        failed = failed or str(content["type"]).startswith("error")
        content = content["value"]
    if error and isinstance(error, str):
        content = error
    return ToolResult(first_of(given, *_CALL_ID), first_of(given, *_TOOL_NAME), content, failed)


def _check_understood(part: Json) -> None:
    kind = part.get("type") or part.get("part_kind")
    for word in [str(kind)] if kind else (key for key, value in part.items() if value):
        if _ABOUT_A_TOOL.search(word) and not _HOSTED.search(word):
            raise ValueError(f"its part {label(word)[:40]!r} is about a tool, in a shape that Reknit does not know")


def _arguments(given: Any) -> Json:
    """As an object, since an `Answer` keeps only the start of a text."""
    value = parsed(given) if given else {}
    return value if isinstance(value, dict) else {"input": value}


def _asked(answer: Answer | None) -> list[AskedCall]:
    calls = answer.awaited_calls() if answer else []
    # Models do make calls with no name.
    return [AskedCall(call.id or "", label(call.name or "unknown"), dict(call.parsed or {})) for call in calls]


def texts_of(content: Any) -> Any:
    """The same result, whether it came as a string or as parts."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) and _is_part(part) for part in content):
        return "".join(_texts(content))
    return content if isinstance(content, dict | list) else "" if content is None else str(content)


def _is_part(part: Json) -> bool:
    return "type" in part or part.keys() == {"text"}


def _texts(parts: list[Json]) -> Iterator[str]:
    for part in parts:
        text = first_of(part, "text", "content")
        yield str(part if text is None else text)
