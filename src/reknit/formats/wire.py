"""The three wire formats of a model call: what a request weighs, and what its response says that it used."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, Literal, NamedTuple

import msgspec

Format = Literal["chat", "responses", "messages"]  # OpenAI chat, OpenAI responses, Anthropic messages
Body = Mapping[str, Any]

_MEDIA: Final = frozenset(
    {"image", "image_url", "input_image", "input_audio", "file", "input_file", "base64"}
    | {"computer_screenshot", "image_generation_call"}
)
_MEDIA_TOKENS: Final = 1500  # a picture is billed by its pixels, not by the length of its encoding
_PROMPT_KEYS: Final = ("messages", "input", "system", "instructions", "tools", "functions")
_SCHEMA_KEYS: Final = ("response_format", "text", "output_config")  # an answer's schema is billed as input
_HOSTED: Final = ("web_", "browser_", "file_search", "code_", "image_generation", "mcp")
_OVERFLOW: Final = re.compile(
    r"context[ _](length|window|size|limit)|prompt is too long|input is too long|request[ _]too[ _]large"
    r"|reduce the length|too many (input )?tokens|maximum prompt length|input token count",
    re.IGNORECASE,
)


class Usage(NamedTuple):
    input: int  # cached ones included
    output: int  # reasoning ones included
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # the part of cache_write that is kept for an hour, at a higher price
    searches: int = 0
    estimated: bool = False


def field(value: Any, key: str) -> Any:
    """A member of a JSON object, or of the model that a client parsed it into."""
    if value is None:
        return None
    if isinstance(value, dict):
        return value.get(key)
    members = getattr(value, "__dict__", {})
    return members[key] if key in members else (getattr(value, "__pydantic_extra__", None) or {}).get(key)


def plain(value: Any) -> Any:
    """Users put a client's own response objects back into their history."""
    return value.model_dump(mode="json", exclude_unset=True, by_alias=True) if hasattr(value, "model_dump") else value


def history_key(format: Format) -> str:
    return "input" if format == "responses" else "messages"


def tokens_in(value: Any) -> int:
    """An estimate, since tokenizers are large and differ by model."""
    if isinstance(value, str):
        return (len(value) + 3) // 4 if value.isascii() else (len(value.encode(errors="replace")) + 2) // 3
    if isinstance(value, dict):
        kind = value.get("type")
        if isinstance(kind, str) and kind in _MEDIA:
            return _MEDIA_TOKENS
        return len(value) + sum(map(tokens_in, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(tokens_in, value))
    return tokens_in(plain(value)) if hasattr(value, "model_dump") else 0


def prompt_tokens(body: Body) -> int:
    return sum(tokens_in(body[key]) for key in _PROMPT_KEYS + _SCHEMA_KEYS if key in body)


def output_cap(body: Body) -> int | None:
    cap = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
    return cap * (body.get("n") or 1) if isinstance(cap, int) and cap > 0 else None


def held_by_provider(body: Body) -> bool:
    """Whether the request continues a conversation that it does not contain."""
    return bool(body.get("previous_response_id") or body.get("conversation"))


def hosted_tools(body: Body) -> list[str]:
    tools = body.get("tools")
    if not isinstance(tools, list | tuple):
        return []
    return [kind for tool in tools if isinstance(kind := field(tool, "type"), str) and kind.startswith(_HOSTED)]


def with_note(format: Format, body: Body, note: str) -> Body:
    """The request, with a last message from the guard."""
    key = history_key(format)
    history = body.get(key) or []
    if isinstance(history, str):
        history = [{"role": "user", "content": history}]
    return {**body, key: [*history, {"role": "user", "content": note}]}


def read_usage(format: Format, usage: Any) -> Usage | None:
    given, made = ("prompt", "completion") if format == "chat" else ("input", "output")
    input = _count(usage, f"{given}_tokens")
    output = _count(usage, f"{made}_tokens")
    if input is None or output is None:
        return None
    if format == "messages":
        read = _count(usage, "cache_read_input_tokens") or 0
        written = _count(usage, "cache_creation_input_tokens") or 0
        hour = _count(field(usage, "cache_creation"), "ephemeral_1h_input_tokens") or 0
        searches = _count(field(usage, "server_tool_use"), "web_search_requests") or 0
        return Usage(input + read + written, output, read, written, hour, searches)
    # Some providers count reasoning beside the output rather than in it, which only the total shows.
    output = max(output, (_count(usage, "total_tokens") or 0) - input)
    details = field(usage, f"{given}_tokens_details")
    return Usage(input, output, _count(details, "cached_tokens") or 0, _count(details, "cache_write_tokens") or 0)


def _count(usage: Any, key: str) -> int | None:
    """None if it is absurd: a negative count would switch a budget off."""
    value = field(usage, key)
    return int(value) if type(value) in (int, float) and 0 <= value < 1e12 else None


def answer_in(response: Any) -> Any:
    return field(response, "choices") or field(response, "output") or field(response, "content")


def is_overflow(status: int | None, message: str) -> bool:
    return status in (None, 400, 413, 422) and _OVERFLOW.search(message) is not None


def share_that_fits(message: str) -> float:
    """How much of a refused prompt to keep. Providers name the limit and the size, in either order."""
    if parts := re.search(r"([1-9]\d*) \+ (\d+) > (\d+)", message):  # the prompt, the answer's cap and the limit
        prompt, cap, limit = map(int, parts.groups())
        return 0.8 * (limit - cap) / prompt if limit > cap else 1.0
    sizes = [int(number.replace(",", "")) for number in re.findall(r"(?<![\w.-])\d[\d,]+\d(?![\w-])", message)][:2]
    return 0.8 * min(sizes) / max(sizes) if len(sizes) == 2 and min(sizes) else 0.5


class StreamReader:
    """Follows a response's bytes as the caller reads them, keeping only what the bill needs."""

    def __init__(self, format: Format, *, events: bool) -> None:
        self.model: str | None = None
        self.error: Any = None
        self.complete = False
        self.output_estimate = 0
        self._format = format
        self._events = events
        self._usage: dict[str, Any] = {}
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> None:
        self._unread += chunk
        if self._events and b"\n" in chunk:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                self._line(line)

    def close(self) -> Usage | None:
        """What the provider reported, which is only the input if the stream was cut short."""
        if self._events:
            self._line(self._unread)
        else:
            with suppress(msgspec.DecodeError):
                response = msgspec.json.decode(self._unread)
                self._note(response)
                self.complete = True
                self.output_estimate = tokens_in(answer_in(response))
        usage = read_usage(self._format, self._usage)
        if usage and self._format == "messages" and not self.complete:
            return usage._replace(output=max(usage.output, self.output_estimate), estimated=True)
        return usage

    def _line(self, line: bytearray) -> None:
        if not line.startswith(b"data:"):
            return
        try:
            event = msgspec.json.decode(line[5:])
        except msgspec.DecodeError:
            self.complete |= b"[DONE]" in line
            return
        if not isinstance(event, dict):
            return
        kind = event.get("type")
        if kind == "error":
            self.error = event
        self.complete |= kind in ("message_delta", "response.completed", "response.incomplete")
        self._note(event.get("response") or (event["message"] if kind == "message_start" else event))
        self._note(event.get("x_groq"))
        deltas = [event.get("delta")]
        for choice in event.get("choices") or ():
            self.complete |= bool(choice.get("finish_reason"))
            deltas.append(choice.get("delta"))
        self.output_estimate += sum(map(_delta_tokens, deltas))

    def _note(self, part: Any) -> None:
        if isinstance(part, dict):
            self.model = part.get("model") or self.model
            self.error = part.get("error") or self.error
            self._usage.update({key: value for key, value in (part.get("usage") or {}).items() if value is not None})


def _delta_tokens(delta: Any) -> int:
    if isinstance(delta, dict):
        return sum(tokens_in(value) for key, value in delta.items() if key not in ("type", "role", "signature"))
    return tokens_in(delta)
