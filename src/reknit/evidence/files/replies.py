"""What a recorded reply says and how it ended, from which its signs are told as for any span."""

from dataclasses import dataclass, field
from typing import Any, Final

from reknit.evidence.files.base import Json
from reknit.evidence.files.fields import first_of
from reknit.evidence.files.messages import Message, is_message, parts_of, read_message
from reknit.evidence.recorded_signs import add_answer_signs, parsed
from reknit.formats import WireFormat
from reknit.formats.answers import KEPT_CHARACTERS
from reknit.formats.chat import CHAT
from reknit.formats.converse import CONVERSE
from reknit.formats.gemini import GEMINI
from reknit.formats.messages import MESSAGES
from reknit.formats.responses import RESPONSES
from reknit.protocol import signs

_FINISH_KEYS: Final = ("finish_reason", "stop_reason", "finishReason", "stopReason")
_WITH_A_FINISH: Final = frozenset({*_FINISH_KEYS, "response_metadata", "extra"})
_TEXT_PARTS: Final = (None, "text", "output_text")
_THOUGHTS: Final = frozenset({"thinking", "redacted_thinking", "reasoning", "reasoningContent", "thought"})


@dataclass(slots=True)
class Reply:
    """A model's reply, as far as it was recorded."""

    text: str | None = None
    finish: Any = None
    tools: list[str] = field(default_factory=list)  # the names of those that it asks for
    has_more: bool = False  # than text
    refused: bool = False

    def add_text(self, text: Any) -> None:
        """Add a piece of its text. Anything else is passed over."""
        if isinstance(text, str) and not self.has_more:
            self.text = ((self.text or "") + text)[:KEPT_CHARACTERS]

    def add_tool(self, name: str) -> None:
        """Note that it asks for a tool, after which its text decides nothing and is let go."""
        self.tools.append(name)
        self.has_more = True
        self.text = None

    def add_message(self, message: Message) -> None:
        """Add a message that is the reply, or a part of it."""
        fields = message.fields
        self.finish = _finish_in(fields) or self.finish
        for call in message.calls:
            self.add_tool(call.name)
        if self.has_more:
            return
        self.refused |= bool(fields.get("refusal"))
        self.add_text(fields.get("content"))
        if fields.get("content") == []:
            self.add_text("")
        for part in parts_of(fields):
            kind = part.get("type") or part.get("part_kind")
            if kind in _TEXT_PARTS and not part.get("thought") and (kind or "text" in part):
                self.add_text(first_of(part, "text", "content"))
            elif kind == "refusal":
                self.refused = True
            elif _THOUGHTS.isdisjoint([str(kind)] if kind else part):
                self.has_more = True

    def add_signs(self, call: Json) -> None:
        """Add its signs to a model call's attributes."""
        if self.has_more and not self.finish:  # most replies of an agent
            call[signs.ANSWER] = signs.OK
            if self.tools:
                call[signs.FINISH] = signs.TOOL_CALLS
            return
        given = {"llm.finish_reason": self.finish, "ai.response.text": self.text}
        if self.has_more:
            given["ai.response.toolCalls"] = self.tools
        if self.refused:
            given["gen_ai.completion.0.refusal"] = True
        add_answer_signs(call, given)


def _finish_in(fields: Json) -> Any:
    if _WITH_A_FINISH.isdisjoint(fields):
        return None
    match fields:
        case {"response_metadata": dict(metadata)}:  # LangChain's
            return first_of(metadata, *_FINISH_KEYS)
        case {"extra": {"response": {"choices": [dict(choice), *_]}}}:  # mini-SWE-agent's
            return choice.get("finish_reason")
    return first_of(fields, *_FINISH_KEYS)


def read_reply(output: Any) -> Reply:
    """A model call's recorded output: a provider's response, messages, or text. Any other shape tells nothing."""
    reply = Reply()
    value = parsed(output)
    try:
        if found := messages_in(value):
            answer = found[0].read_answer(value)
            reply.finish = answer.finish if answer else None
            messages = found[1]
        else:
            messages = list(filter(is_message, value if isinstance(value, list) else [value]))
        for message in map(read_message, messages):
            if message.by_agent:
                reply.add_message(message)
    except (ValueError, TypeError, AttributeError):  # an output may be anything, and no count depends on it
        return Reply()
    if not (found or messages):
        reply.add_text(output)
    return reply


def messages_in(response: Any) -> tuple[WireFormat, list[Any]] | None:
    """The wire format of a response, and its reply as the messages that the next request would hold."""
    match response:
        case {"choices": [{"message": dict(message)}, *_]}:
            return CHAT, [{**message, "role": "assistant"}]
        case {"content": list(blocks), "stop_reason": _}:
            return MESSAGES, [{"role": "assistant", "content": blocks}]
        case {"candidates": [{"content": dict(content)}, *_]}:
            return GEMINI, [{**content, "role": "model"}]
        case {"output": {"message": dict(message)}}:
            return CONVERSE, [message]
        case {"output": list(output), "object": "response"} | {"output": list(output), "usage": dict()}:
            return RESPONSES, output
    return None
