"""What OpenAI's and Anthropic's formats share: a model in the body, and messages with a role and typed content."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from operator import contains
from typing import Any, Final
from urllib.parse import quote, unquote

import msgspec

from reknit.formats.answers import Answer
from reknit.formats.audio import seconds_of
from reknit.formats.base import Body, Speaker, WireFormat, WireRequest, WireResponse
from reknit.formats.members import members_of, plain, without
from reknit.formats.streams import ServerSentEvents, StreamReader
from reknit.formats.usage import Usage, count

_HOSTED_TOOLS: Final = ("web_", "browser_", "file_search", "code_", "image_generation", "mcp")
# Settings that one model takes and another refuses, or reads differently. Compatible servers take one another's.
_BOUND_SETTINGS: Final = (
    "reasoning",
    "reasoning_effort",
    "reasoning_format",
    "include_reasoning",
    "thinking",
    "verbosity",
    "logit_bias",
    "prediction",
    "speed",
)
_DEPLOYMENT: Final = re.compile(r"(?<=/deployments/)[^/]+")  # Azure chooses the model by this, whatever the body says
_REASONING_MODEL: Final = re.compile(r"(openai/)?(o\d|gpt-([5-9]|\d\d)(?!5-turbo))")  # OpenAI's
_CACHE_KEYS: Final = frozenset(
    {"cache_read_input_tokens", "cache_creation_input_tokens", "prompt_cache_hit_tokens", "cached_tokens"}
)
_SAMPLING: Final = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs")
_BAD_REQUEST_CODES: Final = ("invalid_", "image_", "unsupported_", "empty_image", "failed_to_download_image")
_SETTINGS: Final = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
        *("n", "stop", "stop_sequences", "max_tokens", "max_completion_tokens", "max_output_tokens", "reasoning"),
        *("reasoning_effort", "thinking", "verbosity", "parallel_tool_calls", "response_format", "text"),
        *("output_config",),
    }
)
_NOT_DEFINING: Final = frozenset({"authorization", "headers", "cache_control"})  # members of a tool
_AUDIO_TOKENS_A_SECOND: Final = 10  # OpenAI's
_PLAIN: Final = frozenset({dict})
_SYSTEM_ROLES: Final = ("system", "developer")
_THOUGHTS: Final = ("thinking", "redacted_thinking", "reasoning")


class RoleContentFormat(WireFormat):
    """The base of the formats whose messages are a role and its content."""

    history_key: str
    answer_key: str
    system_key: str | None = None  # the member that holds a system prompt beside the history
    media_types: frozenset[str]

    def model(self, request: WireRequest) -> Any:
        """The body's `model`, or else the deployment in the path."""
        if model := request.body.get("model"):
            return model
        deployment = _DEPLOYMENT.search(request.path)
        return unquote(deployment[0]) if deployment else None

    def asks_for_stream(self, request: WireRequest) -> bool:
        """Whether the body's `stream` is set."""
        return bool(request.body.get("stream"))

    def billing_tier(self, body: Body) -> str | None:
        """The body's `service_tier`."""
        return tier_named(body.get("service_tier"))

    def hosted_tools(self, body: Body) -> list[str]:
        """The types of the tools that run at the provider."""
        tools = body.get("tools")
        if not tools or not isinstance(tools, list | tuple):
            return []
        kinds = [kind for tool in tools if (kind := members_of(tool).get("type")) != "function"]
        return [kind for kind in kinds if isinstance(kind, str) and kind.startswith(_HOSTED_TOOLS)]

    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether the part's type is one of `media_types`."""
        kind = part.get("type")
        return isinstance(kind, str) and kind in self.media_types

    def audio_tokens_in(self, part: dict[str, Any]) -> int:
        """By the length of the part's `input_audio`."""
        return _AUDIO_TOKENS_A_SECOND * seconds_of(members_of(part.get("input_audio")).get("data"))

    def audio_tokens(self, body: Body) -> int:
        """Those of each part of each message."""
        contents = [content for one in self.messages(body) if isinstance(content := one.get("content"), list | tuple)]
        return sum(self.audio_tokens_in(part) for content in contents for part in content if isinstance(part, dict))

    def answer_media(self, body: Body) -> Collection[str]:
        """The body's `modalities`."""
        return body.get("modalities") or ()

    def history(self, body: Body) -> Any:
        """The member that `history_key` names."""
        return body.get(self.history_key)

    def messages(self, body: Body) -> list[Any]:
        """The history as a list. A bare string is one message of the user's."""
        history = self.history(body)
        if isinstance(history, str):
            return [_from_user(history)]
        if not isinstance(history, list | tuple):
            return []
        if _PLAIN.issuperset(map(type, history)):
            return list(history)
        return [plain(message) for message in history]

    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The body with another history. A bare string stays one."""
        if isinstance(self.history(body), str) and len(messages) == 1:
            return {**body, self.history_key: messages[0]["content"]}
        return {**body, self.history_key: messages}

    def speaker(self, message: Any) -> Speaker:
        """Whose message it is, by its role."""
        role = message.get("role")
        if role in _SYSTEM_ROLES:
            return "system"
        if self._is_result(message):
            return "result"
        return "user" if role == "user" else "assistant"

    @abstractmethod
    def _is_result(self, message: Any) -> bool:
        """Whether the message answers a tool call."""

    def edit_texts(self, message: Any, edit: Callable[[str], str]) -> Any:
        """The message, or any part of one, with its texts edited."""
        value = plain(message)
        if isinstance(value, str):
            return edit(value)
        if isinstance(value, list | tuple):
            return [self.edit_texts(item, edit) for item in value]
        if not isinstance(value, dict) or value.get("type") == "reasoning":  # signed, so not ours to edit
            return value
        keys = self._text_keys(value)
        return {key: self.edit_texts(item, edit) if key in keys else item for key, item in value.items()}

    def _text_keys(self, part: dict[str, Any]) -> tuple[str, ...]:
        """The members of a message or a part that lead to its texts."""
        return ("content", "text")

    def with_note(self, body: Body, note: str) -> Body:
        """The body with the note as a last message of the user's."""
        history = self.history(body) or []
        if isinstance(history, str):
            history = [_from_user(history)]
        return {**body, self.history_key: [*history, _from_user(note)]}

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request with another `model`. Reasoning goes, as it is signed or encrypted for the one that wrote it."""
        body = self._without_bound_settings(request.body)
        if is_reasoning_model(model):
            body = self._for_reasoning_model(body)
        body["model"] = model
        history = self.history(body)
        if isinstance(history, list | tuple) and _may_hold_thoughts(history):
            body[self.history_key] = self._without_thoughts(self.messages(body))
        return WireRequest(_DEPLOYMENT.sub(quote(model, safe=""), request.path), body)

    def _for_reasoning_model(self, body: Body) -> dict[str, Any]:
        """The body less what OpenAI's reasoning models refuse."""
        return without(body, *_SAMPLING)

    def _without_bound_settings(self, body: Body) -> dict[str, Any]:
        return without(body, *_BOUND_SETTINGS)

    def _without_thoughts(self, messages: list[Any]) -> list[Any]:
        kept = []
        for message in messages:
            content = message.get("content")
            if message.get("role") != "assistant" or not isinstance(content, list) or not content:
                kept.append(message)
                continue
            parts = [part for part in map(plain, content) if part.get("type") not in _THOUGHTS]
            if parts:
                kept.append({**message, "content": parts})
        return kept

    def read_response(self, response: Any) -> WireResponse:
        """The response's `usage`, `model` and `error`, and the member that `answer_key` names."""
        members = members_of(response)
        usage = _at_tier(self.read_usage(members.get("usage")), members.get("service_tier"))
        return WireResponse(usage, members.get("model"), members.get(self.answer_key), members.get("error"))

    def tool_schema(self, body: Body, name: str) -> Mapping[str, Any] | None:
        """The schema of the function with this name. Any name may be right where some tool is not a plain function."""
        tools = body.get("tools") or body.get("functions")
        if not isinstance(tools, list | tuple) or "prompt" in body:  # a stored prompt has tools of its own
            return {}
        all_plain = True
        for tool in tools:
            members = members_of(tool)
            function = members.get("function") or members
            if function.get("name") == name:
                return members_of(function.get("parameters") or function.get("input_schema"))
            all_plain = all_plain and members.get("type") in (None, "function", "custom")
        return None if all_plain else {}

    def system_prompt(self, body: Body) -> str:
        """The member that `system_key` names, and the messages of the system or the developer."""
        contents = [body.get(self.system_key)] if self.system_key else []
        contents += [one.get("content") for one in self.messages(body) if one.get("role") in _SYSTEM_ROLES]
        return "\n".join(text for content in contents for text in texts_in(content))

    def tool_definitions(self, body: Body) -> Sequence[Any]:
        """The body's `tools`, without credentials and without the mark that moves with a cache."""
        tools = body.get("tools") or body.get("functions")
        if not isinstance(tools, list | tuple):
            return []
        definitions = map(members_of, tools)
        return [tool if _NOT_DEFINING.isdisjoint(tool) else without(tool, *_NOT_DEFINING) for tool in definitions]

    def settings(self, body: Body) -> Mapping[str, Any]:
        """The members that set sampling, reasoning, the cap and the answer's form."""
        return {key: body[key] for key in _SETTINGS.intersection(body) if body[key] is not None}

    def error_message(self, error: Any) -> str:
        """The error's `message` and `code`, whether or not it is wrapped in an `error`."""
        error = members_of(error).get("error") or error
        members = members_of(error)
        code = members.get("code")
        return f"{members.get('message') or error} {code if isinstance(code, str) and not code.isdigit() else ''}"

    def error_status(self, error: Any) -> int | None:
        """The error's `status_code`, or 400 if its code or type says that the request was wrong."""
        members = members_of(members_of(error).get("error") or error)
        kind = str(members.get("code") or members.get("type"))
        return members.get("status_code") or (400 if kind.startswith(_BAD_REQUEST_CODES) else None)


class JsonEventReader(StreamReader):
    """The base of the readers of these formats' streams: server-sent events, each a JSON object."""

    def __init__(self, format: WireFormat) -> None:
        self._format = format
        self._events = ServerSentEvents()
        self._counts: dict[str, Any] = {}
        self._tier: Any = None

    def feed(self, chunk: bytes) -> None:
        """Read the events that these bytes complete."""
        for data in self._events.feed(chunk):
            self._read_data(data)

    def close(self) -> Usage | None:
        """Read the last event, and return the usage that the events add up to."""
        for data in self._events.close():
            self._read_data(data)
        return _at_tier(self._format.read_usage(self._counts), self._tier)

    def _read_data(self, data: bytearray) -> None:
        try:
            event = msgspec.json.decode(data)
        except msgspec.DecodeError:
            self.over |= b"[DONE]" in data
            self.complete |= self.over
            return
        if not isinstance(event, dict):
            return
        if event.get("type") == "error":
            self.error = event
        self._read_event(event)

    @abstractmethod
    def _read_event(self, event: dict[str, Any]) -> None:
        """Note what one event says."""

    def _note_summary(self, part: Any) -> None:
        """Keep the model, the error and the counts, from an object that may hold any of them."""
        if not isinstance(part, dict):
            return
        self.model = part.get("model") or self.model
        self.error = part.get("error") or self.error
        self._tier = part.get("service_tier") or self._tier
        counts = part.get("usage") or {}
        self._counts.update({key: value for key, value in counts.items() if value is not None})

    def _answer(self) -> Answer:
        """The answer, which the first event that belongs to one begins."""
        self.answer = self.answer or Answer()
        return self.answer

    def _note_delta(self, delta: Any) -> None:
        if isinstance(delta, dict):
            delta = [value for key, value in delta.items() if key not in ("type", "role", "signature")]
        self.output_estimate += self._format.tokens_in(delta)


def texts_in(content: Any) -> list[str]:
    """The texts of a message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return [content]
    if isinstance(content, list | tuple):
        return [text for part in content if isinstance(text := members_of(part).get("text"), str)]
    return []


def schema_in(form: Any) -> Mapping[str, Any] | None:
    """The schema in a request's `format` object: empty for any JSON, and None for text."""
    members = members_of(form)
    if members.get("type") not in ("json_schema", "json_object"):
        return None
    return members_of(members_of(members.get("json_schema") or members).get("schema"))


def is_reasoning_model(model: object) -> bool:
    """Whether a name is that of one of OpenAI's reasoning models, which refuse some settings that others take."""
    return isinstance(model, str) and _REASONING_MODEL.match(model) is not None and "-chat" not in model


def tier_named(tier: Any) -> str | None:
    """A class of service, unless the choice is left to the provider."""
    return tier if isinstance(tier, str) and tier != "auto" else None


def _at_tier(usage: Usage | None, tier: Any) -> Usage | None:
    return usage._replace(tier=tier_named(tier)) if usage is not None and tier else usage


def positive_cap(cap: Any) -> int | None:
    """A request's cap on output, if it is one that a provider would take."""
    return cap if isinstance(cap, int) and cap > 0 else None


def read_openai_usage(counts: Any, input_key: str, output_key: str, details_key: str) -> Usage | None:
    """A usage object of either of OpenAI's formats, which differ only in these keys."""
    members = members_of(counts)
    input = count(members.get(input_key))
    output = count(members.get(output_key))
    if input is None or output is None:
        return None
    if members.get(details_key) is None and _CACHE_KEYS.isdisjoint(members):
        return Usage(input, max(output, (count(members.get("total_tokens")) or 0) - input))
    details = members_of(members.get(details_key))
    # Gateways and other providers have names of their own for the cache.
    read = (
        count(
            details.get("cached_tokens")
            or members.get("cache_read_input_tokens")
            or members.get("prompt_cache_hit_tokens")
            or members.get("cached_tokens")
        )
        or 0
    )
    written = (
        count(
            details.get("cache_write_tokens")
            or details.get("cache_creation_tokens")
            or members.get("cache_creation_input_tokens")
        )
        or 0
    )
    hour = 0
    # Some count the cache beside the input, or reasoning beside the output, which only the total shows.
    beside = (count(members.get("total_tokens")) or 0) - input - output
    if read + written > input or beside == read + written:
        input += read + written
        beside -= read + written
    if written:
        lives = members_of(details.get("cache_creation_token_details") or members.get("cache_creation"))
        hour = min(count(lives.get("ephemeral_1h_input_tokens")) or 0, written)
    return Usage(input, output + max(beside, 0), read, written, hour)


def _may_hold_thoughts(history: Sequence[Any]) -> bool:
    """A quick look, since a long chat of plain texts is switched at every call of an outage."""
    if not _PLAIN.issuperset(map(type, history)) or not all(map(contains, history, repeat("role"))):
        return True
    return list in map(type, map(dict.get, history, repeat("content")))


def _from_user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
