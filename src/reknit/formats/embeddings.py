"""Requests for embeddings. They are counted and priced, and never changed: another vector would spoil an index."""

from typing import Any, Final

from reknit.formats.base import EMBEDDING, Body, WireRequest, WireResponse
from reknit.formats.chat import CHAT
from reknit.formats.gemini import GEMINI, model_in
from reknit.formats.members import members_of
from reknit.formats.protojson import items, member
from reknit.formats.registry import register
from reknit.formats.single_prompt import SinglePromptFormat
from reknit.formats.streams import StreamReader
from reknit.formats.usage import Usage, count


class EmbeddingsFormat(SinglePromptFormat):
    """The format of OpenAI's `/embeddings`, and the base of the others."""

    name = "embeddings"
    operation = EMBEDDING
    writes_text = False
    prompt_keys: tuple[str, ...] = ("input",)

    def serves(self, path: str) -> bool:
        """Whether the path ends in `/embeddings`."""
        return path.endswith("/embeddings")

    def model(self, request: WireRequest) -> Any:
        """The body's `model`, or else Azure's deployment."""
        return CHAT.model(request)

    def asks_for_stream(self, request: WireRequest) -> bool:
        """It never does."""
        return False

    def output_cap(self, body: Body) -> int | None:
        """None."""
        return None

    def tokens_in(self, value: Any) -> int:
        """The estimated tokens in an input, which may be given as a list of tokens."""
        if isinstance(value, list | tuple) and value:
            return len(value) if isinstance(value[0], int) else sum(map(self.tokens_in, value))
        return super().tokens_in(value)

    def prompt_tokens(self, body: Body) -> int:
        """The estimated size of the inputs."""
        return self.tokens_in([body.get(key) for key in self.prompt_keys]) or super().prompt_tokens(body)

    def model_obstacle(self, request: WireRequest, model: str) -> str | None:
        """Why no other model will do."""
        return "another model's vectors cannot be compared with this one's"

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """Raise ValueError, for the reason that `model_obstacle` gives."""
        raise ValueError(self.model_obstacle(request, model))

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, which has no output."""
        members = members_of(counts)
        return input_only(members.get("prompt_tokens") or members.get("total_tokens"))

    def read_response(self, response: Any) -> WireResponse:
        """The response's `usage`, `model` and `error`."""
        members = members_of(response)
        return WireResponse(self.read_usage(members.get("usage")), members.get("model"), None, members.get("error"))

    def stream_reader(self) -> StreamReader:
        """Raise ValueError, since `asks_for_stream` is never true."""
        raise ValueError("embeddings are not streamed")

    def error_message(self, error: Any) -> str:
        """The error's text, as in a chat."""
        return CHAT.error_message(error)

    def error_status(self, error: Any) -> int | None:
        """The error's status, as in a chat."""
        return CHAT.error_status(error)

    def is_overflow(self, status: int | None, message: str) -> bool:
        """No: an input that is too long is the caller's mistake, and no trim mends it."""
        return False


class GeminiEmbeddingsFormat(EmbeddingsFormat):
    """The format of Google's three methods for embeddings."""

    name = "gemini_embeddings"
    prompt_keys = ("content", "requests", "instances")

    def serves(self, path: str) -> bool:
        """Whether the path is one of those. Vertex AI's `predict` serves other kinds of model too."""
        if path.endswith(":predict"):
            return "embedding" in model_in(path)
        return path.endswith((":embedContent", ":batchEmbedContents"))

    def model(self, request: WireRequest) -> Any:
        """The path's last name."""
        return model_in(request.path)

    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether the part holds inline data or names a file."""
        return GEMINI.is_media(part) or "bytesBase64Encoded" in part

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, which has no output."""
        return input_only(member(counts, "promptTokenCount") or member(counts, "totalTokenCount"))

    def read_response(self, response: Any) -> WireResponse:
        """The response's usage, which `predict` gives for each input apart."""
        usage = self.read_usage(member(response, "usageMetadata"))
        statistics = [member(member(one, "embeddings"), "statistics") for one in items(member(response, "predictions"))]
        tokens = sum(count(member(one, "tokenCount")) or 0 for one in statistics)
        return WireResponse(usage or input_only(tokens or None), None, None, None)

    def error_message(self, error: Any) -> str:
        """The error's `message` and `status`."""
        return GEMINI.error_message(error)


def input_only(tokens: Any) -> Usage | None:
    """The usage of a call that has no output; None if the count is absent or absurd."""
    input = count(tokens)
    return None if input is None else Usage(input, 0)


EMBEDDINGS: Final = register(EmbeddingsFormat())
GEMINI_EMBEDDINGS: Final = register(GeminiEmbeddingsFormat())
