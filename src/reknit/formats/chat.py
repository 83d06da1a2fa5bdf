"""OpenAI's chat completions, which most other providers also serve."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec

from reknit.formats.answers import Answer, finish_of
from reknit.formats.base import Body, WireRequest
from reknit.formats.members import members_of, without
from reknit.formats.registry import register
from reknit.formats.role_content import (
    JsonEventReader,
    RoleContentFormat,
    is_reasoning_model,
    positive_cap,
    read_openai_usage,
    schema_in,
    texts_in,
)
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage, count
from reknit.protocol import signs

_CAP_NAMES: Final = ("max_completion_tokens", "max_tokens")


class ChatFormat(RoleContentFormat):
    """The format of `/chat/completions`."""

    name = "chat"
    history_key = "messages"
    answer_key = "choices"
    prompt_keys = ("messages", "tools", "functions", "response_format")  # an answer's schema is billed as input
    usage_marks = ("prompt_tokens",)
    media_types = frozenset({"image_url", "input_audio", "file", "image", "base64"})  # proxies take the last two

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/chat/completions`."""
        return path.endswith("/chat/completions")

    def output_cap(self, body: Body) -> int | None:
        """The cap on one answer, times the number of answers."""
        cap = positive_cap(body.get("max_completion_tokens") or body.get("max_tokens"))
        return None if cap is None else cap * self.answer_count(body)

    def answer_count(self, body: Body) -> int:
        """The body's `n`."""
        return positive_cap(body.get("n")) or 1

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The older name first, as some servers ignore the newer; but OpenAI's reasoning models refuse the older."""
        return _CAP_NAMES if is_reasoning_model(self.model(request)) else _CAP_NAMES[::-1]

    def with_output_cap(self, body: Body, name: str, tokens: int) -> Body:
        """The body with the tokens divided among its answers."""
        return {**without(body, *_CAP_NAMES), name: max(tokens // self.answer_count(body), 1)}

    def asking_for_usage(self, request: WireRequest) -> Body | None:
        """The body of a stream with `include_usage`, unless it has that already."""
        body = request.body
        if not body.get("stream"):
            return None
        options = members_of(body.get("stream_options"))
        return None if options.get("include_usage") else {**body, "stream_options": {**options, "include_usage": True}}

    def refuses_usage(self, message: str) -> bool:
        """Whether the message names the stream's options."""
        return "stream_options" in message or "include_usage" in message

    def _for_reasoning_model(self, body: Body) -> dict[str, Any]:
        kept = without(super()._for_reasoning_model(body), "max_tokens")
        if body.get("max_tokens") and not body.get("max_completion_tokens"):
            kept["max_completion_tokens"] = body["max_tokens"]
        return kept

    def _is_result(self, message: Any) -> bool:
        return message.get("role") in ("tool", "function")

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose prompt tokens include the cached ones."""
        usage = read_openai_usage(counts, "prompt_tokens", "completion_tokens", "prompt_tokens_details")
        members = members_of(counts)
        heard = members_of(members.get("prompt_tokens_details")).get("audio_tokens")
        made = members_of(members.get("completion_tokens_details"))
        if usage is None or not (heard or made.get("audio_tokens") or made.get("image_tokens")):
            return usage
        return usage._replace(
            input_audio=min(count(heard) or 0, usage.input - usage.cache_read),
            output_audio=count(made.get("audio_tokens")) or 0,
            output_image=count(made.get("image_tokens")) or 0,
        )

    def read_answer(self, response: Any) -> Answer | None:
        """The first of the response's `choices`."""
        choices = members_of(response).get("choices")
        if not isinstance(choices, list):
            return None
        answer = Answer()
        if choices:
            _read_choice(answer, members_of(choices[0]), "message")
        for choice in choices[1:]:
            _read_other_choice(answer, members_of(choice))
        return answer

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The schema in `response_format`."""
        form = body.get("response_format")
        return schema_in(form) if form else None

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """The content of each of the tools' messages."""
        tools = {}
        for message in messages:
            for call in map(members_of, message.get("tool_calls") or ()):
                tools[call.get("id")] = members_of(call.get("function") or call.get("custom")).get("name")
            if self._is_result(message):
                tool = tools.get(message.get("tool_call_id")) or message.get("name")
                yield str(tool or "unknown"), message.get("content")

    def stream_reader(self) -> StreamReader:
        """A reader of completion chunks."""
        return _ChunkReader(self)


class _ChunkReader(JsonEventReader):
    def _read_event(self, event: dict[str, Any]) -> None:
        self._note_summary(event)
        self._note_summary(event.get("x_groq"))
        for choice in event.get("choices") or ():
            self.complete |= bool(choice.get("finish_reason"))
            self._note_delta(choice.get("delta"))
            if not choice.get("index"):
                _read_choice(self._answer(), choice, "delta")
            else:
                _read_other_choice(self._answer(), choice)

    def without_usage(self, event: bytes) -> bytes:
        """Nothing for the chunk that holds only the usage, and any other chunk without its empty `usage`."""
        event = event.replace(b',"usage":null', b"").replace(b', "usage": null', b"")
        if b'"usage"' not in event:
            return event
        try:
            chunk = members_of(msgspec.json.decode(event.partition(b"data:")[2]))
        except msgspec.DecodeError:
            return event
        return b"" if chunk.get("usage") and not (chunk.get("choices") or chunk.get("error")) else event


def _read_other_choice(answer: Answer, choice: Mapping[str, Any]) -> None:
    answer.another_choice_cut |= finish_of(choice.get("finish_reason")) == signs.LENGTH


def _read_choice(answer: Answer, choice: Mapping[str, Any], key: str) -> None:
    """Add a choice's message, or the next piece of it, which has the same members."""
    answer.note_finish(choice.get("finish_reason"))
    message = members_of(choice.get(key))
    for text in texts_in(message.get("content")):
        answer.text.add(text)
    if message.get("refusal"):
        answer.refused = True
    if message.get("audio") or message.get("images"):
        answer.has_more = True
    if message.get("function_call"):
        _read_function(answer, 0, message["function_call"])
    for place, call in enumerate(map(members_of, message.get("tool_calls") or ())):
        if not call.get("function"):
            custom = members_of(call.get("custom"))
            answer.add_other_call(call.get("id"), custom.get("name"), custom.get("input"))
        elif call.get("id"):  # some servers give every call the same index
            _read_function(answer, call["id"], call["function"], call["id"])
            answer.places[call.get("index") or 0] = call["id"]
        else:
            index = place if call.get("index") is None else call["index"]
            _read_function(answer, answer.places.get(index, index), call["function"])


def _read_function(answer: Answer, key: object, function: Any, id: object = None) -> None:
    members = members_of(function)
    answer.call(key, members.get("name"), id).add_arguments(members.get("arguments"))


CHAT: Final = register(ChatFormat())
