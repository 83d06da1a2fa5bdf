"""The protocol that every wire format implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, Final, Literal, NamedTuple

import msgspec

from reknit.formats import faults, overflow, segments
from reknit.formats.answers import Answer
from reknit.formats.members import plain
from reknit.formats.streams import StreamReader
from reknit.formats.usage import CacheLife, Usage

Body = Mapping[str, Any]
Speaker = Literal["system", "user", "assistant", "result"]  # a result is a tool's

# Kinds of call, as the GenAI conventions name them.
CONVERSATION: Final = "chat"
TEXT_COMPLETION: Final = "text_completion"
EMBEDDING: Final = "embeddings"

_MOST_PARTS: Final = 5_000_000
MEDIA_TOKENS: Final = 1500  # a picture is billed by its pixels, not by the length of its encoding
_TOOLS_KEYS: Final = ("tools", "toolConfig")
_MOST_TOOL_SETS: Final = 1024

_counted_tools: dict[tuple[str, int], int] = {}  # tokens, by the format and a hash of the tools


class WireRequest(NamedTuple):
    """A model call as it is posted. Some formats name the model, or ask for a stream, in the path."""

    path: str  # without the query
    body: Body


class WireResponse(NamedTuple):
    """What a whole response says. A part that it lacks is None."""

    usage: Usage | None
    model: Any
    answer: Any
    error: Any  # one inside a response whose status said success


class WireFormat(ABC):
    """How one API writes a model call. It keeps no state, and returns a copy of whatever it changes.

    A body or a response may hold a client's parsed objects in place of plain JSON.
    """

    name: str
    prompt_keys: tuple[str, ...]  # the members of a body that are billed as input
    usage_marks: tuple[str, ...]  # keys that tell its usage object from another format's
    operation: str = CONVERSATION
    holds_history = False  # a request may continue an earlier response, which the provider keeps
    writes_text = True  # False for an API that gives a short result, with no stream and no cap
    price_list: str | None = None  # the provider in genai-prices, for an API with prices of its own

    # The request

    @abstractmethod
    def serves(self, path: str) -> bool:
        """Whether a POST to this path, with or without the base address's own, is a call in this format."""

    def dialect(self, request: WireRequest) -> "WireFormat":
        """The format to follow this request in: itself, unless its path carries bodies of several formats."""
        return self

    @abstractmethod
    def model(self, request: WireRequest) -> Any:
        """The model that the request asks for, or None."""

    @abstractmethod
    def asks_for_stream(self, request: WireRequest) -> bool:
        """Whether the answer is to come as a stream of events."""

    @abstractmethod
    def output_cap(self, body: Body) -> int | None:
        """The most tokens that the answers may take together, if the request says."""

    def held_by_provider(self, body: Body) -> bool:
        """Whether the request continues a conversation that it does not contain."""
        return False

    def continued_id(self, body: Body) -> str | None:
        """The id of the response that the request continues, if it names one."""
        return None

    def answers_later(self, body: Body) -> bool:
        """Whether the response only acknowledges the request, so that its usage will never be seen."""
        return False

    @abstractmethod
    def hosted_tools(self, body: Body) -> list[str]:
        """The kinds of the request's tools that run at the provider."""

    # Budgets

    def billing_tier(self, body: Body) -> str | None:
        """The class of service that the request asks for, such as "priority"."""
        return None

    def cache_life(self, body: Body) -> CacheLife | None:
        """The longest for which the request asks that its prompt be cached, which may cost extra."""
        return None

    def answer_count(self, body: Body) -> int:
        """How many answers the request asks for."""
        return 1

    def answer_media(self, body: Body) -> Collection[str]:
        """The kinds of output that the request asks for, in lower case, such as "audio" and "image"."""
        return ()

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The settings that can cap this request's output, the likeliest to be accepted first."""
        return ()

    def with_output_cap(self, body: Body, name: str, tokens: int) -> Body:
        """The body with its answers held to so many tokens together, by one of `cap_names`."""
        return {**body, name: tokens}

    def asking_for_usage(self, request: WireRequest) -> Body | None:
        """The body with a request for the usage, if none would come without that."""
        return None

    def refuses_usage(self, message: str) -> bool:
        """Whether an error names what `asking_for_usage` added."""
        return False

    # Sizes

    @abstractmethod
    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether an object is a picture, a sound or a file, rather than text."""

    def audio_tokens_in(self, part: dict[str, Any]) -> int:
        """The estimated tokens of a part that is a sound; 0 for any other."""
        return 0

    def audio_tokens(self, body: Body) -> int:
        """How many of the prompt's estimated tokens are sound."""
        return 0

    def tokens_in(self, value: Any) -> int:
        """The tokens in any part of a body or an answer. An estimate, as tokenizers are large and differ by model."""
        # A long conversation has thousands of parts, so there is no call for each.
        tokens = 0
        parts = [value]
        for part in parts:
            if isinstance(part, str):
                tokens += (len(part) + 3) // 4 if part.isascii() else (len(part.encode(errors="replace")) + 2) // 3
                continue
            if isinstance(part, dict):
                if self.is_media(part):
                    tokens += self.audio_tokens_in(part) or MEDIA_TOKENS
                else:
                    tokens += len(part)
                    parts += part.values()
            elif part is None:
                continue
            elif isinstance(part, (list, tuple)):
                parts += part
            elif hasattr(part, "model_dump"):
                parts.append(plain(part))
            if len(parts) > _MOST_PARTS:
                raise RecursionError("the value holds itself, or is far larger than any prompt")
        return tokens

    def prompt_tokens(self, body: Body) -> int:
        """The estimated size of the prompt. Where no history is found, any member may be prompt, so all count."""
        history = self.history(body)
        if not history:
            return self.tokens_in(list(body.values())) + len(body)
        tokens = 0
        for key in self.prompt_keys:
            part = body.get(key)
            if part is history and type(part) is list:
                tokens += sum(segments.measure(self, part, self.tokens_in))
            elif part is not None:
                tokens += self._tokens_in_tools(part) if key in _TOOLS_KEYS else self.tokens_in(part)
        return tokens

    def _tokens_in_tools(self, tools: Any) -> int:
        """An agent sends the same tools with every call, and to recognise them takes a tenth as long as to count."""
        try:
            key = (self.name, hash(msgspec.json.encode(tools)))
        except (TypeError, ValueError):  # they are not plain JSON
            return self.tokens_in(tools)
        tokens = _counted_tools.get(key)
        if tokens is None:
            if len(_counted_tools) >= _MOST_TOOL_SETS:
                _counted_tools.clear()
            tokens = self.tokens_in(tools)
            _counted_tools[key] = tokens
        return tokens

    # The history

    @abstractmethod
    def history(self, body: Body) -> Any:
        """The conversation just as the body holds it, or None."""

    @abstractmethod
    def messages(self, body: Body) -> list[Any]:
        """The conversation as a list of plain messages; empty if the body holds none."""

    @abstractmethod
    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The body with another conversation."""

    @abstractmethod
    def speaker(self, message: Any) -> Speaker:
        """Whose message it is. A trim keeps a result with the assistant's messages that called for it."""

    @abstractmethod
    def edit_texts(self, message: Any, edit: Callable[[str], str]) -> Any:
        """The message, with `edit` applied to each text that may be shortened."""

    @abstractmethod
    def with_note(self, body: Body, note: str) -> Body:
        """The body with a last message from the guard."""

    def after_trim(self, body: Body) -> Body:
        """A trimmed body, less any reasoning that was bound to the history as it was."""
        return body

    def refused_thoughts(self, body: Body, message: str) -> list[int]:
        """The ids of the reasoning that an error says is bound to another history, and of all that follows it."""
        return []

    def without_thoughts(self, body: Body, ids: Container[int]) -> Body:
        """The body less the reasoning with these ids; the same body if it has none of it."""
        return body

    # Switching

    def model_obstacle(self, request: WireRequest, model: str) -> str | None:
        """Why the request cannot go to this model, whatever its size."""
        return None

    def switch_obstacle(self, body: Body, window: int | None) -> str | None:
        """Why the request cannot go to a model with this context window."""
        if self.held_by_provider(body):
            return "the provider holds the conversation, with the first model's reasoning"
        if window is not None and self.prompt_tokens(body) + (self.output_cap(body) or 0) > window:
            return f"the prompt does not fit its window of {window:,} tokens"
        return None

    @abstractmethod
    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request for another model, less the settings and the reasoning that are bound to the first."""

    def rehost(self, request: WireRequest, model: str) -> WireRequest:
        """The request for the same model at another provider, which knows it by this name. Its settings stay."""
        if self.model(request) == model:
            return request
        path, switched = self.switch(request, model)
        return WireRequest(path, {**request.body, "model": model} if "model" in switched else request.body)

    # The response

    @abstractmethod
    def read_usage(self, counts: Any) -> Usage | None:
        """What a provider's usage object says; None unless it counts both input and output."""

    @abstractmethod
    def read_response(self, response: Any) -> WireResponse:
        """What a whole response says."""

    @abstractmethod
    def stream_reader(self) -> StreamReader:
        """A reader for the bytes of one streamed response."""

    # Signs

    @abstractmethod
    def read_answer(self, response: Any) -> Answer | None:
        """The answer in a whole response; None if it holds none that this format knows."""

    @abstractmethod
    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The JSON schema that the answer must fit: empty if any JSON will do, and None if any text will."""

    @abstractmethod
    def tool_schema(self, body: Body, name: str) -> Mapping[str, Any] | None:
        """The JSON schema of a function's arguments: empty if it is unknown, and None if there is no such function."""

    @abstractmethod
    def system_prompt(self, body: Body) -> str:
        """The text of the system prompt, wherever the body holds it."""

    @abstractmethod
    def tool_definitions(self, body: Body) -> Sequence[Any]:
        """The definitions of the request's tools, less what changes from call to call, such as a token."""

    @abstractmethod
    def settings(self, body: Body) -> Mapping[str, Any]:
        """The settings that shape the answer, such as the temperature and the cap."""

    @abstractmethod
    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """Each result in a conversation, after its tool's name."""

    # Errors

    @abstractmethod
    def error_message(self, error: Any) -> str:
        """The text and code of an error, from a response's body or from inside a stream."""

    @abstractmethod
    def error_status(self, error: Any) -> int | None:
        """The HTTP status that an error inside a successful response gives itself, if any."""

    def is_overflow(self, status: int | None, message: str) -> bool:
        """Whether an error says that the prompt was too long."""
        return overflow.is_overflow(status, message)

    def is_callers_fault(self, status: int | None, message: str) -> bool:
        """Whether an error says that the request was wrong, rather than that the model cannot be had."""
        return faults.is_callers_fault(status, message)

    def share_that_fits(self, message: str, estimate: int = 0) -> float:
        """How much to keep of a prompt, of about `estimate` tokens, that was refused with this message."""
        return overflow.share_that_fits(message, estimate)
