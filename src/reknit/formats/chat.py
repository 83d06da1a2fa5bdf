"""OpenAI's chat completions, which most other providers also serve."""

from typing import Any, Final

from reknit.formats.base import Body
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, RoleContentFormat, positive_cap, read_openai_usage
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage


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
        return None if cap is None else cap * (body.get("n") or 1)

    def _is_result(self, message: Any) -> bool:
        return message.get("role") in ("tool", "function")

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose prompt tokens include the cached ones."""
        return read_openai_usage(counts, "prompt_tokens", "completion_tokens", "prompt_tokens_details")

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


CHAT: Final = register(ChatFormat())
