"""Amazon Bedrock's InvokeModel, which carries each family of models' own format.

`INVOKE` is registered for the path, and reads the families that take one prompt. Its `dialect` gives the others.
"""

from base64 import b64decode
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Final

import msgspec

from reknit.formats import bedrock
from reknit.formats.answers import Answer
from reknit.formats.base import TEXT_COMPLETION, Body, WireFormat, WireRequest, WireResponse
from reknit.formats.chat import ChatFormat
from reknit.formats.converse import ConverseEventReader, ConverseFormat
from reknit.formats.embeddings import EmbeddingsFormat
from reknit.formats.members import members_of, without
from reknit.formats.messages import MessagesFormat
from reknit.formats.registry import register
from reknit.formats.role_content import positive_cap
from reknit.formats.single_prompt import SinglePromptFormat
from reknit.formats.streams import StreamReader, as_event
from reknit.formats.usage import Usage, count

_METRICS: Final = "amazon-bedrock-invocationMetrics"  # Bedrock's own counts, in a stream's last chunk
_HEADERS: Final = {
    "inputTokenCount": "x-amzn-bedrock-input-token-count",
    "outputTokenCount": "x-amzn-bedrock-output-token-count",
    "cacheReadInputTokenCount": "x-amzn-bedrock-cache-read-input-token-count",
    "cacheWriteInputTokenCount": "x-amzn-bedrock-cache-write-input-token-count",
}
# The names that Meta, Mistral, Cohere, AI21, DeepSeek, Titan and the first Claude models use.
_PROMPTS: Final = ("prompt", "inputText", "message")
_CAPS: Final = ("max_gen_len", "max_tokens", "max_tokens_to_sample", "maxTokens", "maxTokenCount")
_USUAL_CAP: Final = 512
_CHOICES: Final = ("outputs", "results", "generations", "choices", "completions")
_TEXTS: Final = ("generation", "outputText", "completion", "text")
_FINISHES: Final = ("stop_reason", "completionReason", "finish_reason")
_EMBEDDING_MARKS: Final = frozenset({"texts", "input_type", "singleEmbeddingParams", "normalize", "dimensions"})


class InvokedFormat(WireFormat):
    """What InvokeModel adds to a family's format: the model in the path, and Bedrock's own counts and errors."""

    def serves(self, path: str) -> bool:
        """Whether the path is InvokeModel's, or its stream's."""
        return bedrock.action_in(path).startswith("invoke")

    def model(self, request: WireRequest) -> Any:
        """The id in the path."""
        return bedrock.model_in(request.path)

    def asks_for_stream(self, request: WireRequest) -> bool:
        """Whether the path is a stream's."""
        return request.path.endswith("-stream")

    def model_obstacle(self, request: WireRequest, model: str) -> str | None:
        """Why a model of another family will not do."""
        families = {bedrock.family_of(model), bedrock.family_of(self.model(request))} - {None}
        if len(families) > 1:
            return "InvokeModel takes another body for that family of models"
        return super().model_obstacle(request, model)

    def error_message(self, error: Any) -> str:
        """The error's message and code."""
        return bedrock.error_message(error)

    def error_status(self, error: Any) -> int | None:
        """The status of the exception that a stream names."""
        return bedrock.error_status(error)

    def _switched(self, request: WireRequest, model: str, body: Body) -> WireRequest:
        """The request at another model's path. Its body names a model only if it did before."""
        kept = body if "model" in request.body else without(body, "model")
        return WireRequest(bedrock.path_with_model(request.path, model), kept)

    def _counted(self, read: WireResponse, response: Any) -> WireResponse:
        """What a response says, with Bedrock's counts where it has none, and without the maker's name for the model."""
        return read._replace(usage=read.usage or _read_metrics(members_of(response).get(_METRICS)), model=None)


class InvokedMessagesFormat(InvokedFormat, MessagesFormat):
    """Anthropic's messages through InvokeModel."""

    name = "invoke_messages"

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request for another Claude model."""
        return self._switched(request, model, super().switch(request, model).body)

    def read_response(self, response: Any) -> WireResponse:
        """What a whole response says."""
        return self._counted(super().read_response(response), response)

    def stream_reader(self) -> StreamReader:
        """A reader of message events in Bedrock's chunks."""
        return _ChunkReader.of_events(super().stream_reader())


class InvokedChatFormat(InvokedFormat, ChatFormat):
    """Chat completions through InvokeModel, as OpenAI's, Mistral's and most open models take them."""

    name = "invoke_chat"

    def asking_for_usage(self, request: WireRequest) -> Body | None:
        """None: Bedrock's own counts come unasked."""
        return None

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request for another model of the family."""
        return self._switched(request, model, super().switch(request, model).body)

    def read_response(self, response: Any) -> WireResponse:
        """What a whole response says."""
        return self._counted(super().read_response(response), response)

    def stream_reader(self) -> StreamReader:
        """A reader of completion chunks in Bedrock's chunks."""
        return _ChunkReader.of_events(super().stream_reader())


class InvokedNovaFormat(InvokedFormat, ConverseFormat):
    """Amazon Nova's messages through InvokeModel, which are Converse's."""

    name = "invoke_nova"

    def output_cap(self, body: Body) -> int | None:
        """The cap in `inferenceConfig`, by either of its names."""
        return super().output_cap(body) or positive_cap(members_of(body.get("inferenceConfig")).get("max_new_tokens"))

    def read_response(self, response: Any) -> WireResponse:
        """What a whole response says."""
        return self._counted(super().read_response(response), response)

    def stream_reader(self) -> StreamReader:
        """A reader of Converse's events in Bedrock's chunks."""
        reader = ConverseEventReader(self)

        def read(chunk: bytes) -> None:
            for kind, event in msgspec.json.decode(chunk).items():
                reader.read_event(kind, event)

        return _ChunkReader(reader, read)


class InvokedEmbeddingsFormat(InvokedFormat, EmbeddingsFormat):
    """Titan's, Cohere's and Nova's embeddings through InvokeModel."""

    name = "invoke_embeddings"
    prompt_keys = ("inputText", "texts", "inputs", "singleEmbeddingParams")

    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether the object holds a picture, a sound or a film."""
        return "bytes" in part or "image_url" in part

    def read_response(self, response: Any) -> WireResponse:
        """Bedrock's counts, which only Titan repeats in the body."""
        members = members_of(response)
        counts = members.get(_METRICS) or {"inputTokenCount": members.get("inputTextTokenCount")}
        return WireResponse(_read_metrics({"outputTokenCount": 0, **counts}), None, None, None)


class InvokedPromptFormat(InvokedFormat, SinglePromptFormat):
    """The families that take one prompt, already in their chat template. A trim cuts its middle."""

    name = "invoke"
    operation = TEXT_COMPLETION
    prompt_keys = (*_PROMPTS, "chat_history", "preamble", "documents", "tools", "tool_results")

    def dialect(self, request: WireRequest) -> WireFormat:
        """The format of this request's body. The body tells, since an inference profile's ARN names no family."""
        body = request.body
        messages = body.get("messages")
        if messages is None:
            embeds = "embed" in request.path or not _EMBEDDING_MARKS.isdisjoint(body)
            return INVOKED_EMBEDDINGS if embeds else self
        if "anthropic_version" in body:
            return INVOKED_MESSAGES
        is_nova = "schemaVersion" in body or "inferenceConfig" in body or "amazon.nova" in request.path
        return INVOKED_NOVA if is_nova else INVOKED_CHAT

    def output_cap(self, body: Body) -> int | None:
        """The cap, by whichever name the family gives it, or else the one that most families then apply."""
        cap = _first(body, _CAPS) or _first(members_of(body.get("textGenerationConfig")), _CAPS)
        return positive_cap(cap) or _USUAL_CAP

    def history(self, body: Body) -> Any:
        """The prompt."""
        return _first(body, _PROMPTS)

    def messages(self, body: Body) -> list[Any]:
        """The prompt, as the one message."""
        prompt = self.history(body)
        return [prompt] if isinstance(prompt, str) else []

    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The body with another prompt."""
        return {**body, next(key for key in _PROMPTS if key in body): messages[0]}

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request for another model of the family."""
        return WireRequest(bedrock.path_with_model(request.path, model), request.body)

    def read_usage(self, counts: Any) -> Usage | None:
        """Bedrock's own counts."""
        return _read_metrics(counts)

    def read_response(self, response: Any) -> WireResponse:
        """Bedrock's counts, or else those that some families give in the body, and the text."""
        members = members_of(response)
        own = {
            "inputTokenCount": _first(members, ("prompt_token_count", "inputTextTokenCount")),
            "outputTokenCount": _first(_choice(members), ("generation_token_count", "tokenCount")),
        }
        return WireResponse(_read_metrics(members.get(_METRICS) or own), None, _first(_choice(members), _TEXTS), None)

    def read_answer(self, response: Any) -> Answer | None:
        """The first text, and why it ends."""
        answer = Answer()
        return None if _read_text(answer, members_of(response)) is None else answer

    def stream_reader(self) -> StreamReader:
        """A reader of pieces of text in Bedrock's chunks."""
        reader = _TextReader(self)
        return _ChunkReader(reader, reader.feed)


class BedrockMessagesFormat(MessagesFormat):
    """Messages as `AnthropicBedrock` has them: asked for as from Anthropic, and streamed as by InvokeModel."""

    def read_response(self, response: Any) -> WireResponse:
        """What a whole response says, less Anthropic's name for the model, which has another price."""
        return super().read_response(response)._replace(model=None)

    def stream_reader(self) -> StreamReader:
        """A reader of message events in Bedrock's chunks."""
        return INVOKED_MESSAGES.stream_reader()

    def error_status(self, error: Any) -> int | None:
        """The status of the exception that a stream names."""
        return bedrock.error_status(error)


class _ChunkReader(bedrock.BedrockStreamReader):
    """Takes a family's own events out of Bedrock's chunks, for that family's reader."""

    _metrics: Any = None

    def __init__(self, inner: StreamReader, read: Callable[[bytes], None]) -> None:
        super().__init__()
        self._inner = inner
        self._read = read

    @classmethod
    def of_events(cls, inner: StreamReader) -> "_ChunkReader":
        """For a family whose reader takes server-sent events."""
        return cls(inner, partial(_feed_event, inner))

    def read_event(self, kind: str, event: Any) -> None:
        if kind != "chunk":
            return
        chunk = b64decode(event["bytes"])
        if _METRICS.encode() in chunk:
            self._metrics = msgspec.json.decode(chunk).get(_METRICS)
        self._read(chunk)
        inner = self._inner
        self.answer = inner.answer
        self.output_estimate = inner.output_estimate
        self.error = self.error or inner.error
        self.over = self._metrics is not None
        self.complete = inner.complete or self.over

    def close(self) -> Usage | None:
        own = self._inner.close()
        return own if own and not own.estimated else _read_metrics(self._metrics) or own


class _TextReader(StreamReader):
    """Is fed one whole chunk at a time, each shaped like a response."""

    def __init__(self, format: WireFormat) -> None:
        self._format = format

    def feed(self, chunk: bytes) -> None:
        answer = self.answer or Answer()
        text = _read_text(answer, members_of(msgspec.json.decode(chunk)))
        if text is not None:
            self.answer = answer
            self.output_estimate += self._format.tokens_in(text)

    def close(self) -> Usage | None:
        return None


def with_counts(response: Any, headers: Mapping[str, str]) -> Any:
    """A whole response with the counts from its headers, whose names are in lower case, where a stream has them."""
    counts = {key: int(headers[name]) for key, name in _HEADERS.items() if headers.get(name, "").isdecimal()}
    return {**members_of(response), _METRICS: counts} if counts else response


def _read_metrics(metrics: Any) -> Usage | None:
    members = members_of(metrics)
    uncached, output, read, written = (count(members.get(key)) for key in _HEADERS)
    if uncached is None or output is None:
        return None
    return Usage(uncached + (read or 0) + (written or 0), output, read or 0, written or 0)


def _feed_event(reader: StreamReader, chunk: bytes) -> None:
    reader.feed(as_event(chunk))


def _first(members: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((members[key] for key in keys if members.get(key) is not None), None)


def _choice(response: Mapping[str, Any]) -> Mapping[str, Any]:
    choices = _first(response, _CHOICES)
    return members_of(choices[0]) if choices and isinstance(choices, list) else response


def _read_text(answer: Answer, response: Mapping[str, Any]) -> Any:
    """Add a response's text and finish reason to an answer, and return the text."""
    choice = _choice(response)
    reason = _first(choice, _FINISHES)
    answer.note_finish("stop" if reason == "FINISH" else reason)
    if choice.get("tool_calls"):
        answer.has_more = True
    text = _first(choice, _TEXTS)
    answer.text.add(text)
    return text


INVOKED_MESSAGES: Final = InvokedMessagesFormat()
INVOKED_CHAT: Final = InvokedChatFormat()
INVOKED_NOVA: Final = InvokedNovaFormat()
INVOKED_EMBEDDINGS: Final = InvokedEmbeddingsFormat()
BEDROCK_MESSAGES: Final = BedrockMessagesFormat()
INVOKE: Final = register(InvokedPromptFormat())
