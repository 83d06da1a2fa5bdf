"""OpenAI's responses."""

from typing import Any, Final

from reknit.formats.base import Body
from reknit.formats.members import without
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, RoleContentFormat, positive_cap, read_openai_usage
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage


class ResponsesFormat(RoleContentFormat):
    """The format of `/responses`, whose history is a list of items or a bare string."""

    name = "responses"
    history_key = "input"
    answer_key = "output"
    prompt_keys = ("input", "instructions", "tools", "text")  # `text` has the answer's schema, billed as input
    usage_marks = ("input_tokens_details", "total_tokens")
    media_types = frozenset(
        {"input_image", "input_audio", "input_file", "computer_screenshot", "image_generation_call", "image", "file"}
    )

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/responses`."""
        return path.endswith("/responses")

    def output_cap(self, body: Body) -> int | None:
        """The body's `max_output_tokens`."""
        return positive_cap(body.get("max_output_tokens"))

    def held_by_provider(self, body: Body) -> bool:
        """Whether the body names an earlier response or a conversation."""
        return bool(body.get("previous_response_id") or body.get("conversation"))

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
        return [without(item, "id") if item.get("type") in ("message", "function_call") else item for item in kept]

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose input tokens include the cached ones."""
        return read_openai_usage(counts, "input_tokens", "output_tokens", "input_tokens_details")

    def stream_reader(self) -> StreamReader:
        """A reader of response events."""
        return _EventReader(self)


class _EventReader(JsonEventReader):
    def _read_event(self, event: dict[str, Any]) -> None:
        self.complete |= event.get("type") in ("response.completed", "response.incomplete")
        self._note_summary(event.get("response") or event)
        self._note_delta(event.get("delta"))


RESPONSES: Final = register(ResponsesFormat())
