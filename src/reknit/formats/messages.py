"""Anthropic's messages."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from reknit.formats.answers import Answer
from reknit.formats.base import Body
from reknit.formats.members import members_of, plain, without
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, RoleContentFormat, positive_cap, schema_in
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage, count


class MessagesFormat(RoleContentFormat):
    """The format of `/v1/messages`, in which a tool's result is a block of the user's message."""

    name = "messages"
    history_key = "messages"
    answer_key = "content"
    system_key = "system"
    prompt_keys = ("messages", "system", "tools", "output_config")  # an answer's schema is billed as input
    usage_marks = ("cache_read_input_tokens", "cache_creation_input_tokens")
    media_types = frozenset({"image", "base64", "file"})

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/v1/messages`. Other APIs have a `/messages` that calls no model."""
        return path.endswith("/v1/messages")

    def output_cap(self, body: Body) -> int | None:
        """The body's `max_tokens`."""
        return positive_cap(body.get("max_tokens"))

    def _is_result(self, message: Any) -> bool:
        content = message.get("content")
        if message.get("role") != "user" or not isinstance(content, list | tuple):
            return False
        return any(plain(block).get("type") == "tool_result" for block in content)

    def _text_keys(self, part: dict[str, Any]) -> tuple[str, ...]:
        if part.get("type") in ("document", "text"):  # a plain-text document is a `source` of type `text`
            return ("content", "text", "source", "data")
        return ("content", "text")

    def _without_bound_settings(self, body: Body) -> dict[str, Any]:
        kept = super()._without_bound_settings(body)
        if isinstance(kept.get("output_config"), dict):
            kept["output_config"] = without(kept["output_config"], "effort")
        return kept

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose input tokens leave out the cached ones."""
        members = members_of(counts)
        uncached = count(members.get("input_tokens"))
        output = count(members.get("output_tokens"))
        if uncached is None or output is None:
            return None
        read = count(members.get("cache_read_input_tokens")) or 0
        written = count(members.get("cache_creation_input_tokens")) or 0
        hour = count(members_of(members.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
        searches = count(members_of(members.get("server_tool_use")).get("web_search_requests")) or 0
        return Usage(uncached + read + written, output, read, written, hour, searches)

    def read_answer(self, response: Any) -> Answer | None:
        """The response's `content` and `stop_reason`."""
        members = members_of(response)
        if not isinstance(members.get("content"), list):
            return None
        answer = Answer()
        answer.note_finish(members.get("stop_reason"))
        for index, block in enumerate(members["content"]):
            _read_block(answer, index, members_of(block))
        return answer

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The schema in `output_config`, or in the older `output_format`."""
        return schema_in(members_of(body.get("output_config")).get("format") or body.get("output_format"))

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """The content of each `tool_result` block."""
        tools = {}
        contents = [message["content"] for message in messages if isinstance(message.get("content"), list | tuple)]
        for block in (members_of(block) for content in contents for block in content):
            if block.get("type") == "tool_use":
                tools[block.get("id")] = block.get("name")
            elif block.get("type") == "tool_result":
                yield str(tools.get(block.get("tool_use_id")) or "unknown"), block.get("content")

    def stream_reader(self) -> StreamReader:
        """A reader of message events."""
        return _EventReader(self)


class _EventReader(JsonEventReader):
    def _read_event(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        self.complete |= kind == "message_delta"
        self._note_summary(event["message"] if kind == "message_start" else event)
        self._note_delta(event.get("delta"))
        delta = members_of(event.get("delta"))
        if kind == "content_block_start":
            _read_block(self._answer(), event.get("index"), members_of(event.get("content_block")))
        elif kind == "content_block_delta":
            answer = self._answer()
            answer.text.add(delta.get("text"))
            if call := answer.calls.get(event.get("index")):
                call.add_arguments(delta.get("partial_json"))
        elif kind == "message_delta":
            self._answer().note_finish(delta.get("stop_reason"))

    def close(self) -> Usage | None:
        """The usage. A stream that was cut short has reported only its input, so its output is estimated."""
        usage = super().close()
        if usage is None or self.complete:
            return usage
        return usage._replace(output=max(usage.output, self.output_estimate), estimated=True)


def _read_block(answer: Answer, index: object, block: Mapping[str, Any]) -> None:
    kind = block.get("type")
    if kind == "text":
        answer.text.add(block.get("text"))
    elif kind == "tool_use":
        answer.call(index, block.get("name")).add_arguments(block.get("input"))
    elif kind not in ("thinking", "redacted_thinking"):
        answer.has_more = True


MESSAGES: Final = register(MessagesFormat())
