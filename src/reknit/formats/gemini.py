"""Google's generateContent, on the Gemini API and on Vertex AI."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final
from urllib.parse import quote, unquote

from reknit.formats.answers import Answer
from reknit.formats.audio import seconds_of
from reknit.formats.base import MEDIA_TOKENS, Body, Speaker, WireFormat, WireRequest, WireResponse
from reknit.formats.members import members_of
from reknit.formats.protojson import items, member, snake_case, with_member, without_members
from reknit.formats.registry import register
from reknit.formats.role_content import JsonEventReader, positive_cap
from reknit.formats.streams import StreamReader
from reknit.formats.structured import edited_as_text
from reknit.formats.usage import Usage, count
from reknit.protocol import signs

_AUDIO_TOKENS_A_SECOND: Final = 32
_MEDIA: Final = frozenset({"inlineData", "inline_data", "fileData", "file_data"})
_HOSTED_TOOLS: Final = (
    "googleSearch",
    "googleSearchRetrieval",
    "enterpriseWebSearch",
    "googleMaps",
    "urlContext",
    "codeExecution",
    "fileSearch",
    "retrieval",
    "mcpServers",
)
_FINISHES: Final = {"IMAGE_PROHIBITED_CONTENT": "safety", "IMAGE_RECITATION": "safety", "MODEL_ARMOR": "safety"}
_FAILED_CALLS: Final = ("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL")
# From Gemini 3 on, a function call must be signed. Google documents this signature for one that another model made.
_FOREIGN_SIGNATURE: Final = "skip_thought_signature_validator"
_BEFORE_GEMINI_3: Final = re.compile(r"gemini-[12]\.")


class GeminiFormat(WireFormat):
    """The format of `models/MODEL:generateContent`, in which the path names the model and asks for a stream."""

    name = "gemini"
    prompt_keys = (
        *("contents", "tools", "systemInstruction", "system_instruction"),
        *("generationConfig", "generation_config"),  # an answer's schema is billed as input
    )
    usage_marks = ("promptTokenCount", "prompt_token_count")

    def serves(self, path: str) -> bool:
        """Whether the path ends in one of the two methods."""
        return path.endswith((":generateContent", ":streamGenerateContent"))

    def model(self, request: WireRequest) -> Any:
        """The path's last name."""
        return model_in(request.path)

    def asks_for_stream(self, request: WireRequest) -> bool:
        """Whether the method is `streamGenerateContent`."""
        return request.path.endswith(":streamGenerateContent")

    def output_cap(self, body: Body) -> int | None:
        """The cap on one candidate, thoughts included, times the number of candidates."""
        cap = positive_cap(member(member(body, "generationConfig"), "maxOutputTokens"))
        return None if cap is None else cap * self.answer_count(body)

    def answer_count(self, body: Body) -> int:
        """The `candidateCount`."""
        return positive_cap(member(member(body, "generationConfig"), "candidateCount")) or 1

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The one setting that this API has."""
        return ("maxOutputTokens",)

    def with_output_cap(self, body: Body, name: str, tokens: int) -> Body:
        """The body with the tokens divided among its candidates."""
        config = members_of(member(body, "generationConfig"))
        cap = max(tokens // self.answer_count(body), 1)
        return with_member(body, "generationConfig", with_member(config, name, cap))

    def billing_tier(self, body: Body) -> str | None:
        """The body's `serviceTier`."""
        return _tier(member(body, "serviceTier"))

    def held_by_provider(self, body: Body) -> bool:
        """Whether the request names cached content, or goes on with an answer. Both are bound to their model."""
        return bool(member(body, "cachedContent") or member(body, "continuationToken"))

    def hosted_tools(self, body: Body) -> list[str]:
        """The names of Google's own tools in the request."""
        tools = [tool for tool in items(body.get("tools")) if len(tool) > 1 or "functionDeclarations" not in tool]
        return [kind for tool in tools for kind in _HOSTED_TOOLS if member(tool, kind) is not None]

    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether the part holds inline data or names a file."""
        return not _MEDIA.isdisjoint(part)

    def audio_tokens_in(self, part: dict[str, Any]) -> int:
        """By the length of inline audio. That of a file is not known."""
        if _MEDIA.isdisjoint(part):
            return 0
        media = member(part, "inlineData") or member(part, "fileData")
        if not str(member(media, "mimeType")).startswith("audio/"):
            return 0
        return _AUDIO_TOKENS_A_SECOND * seconds_of(member(media, "data")) or MEDIA_TOKENS

    def audio_tokens(self, body: Body) -> int:
        """Those of each part of each content."""
        return sum(self.audio_tokens_in(part) for content in self.messages(body) for part in _parts(content))

    def answer_media(self, body: Body) -> Collection[str]:
        """The `responseModalities`."""
        kinds = member(member(body, "generationConfig"), "responseModalities") or ()
        return [str(getattr(kind, "value", kind)).lower() for kind in kinds]

    def history(self, body: Body) -> Any:
        """The body's `contents`."""
        return body.get("contents")

    def messages(self, body: Body) -> list[Any]:
        """The body's `contents`, as a new list."""
        return list(items(body.get("contents")))

    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The body with other `contents`."""
        return {**body, "contents": messages}

    def speaker(self, message: Any) -> Speaker:
        """Whose content it is. One with no role is the user's."""
        if message.get("role") == "model":
            return "assistant"
        return "result" if any(member(part, "functionResponse") for part in _parts(message)) else "user"

    def edit_texts(self, message: Any, edit: Callable[[str], str]) -> Any:
        """The content with its texts and its functions' responses edited. What is signed stays as it is."""
        return {**message, "parts": [_edited(part, edit) for part in _parts(message)]}

    def with_note(self, body: Body, note: str) -> Body:
        """The body with the note as a content of its own, since function responses may not share theirs with text."""
        return self.with_messages(body, [*self.messages(body), {"role": "user", "parts": [{"text": note}]}])

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request at another model's path, without the first one's thoughts, signatures and thinking settings."""
        signed = _BEFORE_GEMINI_3.search(model) is None
        contents = [_without_thoughts(content, signed=signed) for content in self.messages(request.body)]
        body = self.with_messages(request.body, [content for content in contents if content["parts"]])
        if config := member(body, "generationConfig"):
            body = with_member(body, "generationConfig", without_members(config, "thinkingConfig"))
        return WireRequest(_path_of(model, request.path), body)

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage. Thoughts and hosted tools' prompts are counted apart, and a count of zero is left out."""
        prompt = count(member(counts, "promptTokenCount"))
        if prompt is None:
            return None
        input = prompt + (count(member(counts, "toolUsePromptTokenCount")) or 0)
        answer = count(member(counts, "candidatesTokenCount")) or 0
        thoughts = count(member(counts, "thoughtsTokenCount")) or 0
        cached = count(member(counts, "cachedContentTokenCount")) or 0
        tier = _tier(member(counts, "serviceTier") or member(counts, "trafficType"))
        audio = _tokens_of(counts, "promptTokensDetails", "AUDIO")
        if audio:
            audio = max(min(audio - _tokens_of(counts, "cacheTokensDetails", "AUDIO"), prompt - cached), 0)
        return Usage(
            input,
            answer + thoughts,
            cached,
            tier=tier,
            input_audio=audio,
            output_audio=_tokens_of(counts, "candidatesTokensDetails", "AUDIO"),
            output_image=_tokens_of(counts, "candidatesTokensDetails", "IMAGE"),
        )

    def read_response(self, response: Any) -> WireResponse:
        """What a response says. A stream that was asked for without `alt=sse` is a list of them."""
        chunks = items(response)
        last = chunks[-1] if chunks else None
        model = member(last, "modelVersion")
        candidates = [candidate for chunk in chunks for candidate in items(member(chunk, "candidates"))]
        usage = _with_searches(self.read_usage(member(last, "usageMetadata")), _queries(candidates), model)
        answer = [member(candidate, "content") for candidate in candidates]
        return WireResponse(usage, model, answer, member(last, "error"))

    def stream_reader(self) -> StreamReader:
        """A reader of the responses that `alt=sse` sends."""
        return _ResponseReader(self)

    def read_answer(self, response: Any) -> Answer | None:
        """The first candidate, or the reason why the prompt was blocked."""
        chunks = [chunk for chunk in items(response) if _holds_answer(chunk)]
        if not chunks:
            return None
        answer = Answer()
        for chunk in chunks:
            _read_chunk(answer, chunk)
        return answer

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The schema in `generationConfig`, if that asks for JSON."""
        config = member(body, "generationConfig")
        if member(config, "responseMimeType") != "application/json":
            return None
        return members_of(member(config, "responseJsonSchema") or member(config, "responseSchema"))

    def tool_schema(self, body: Body, name: str) -> Mapping[str, Any] | None:
        """The schema of the function with this name. Cached content and Google's own tools may declare any other."""
        tools = items(body.get("tools"))
        declared = [items(member(tool, "functionDeclarations")) for tool in tools]
        for function in (function for functions in declared for function in functions):
            if member(function, "name") == name:
                return members_of(member(function, "parametersJsonSchema") or member(function, "parameters"))
        return None if tools and all(declared) else {}

    def system_prompt(self, body: Body) -> str:
        """The text of `systemInstruction`."""
        texts = [member(part, "text") for part in _parts(member(body, "systemInstruction"))]
        return "\n".join(text for text in texts if isinstance(text, str))

    def tool_definitions(self, body: Body) -> Sequence[Any]:
        """Each function's declaration, and the kind of each of Google's own tools, whose settings may hold a key."""
        declared = [items(member(tool, "functionDeclarations")) for tool in items(body.get("tools"))]
        return [*(function for functions in declared for function in functions), *self.hosted_tools(body)]

    def settings(self, body: Body) -> Mapping[str, Any]:
        """The body's `generationConfig`, less its seed."""
        config = members_of(member(body, "generationConfig"))
        return {snake_case(key): value for key, value in config.items() if key != "seed" and value is not None}

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """The `response` of each `functionResponse`."""
        for part in (part for message in messages for part in _parts(message)):
            if result := member(part, "functionResponse"):
                yield str(member(result, "name") or "unknown"), member(result, "response")

    def error_message(self, error: Any) -> str:
        """The error's `message` and `status`. It may be wrapped in a list, and in an `error`."""
        if isinstance(error, list) and error:
            error = error[0]
        error = member(error, "error") or error
        return f"{member(error, 'message') or error} {member(error, 'status')}"

    def error_status(self, error: Any) -> int | None:
        """The error's `code`."""
        return count(member(error, "code"))


class _ResponseReader(JsonEventReader):
    """Each event is a response with the next parts, and with the counts so far."""

    _queries = 0

    def _read_event(self, event: dict[str, Any]) -> None:
        self.model = event.get("modelVersion") or self.model
        self.error = event.get("error") or self.error
        if "promptTokenCount" in members_of(event.get("usageMetadata")):  # whole, as a count may fall back to zero
            self._counts = event["usageMetadata"]
        candidates = items(event.get("candidates"))
        self._queries = _queries(candidates) or self._queries
        for candidate in candidates:
            self.complete |= bool(candidate.get("finishReason"))
            for part in _parts(candidate.get("content")):
                self._note_delta(without_members(part, "thoughtSignature"))
        self.complete |= _is_blocked(event)
        if _holds_answer(event):
            _read_chunk(self._answer(), event)

    def close(self) -> Usage | None:
        """The usage. The counts of a stream that was cut short may lag behind its text."""
        usage = _with_searches(super().close(), self._queries, self.model)
        if usage is None or self.complete:
            return usage
        return usage._replace(output=max(usage.output, self.output_estimate), estimated=True)


@lru_cache(maxsize=256)
def model_in(path: str) -> str:
    """The model in the path of one of Google's methods."""
    return unquote(path.rpartition(":")[0].rpartition("/")[2])


def _path_of(model: str, path: str) -> str:
    """The same method of another model. After a tuned model or an endpoint, that is one of Google's own."""
    resource, _, method = path.rpartition(":")
    parent = resource.rpartition("/")[0]
    parent = re.sub(r"\btunedModels$", "models", parent)
    parent = re.sub(r"\bendpoints$", "publishers/google/models", parent)
    return f"{parent}/{quote(model.removeprefix('models/'), safe='@')}:{method}"


def _tier(name: object) -> str | None:
    """A class of service as the Gemini API names it, or in Vertex AI's words, such as ON_DEMAND_FLEX."""
    if not isinstance(name, str):
        return None
    last = name.rpartition("_")[2].lower()
    return last if last in ("flex", "priority") else "standard"


def _tokens_of(counts: Any, details: str, modality: str) -> int:
    for detail in items(member(counts, details)):
        if member(detail, "modality") == modality:
            return count(member(detail, "tokenCount")) or 0
    return 0


def _parts(content: Any) -> list[Any]:
    return items(members_of(content).get("parts"))


def _edited(part: Any, edit: Callable[[str], str]) -> Any:
    if member(part, "thoughtSignature") or member(part, "thought"):
        return part
    if isinstance(text := member(part, "text"), str):
        return {**part, "text": edit(text)}
    result = member(part, "functionResponse")
    if result and (shorter := edited_as_text(member(result, "response"), edit)):
        return with_member(part, "functionResponse", {**result, "response": {"output": shorter}})
    return part


def _without_thoughts(content: Any, *, signed: bool) -> dict[str, Any]:
    parts = [without_members(part, "thoughtSignature") for part in _parts(content) if not member(part, "thought")]
    parts = [part for part in parts if part and part != {"text": ""}]  # those held only a signature
    first_call = next((part for part in parts if member(part, "functionCall")), None)
    if signed and first_call is not None:
        first_call["thoughtSignature"] = _FOREIGN_SIGNATURE
    return {**content, "parts": parts}


def _queries(candidates: list[Any]) -> int:
    return sum(len(member(member(one, "groundingMetadata"), "webSearchQueries") or ()) for one in candidates)


def _with_searches(usage: Usage | None, queries: int, model: object) -> Usage | None:
    """Before Gemini 3, a grounded prompt is billed once, whatever the number of its queries."""
    if usage is None or not queries:
        return usage
    return usage._replace(searches=1 if _BEFORE_GEMINI_3.search(str(model)) else queries)


def _is_blocked(chunk: Any) -> bool:
    return bool(member(member(chunk, "promptFeedback"), "blockReason"))


def _holds_answer(chunk: Any) -> bool:
    return member(chunk, "candidates") is not None or _is_blocked(chunk)


def _read_chunk(answer: Answer, chunk: Any) -> None:
    if _is_blocked(chunk):
        answer.finish = signs.FILTERED
    for candidate in items(member(chunk, "candidates")):
        reason = member(candidate, "finishReason")
        if candidate.get("index"):
            answer.another_choice_cut |= reason == "MAX_TOKENS"
            continue
        answer.note_finish(_FINISHES.get(reason, reason))
        if reason in _FAILED_CALLS:  # the call itself is withheld, so it is one whose arguments are no object
            answer.call(reason).add_arguments(reason)
        if reason == "CONTINUATION":  # the rest comes with the next call
            answer.has_more = True
        for part in _parts(candidate.get("content")):
            _read_part(answer, part)


def _read_part(answer: Answer, part: Mapping[str, Any]) -> None:
    if part.get("thought"):
        return
    if "text" in part:
        answer.text.add(part["text"])
    elif (call := member(part, "functionCall")) and call.get("name") and not member(call, "willContinue"):
        answer.call(len(answer.calls), call["name"], call.get("id")).add_arguments(call.get("args"))
    elif without_members(part, "thoughtSignature"):  # media, code, or a piece of a call
        answer.has_more = True


GEMINI: Final = register(GeminiFormat())
