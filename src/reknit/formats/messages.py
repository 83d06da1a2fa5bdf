"""Anthropic's messages."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Final

from reknit.formats.answers import Answer
from reknit.formats.base import Body, WireRequest
from reknit.formats.members import members_of, plain, without
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, RoleContentFormat, positive_cap, schema_in, tier_named
from reknit.formats.streams import StreamReader
from reknit.formats.usage import CacheLife, Usage, UsagePart, count, total_of

_BOUND_ELSEWHERE: Final = re.compile(r"bound to a different conversation")
_PLACE: Final = re.compile(r"messages\.(\d{1,6})\.content")


class MessagesFormat(RoleContentFormat):
    """The format of `/v1/messages`, in which a tool's result is a block of the user's message."""

    name = "messages"
    holds_history = True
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

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The one setting that this API has. Anthropic requires it, but other servers do not."""
        return ("max_tokens",)

    def held_by_provider(self, body: Body) -> bool:
        """Whether the body continues a `thread`."""
        return "thread" in body and members_of(body["thread"]).get("type") == "continue"

    def continued_id(self, body: Body) -> str | None:
        """The `previous_message_id` of the body's `thread`."""
        return members_of(body.get("thread")).get("previous_message_id")

    def billing_tier(self, body: Body) -> str | None:
        """The body's `speed`. Its `service_tier` draws on capacity that was paid for in advance."""
        return tier_named(body.get("speed"))

    def cache_life(self, body: Body) -> CacheLife | None:
        """The longest `ttl` of the `cache_control` on the body, a tool or a block."""
        lists = [body.get("system"), body.get("tools"), *(message.get("content") for message in self.messages(body))]
        holders = [body, *(part for parts in lists if isinstance(parts, list | tuple) for part in parts)]
        marks = [mark for holder in holders if (mark := members_of(holder).get("cache_control"))]
        if not marks:
            return None
        return "hour" if any(members_of(mark).get("ttl") == "1h" for mark in marks) else "minutes"

    def with_note(self, body: Body, note: str) -> Body:
        """The body with the note before any closing message of the system's, which no user's may follow."""
        messages = self.messages(body)
        place = len(messages)
        while place and self.speaker(messages[place - 1]) == "system":
            place -= 1
        noted = super().with_note(self.with_messages(body, messages[:place]), note)
        return self.with_messages(body, [*self.messages(noted), *messages[place:]])

    def after_trim(self, body: Body) -> Body:
        """The body with no thinking. Older models, whose thinking is `enabled`, bind none and may require it."""
        if members_of(body.get("thinking")).get("type") == "enabled":
            return body
        return self._without_blocks(body, lambda block: _thought_id(block) is not None)

    def refused_thoughts(self, body: Body, message: str) -> list[int]:
        """The ids of the thinking from the message that the error names."""
        first = first_misbound(message)
        later = [] if first is None else self.messages(body)[first:]
        ids = (_thought_id(block) for one in later for block in _blocks(one))
        return [id for id in ids if id is not None]

    def without_thoughts(self, body: Body, ids: Container[int]) -> Body:
        """The body less those thinking blocks."""
        return self._without_blocks(body, lambda block: _thought_id(block) in ids)

    def _without_blocks(self, body: Body, is_dropped: Callable[[Any], bool]) -> Body:
        kept = []
        changed = False
        for message in self.messages(body):
            blocks = [block for block in _blocks(message) if not is_dropped(block)]
            if len(blocks) == len(_blocks(message)):
                kept.append(message)
                continue
            changed = True
            if blocks:
                kept.append({**message, "content": blocks})
        return self.with_messages(body, kept) if changed else body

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
        kept = without(super()._without_bound_settings(body), "fallbacks", "fallback_credit_token")
        if edits := members_of(kept.get("context_management")).get("edits"):  # these need thinking to be on
            edits = [edit for edit in edits if not str(members_of(edit).get("type")).startswith("clear_thinking")]
            kept["context_management"] = {**members_of(kept["context_management"]), "edits": edits}
            if not edits:
                del kept["context_management"]
        if isinstance(kept.get("output_config"), dict):
            kept["output_config"] = without(kept["output_config"], "effort")
        return kept

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, with the `iterations` that are billed and that its own counts leave out."""
        members = members_of(counts)
        usage = self._read_counts(members)
        iterations = members.get("iterations")
        if usage is None or not isinstance(iterations, list):
            return usage
        parts = [UsagePart(None, usage)]
        for iteration in _billed_apart([members_of(one) for one in iterations]):
            if (extra := self._read_counts(iteration)) is not None:
                model = iteration.get("model")
                parts.append(UsagePart(model if isinstance(model, str) else None, extra))
        return total_of(parts) if len(parts) > 1 else usage

    def _read_counts(self, members: Mapping[str, Any]) -> Usage | None:
        """Their input tokens leave out the cached ones."""
        uncached = count(members.get("input_tokens"))
        output = count(members.get("output_tokens"))
        if uncached is None or output is None:
            return None
        read = count(members.get("cache_read_input_tokens")) or 0
        written = count(members.get("cache_creation_input_tokens")) or 0
        hour = count(members_of(members.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
        searches = count(members_of(members.get("server_tool_use")).get("web_search_requests")) or 0
        return Usage(
            uncached + read + written, output, read, written, hour, searches, tier=tier_named(members.get("speed"))
        )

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
        self.over |= kind == "message_stop"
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


def first_misbound(message: str) -> int | None:
    """The index of the message whose thinking an error says is bound to another history; None for any other error."""
    if not _BOUND_ELSEWHERE.search(message):
        return None
    place = _PLACE.search(message)
    return int(place[1]) if place else 0


def _billed_apart(iterations: list[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Compactions, an advisor's turns, and what a model wrote before it declined and a fallback took over."""
    fallback = next((one.get("model") for one in iterations if one.get("type") == "fallback_message"), None)
    for iteration in iterations:
        kind = iteration.get("type")
        is_other_model = fallback is not None and iteration.get("model") not in (None, fallback)
        if kind not in ("message", "fallback_message") or (is_other_model and iteration.get("output_tokens")):
            yield iteration


def _blocks(message: Any) -> Any:
    content = message.get("content")
    return content if message.get("role") == "assistant" and isinstance(content, list | tuple) else ()


def _thought_id(block: Any) -> int | None:
    members = members_of(block)
    if members.get("type") not in ("thinking", "redacted_thinking"):
        return None
    return hash(str(members.get("signature") or members.get("data")))


def _read_block(answer: Answer, index: object, block: Mapping[str, Any]) -> None:
    kind = block.get("type")
    if kind == "text":
        answer.text.add(block.get("text"))
    elif kind == "tool_use":
        answer.call(index, block.get("name"), block.get("id")).add_arguments(block.get("input"))
    elif kind not in ("thinking", "redacted_thinking"):
        answer.has_more = True


MESSAGES: Final = register(MessagesFormat())
