"""What a proxy needs of a wire format, since it sees neither tools nor runs but only the conversation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import msgspec

from reknit.formats.answers import Answer
from reknit.formats.base import Body, WireFormat
from reknit.formats.chat import CHAT
from reknit.formats.gemini import GEMINI
from reknit.formats.members import members_of, without
from reknit.formats.messages import MESSAGES
from reknit.formats.protojson import items, member, with_member, without_members
from reknit.formats.responses import RESPONSES
from reknit.formats.role_content import texts_in

_ERROR_KINDS: Final = {  # by status: Anthropic's type, which OpenAI's clients also take, and Google's status
    401: ("authentication_error", "UNAUTHENTICATED"),
    402: ("billing_error", "FAILED_PRECONDITION"),
    404: ("not_found_error", "NOT_FOUND"),
    413: ("request_too_large", "INVALID_ARGUMENT"),
    502: ("api_error", "UNAVAILABLE"),
    503: ("overloaded_error", "UNAVAILABLE"),
    504: ("timeout_error", "DEADLINE_EXCEEDED"),
}
_INVALID: Final = ("invalid_request_error", "INVALID_ARGUMENT")
_TOOL_SETTINGS: Final = ("tool_choice", "parallel_tool_calls", "function_call")


class ToolResult(NamedTuple):
    """A tool's result in a conversation. It names its call by an id, or else by the tool."""

    call_id: Any
    tool: Any
    content: Any
    failed: bool = False  # the client has flagged it so


class Turns(ABC):
    """Reads the turns of one format's conversations, withdraws its tools, and writes its errors."""

    format: WireFormat
    provider: str  # who defined the format
    key_header: str  # where that provider's clients put their key

    @abstractmethod
    def as_answer(self, messages: list[Any]) -> Answer:
        """The assistant's messages of one turn, read as the answer that they once were."""

    @abstractmethod
    def results(self, message: Any) -> Iterator[ToolResult]:
        """The tools' results in one message."""

    def text(self, message: Any) -> str:
        """What a message says, without the marks that clients move from one request to the next."""
        return "".join(texts_in(message.get("content")))

    def earlier_response(self, body: Body) -> Any:
        """The id of the response that a request continues, if the provider holds the history."""
        return None

    def conversation_id(self, body: Body) -> Any:
        """The id of the conversation that the provider holds, if the request names one."""
        return None

    def must_call_tool(self, body: Body) -> bool:
        """Whether the request names the tool to call, as a client does to get a structured answer."""
        return _name_of(body.get("tool_choice")) is not None

    def tool_names(self, body: Body) -> list[str]:
        """The names of the request's tools."""
        return [name for tool in self.format.tool_definitions(body) if (name := _name_of(tool))]

    def without_tool(self, body: Body, name: str) -> Body:
        """The body less one tool, and less the settings that a provider refuses without it."""
        key = "tools" if body.get("tools") else "functions"
        kept = [tool for tool in body[key] if _name_of(tool) != name]
        if not kept:
            return without(body, key, *_TOOL_SETTINGS)
        forcing = [choice for choice in ("tool_choice", "function_call") if _name_of(body.get(choice)) == name]
        return {**without(body, *forcing), key: kept}

    def error(self, status: int, code: str, message: str) -> dict[str, Any]:
        """An error's body, as the provider writes one."""
        kind = _ERROR_KINDS.get(status, _INVALID)[0]
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        """The event with which the provider breaks off a stream."""
        return b"data: %b\n\n" % msgspec.json.encode(self.error(status, code, message))


class _ChatTurns(Turns):
    format = CHAT
    provider = "openai"
    key_header = "Authorization"

    def as_answer(self, messages: list[Any]) -> Answer:
        return self.format.read_answer({"choices": [{"message": messages[-1]}]}) or Answer()

    def results(self, message: Any) -> Iterator[ToolResult]:
        if self.format.speaker(message) == "result":
            yield ToolResult(message.get("tool_call_id"), message.get("name"), message.get("content"))


class _ResponsesTurns(Turns):
    format = RESPONSES
    provider = "openai"
    key_header = "Authorization"

    def as_answer(self, messages: list[Any]) -> Answer:
        return self.format.read_answer({"output": [_with_parts(item) for item in messages]}) or Answer()

    def results(self, message: Any) -> Iterator[ToolResult]:
        if self.format.speaker(message) == "result":
            yield ToolResult(message.get("call_id"), None, message.get("output"), message.get("status") == "failed")

    def earlier_response(self, body: Body) -> Any:
        return body.get("previous_response_id")

    def conversation_id(self, body: Body) -> Any:
        conversation = body.get("conversation")
        return conversation.get("id") if isinstance(conversation, dict) else conversation

    def error_event(self, status: int, code: str, message: str) -> bytes:
        # Clients raise an `error` member, and the API documents the others.
        event = {"type": "error", "code": code, "message": message, "param": None, "sequence_number": 0}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event | self.error(status, code, message))


class _MessagesTurns(Turns):
    format = MESSAGES
    provider = "anthropic"
    key_header = "x-api-key"

    def as_answer(self, messages: list[Any]) -> Answer:
        blocks = [block for message in messages for block in _with_parts(message).get("content") or ()]
        return self.format.read_answer({"content": blocks}) or Answer()

    def results(self, message: Any) -> Iterator[ToolResult]:
        for block in map(members_of, _with_parts(message).get("content") or ()):
            if block.get("type") == "tool_result":
                yield ToolResult(block.get("tool_use_id"), None, block.get("content"), block.get("is_error") is True)

    def error(self, status: int, code: str, message: str) -> dict[str, Any]:
        return {"type": "error", "error": {"type": _ERROR_KINDS.get(status, _INVALID)[0], "message": message}}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return b"event: error\n" + super().error_event(status, code, message)


class _GeminiTurns(Turns):
    format = GEMINI
    provider = "gcp.gemini"
    key_header = "x-goog-api-key"

    def as_answer(self, messages: list[Any]) -> Answer:
        return self.format.read_answer([{"candidates": [{"content": content}]} for content in messages]) or Answer()

    def results(self, message: Any) -> Iterator[ToolResult]:
        for part in items(message.get("parts")):
            if result := member(part, "functionResponse"):
                said = member(result, "response")
                if members_of(said).keys() in ({"output"}, {"result"}):  # a response must be an object
                    (said,) = said.values()
                yield ToolResult(member(result, "id"), member(result, "name"), said)

    def text(self, message: Any) -> str:
        return "".join(texts_in(items(message.get("parts"))))

    def must_call_tool(self, body: Body) -> bool:
        return len(_allowed_functions(body)) == 1

    def without_tool(self, body: Body, name: str) -> Body:
        tools = [kept for tool in items(body.get("tools")) if (kept := _without_function(tool, name))]
        if not tools:
            return without_members(body, "tools", "toolConfig")
        allowed = _allowed_functions(body)
        if allowed == [name] or not any(member(tool, "functionDeclarations") for tool in tools):
            body = without_members(body, "toolConfig")
        elif name in allowed:
            config = member(body, "toolConfig")
            others = [one for one in allowed if one != name]
            calling = with_member(member(config, "functionCallingConfig"), "allowedFunctionNames", others)
            body = with_member(body, "toolConfig", with_member(config, "functionCallingConfig", calling))
        return {**body, "tools": tools}

    def error(self, status: int, code: str, message: str) -> dict[str, Any]:
        return {"error": {"code": status, "message": message, "status": _ERROR_KINDS.get(status, _INVALID)[1]}}


def _name_of(tool: Any) -> str | None:
    """The name in a tool's definition, or in a choice of one."""
    members = members_of(tool)
    name = members_of(members.get("function") or members.get("custom") or tool).get("name")
    return name if isinstance(name, str) else None


def _with_parts(message: Any) -> Any:
    """The message, with a content that is a bare string written as one part."""
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _allowed_functions(body: Body) -> Sequence[Any]:
    return member(member(member(body, "toolConfig"), "functionCallingConfig"), "allowedFunctionNames") or ()


def _without_function(tool: Any, name: str) -> Any:
    kept = [function for function in items(member(tool, "functionDeclarations")) if _name_of(function) != name]
    return with_member(tool, "functionDeclarations", kept) if kept else without_members(tool, "functionDeclarations")


CHAT_TURNS: Final = _ChatTurns()
MESSAGES_TURNS: Final = _MessagesTurns()
GEMINI_TURNS: Final = _GeminiTurns()
_TURNS: Final = {turns.format.name: turns for turns in (CHAT_TURNS, _ResponsesTurns(), MESSAGES_TURNS, GEMINI_TURNS)}


def turns_of(format: WireFormat) -> Turns | None:
    """How to read a format's conversations; None if it has none that a proxy follows."""
    return _TURNS.get(format.name)
