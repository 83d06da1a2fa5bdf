"""OpenAI's responses."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, Final

from reknit.formats.answers import Answer
from reknit.formats.base import Body, WireRequest, WireResponse
from reknit.formats.members import members_of, without
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, RoleContentFormat, positive_cap, read_openai_usage, schema_in
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage, UsagePart

# Items that are whole without their id. The calls of hosted tools are not.
_OWN_ITEMS: Final = ("message", "function_call", "custom_tool_call", "shell_call", "apply_patch_call")
_HOSTED_CALLS: Final = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
_IMAGE_MODEL: Final = "gpt-image-1"  # the hosted tool's default
# The tokens that it takes for a square picture and for any other, by quality. The response's usage leaves them out.
_IMAGE_TOKENS: Final = {"low": (272, 408), "medium": (1056, 1584), "high": (4160, 6240)}
_FOREIGN_REASONING: Final = re.compile(r"invalid_encrypted_content|\brs_\w+'? (not found|could not be verified)")


class ResponsesFormat(RoleContentFormat):
    """The format of `/responses`, whose history is a list of items or a bare string."""

    name = "responses"
    holds_history = True
    history_key = "input"
    answer_key = "output"
    system_key = "instructions"
    prompt_keys: tuple[str, ...] = ("input", "instructions", "tools", "text")  # `text` has the answer's schema
    usage_marks: tuple[str, ...] = ("input_tokens_details", "total_tokens")
    media_types = frozenset(
        {"input_image", "input_audio", "input_file", "computer_screenshot", "image_generation_call", "image", "file"}
    )

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/responses`."""
        return path.endswith("/responses")

    def output_cap(self, body: Body) -> int | None:
        """The body's `max_output_tokens`."""
        return positive_cap(body.get("max_output_tokens"))

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The one setting that this API has."""
        return ("max_output_tokens",)

    def held_by_provider(self, body: Body) -> bool:
        """Whether the body names an earlier response or a conversation."""
        return bool(body.get("previous_response_id") or body.get("conversation"))

    def continued_id(self, body: Body) -> str | None:
        """The body's `previous_response_id`."""
        return body.get("previous_response_id")

    def rehost(self, request: WireRequest, model: str) -> WireRequest:
        """The request less its reasoning, which only the account that wrote it can find or decrypt."""
        path, body = super().rehost(request, model)
        if isinstance(self.history(body), list | tuple):
            body = self.with_messages(body, self._without_thoughts(self.messages(body)))
        return WireRequest(path, body)

    def refused_thoughts(self, body: Body, message: str) -> list[int]:
        """The ids of all the body's reasoning, if an error says that some of it is another account's."""
        if _FOREIGN_REASONING.search(message) is None:
            return []
        return [hash(item.get("id")) for item in self.messages(body) if item.get("type") == "reasoning"]

    def without_thoughts(self, body: Body, ids: Container[int]) -> Body:
        """The body with no reasoning up to the last that has one of these ids. Later reasoning stays."""
        items = self.messages(body)
        places = [place for place, item in enumerate(items) if item.get("type") == "reasoning"]
        last = max((place for place in places if hash(items[place].get("id")) in ids), default=None)
        if last is None:
            return body
        end = next((place for place in places if place > last), len(items))
        return self.with_messages(body, [*self._without_thoughts(items[:end]), *items[end:]])

    def answers_later(self, body: Body) -> bool:
        """Whether the body asks for a response in the background."""
        return bool(body.get("background"))

    def _is_result(self, message: Any) -> bool:
        return str(message.get("type")).endswith(("_output", "_response"))

    def _text_keys(self, part: dict[str, Any]) -> tuple[str, ...]:
        return ("content", "text", "output")

    def _without_bound_settings(self, body: Body) -> dict[str, Any]:
        kept = super()._without_bound_settings(body)
        if isinstance(kept.get("text"), dict):
            kept["text"] = without(kept["text"], "verbosity")
        if isinstance(kept.get("include"), list):
            kept["include"] = [part for part in kept["include"] if not part.startswith("reasoning.")]
        return kept

    def _without_thoughts(self, messages: list[Any]) -> list[Any]:
        kept = [item for item in messages if item.get("type") != "reasoning"]
        if len(kept) == len(messages):
            return super()._without_thoughts(messages)
        # An item that keeps its id is refused without the reasoning that led to it.
        kept = [item for item in kept if item.get("type") not in _HOSTED_CALLS]
        return [without(item, "id") if item.get("type", "message") in _OWN_ITEMS else item for item in kept]

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose input tokens include the cached ones."""
        return read_openai_usage(counts, "input_tokens", "output_tokens", "input_tokens_details")

    def read_response(self, response: Any) -> WireResponse:
        """What the response says, with the calls of hosted tools in its usage."""
        read = super().read_response(response)
        calls = _hosted_calls(read.answer)
        return read._replace(usage=_with_hosted_calls(read.usage, calls)) if calls else read

    def read_answer(self, response: Any) -> Answer | None:
        """The response's `output` and `status`. One that is made in the background has no answer yet."""
        members = members_of(response)
        if not isinstance(members.get("output"), list) or members.get("status") in ("queued", "in_progress"):
            return None
        answer = Answer()
        answer.id = _id_of(members)
        answer.note_finish(_finish_reason(members))
        for item in members["output"]:
            _read_item(answer, members_of(item))
        return answer

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The schema in `text.format`."""
        return schema_in(members_of(body.get("text")).get("format"))

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """The `output` of each item that answers a call."""
        tools: dict[object, object] = {}
        for item in messages:
            if self._is_result(item):
                yield str(tools.get(item.get("call_id")) or "unknown"), item.get("output")
            elif "call_id" in item:
                tools[item["call_id"]] = item.get("name") or item.get("type")

    def stream_reader(self) -> StreamReader:
        """A reader of response events."""
        return _EventReader(self)


class _EventReader(JsonEventReader):
    def __init__(self, format: ResponsesFormat) -> None:
        super().__init__(format)
        self._hosted_calls: list[Mapping[str, Any]] = []

    def close(self) -> Usage | None:
        return _with_hosted_calls(super().close(), self._hosted_calls)

    def _read_event(self, event: dict[str, Any]) -> None:
        self.complete |= event.get("type") in ("response.completed", "response.incomplete")
        self.over |= self.complete
        self._note_summary(event.get("response") or event)
        self._note_delta(event.get("delta"))
        self._note_answer(event)

    def _note_answer(self, event: dict[str, Any]) -> None:
        """The last event repeats the whole answer, but some servers leave that out."""
        kind = event.get("type")
        if kind == "response.output_text.delta":
            self._answer().text.add(event.get("delta"))
        elif kind == "response.refusal.delta":
            self._answer().refused = True
        elif kind == "response.output_item.done":
            item = members_of(event.get("item"))
            self._hosted_calls += _hosted_calls([item])
            if item.get("type") != "message" or not self._answer().text.start:
                _read_item(self._answer(), item)
        elif kind in ("response.completed", "response.incomplete"):
            response = members_of(event.get("response"))
            if response.get("output"):
                self.answer = self._format.read_answer(response)
                self._hosted_calls = _hosted_calls(response["output"])
            self._answer().id = _id_of(response)
            self._answer().note_finish(_finish_reason(response))


def _hosted_calls(output: Any) -> list[Mapping[str, Any]]:
    items = map(members_of, output if isinstance(output, list) else ())
    return [item for item in items if item.get("type") in _HOSTED_CALLS and item.get("status") != "failed"]


def _with_hosted_calls(usage: Usage | None, calls: list[Mapping[str, Any]]) -> Usage | None:
    if usage is None or not calls:
        return usage
    # To open a page that a search has found, or to look through it, has no fee.
    kinds = [call["type"] for call in calls if members_of(call.get("action")).get("type") in (None, "search")]
    usage = usage._replace(searches=kinds.count("web_search_call"), file_searches=kinds.count("file_search_call"))
    images = [_image_usage(call) for call in calls if call["type"] == "image_generation_call"]
    return usage._replace(parts=(UsagePart(None, usage), *images)) if images else usage


def _image_usage(call: Mapping[str, Any]) -> UsagePart:
    square, other = _IMAGE_TOKENS.get(str(call.get("quality")), _IMAGE_TOKENS["high"])
    return UsagePart(_IMAGE_MODEL, Usage(0, square if call.get("size") == "1024x1024" else other))


def _id_of(members: Mapping[str, Any]) -> str | None:
    id = members.get("id")
    return id if isinstance(id, str) else None


def _finish_reason(response: Mapping[str, Any]) -> Any:
    return members_of(response.get("incomplete_details")).get("reason") or response.get("status")


def _read_item(answer: Answer, item: Mapping[str, Any]) -> None:
    kind = item.get("type") or "message"
    if id := _id_of(item):
        answer.item_ids.append(id)
    if kind == "function_call":
        answer.call(len(answer.calls), item.get("name"), item.get("call_id")).add_arguments(item.get("arguments"))
    elif item.get("call_id") and str(kind).endswith("_call"):
        given = item.get("input") or item.get("action") or item.get("operation")
        answer.add_other_call(item["call_id"], item.get("name") or kind, given)
    elif kind == "message":
        for part in map(members_of, item.get("content") or ()):
            answer.text.add(part.get("text"))
            answer.refused |= part.get("type") == "refusal"
    elif kind != "reasoning":
        answer.has_more = True


RESPONSES: Final = register(ResponsesFormat())
