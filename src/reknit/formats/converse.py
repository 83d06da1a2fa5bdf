"""Amazon Bedrock's Converse."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final

import msgspec

from reknit.formats import bedrock
from reknit.formats.answers import Answer
from reknit.formats.base import Body, Speaker, WireFormat, WireRequest, WireResponse
from reknit.formats.members import members_of, without
from reknit.formats.messages import first_misbound
from reknit.formats.registry import register
from reknit.formats.role_content import positive_cap, texts_in, tier_named
from reknit.formats.streams import StreamReader
from reknit.formats.structured import edited_as_text
from reknit.formats.usage import CacheLife, Usage, count

_BOUND_SETTINGS: Final = ("additionalModelRequestFields", "additionalModelResponseFieldPaths", "performanceConfig")
_SETTINGS: Final = ("inferenceConfig", "additionalModelRequestFields", "outputConfig")


class ConverseFormat(WireFormat):
    """The format of `/model/MODEL/converse`, in which each block of a message is an object with one member."""

    name = "converse"
    prompt_keys = ("messages", "system", "toolConfig", "outputConfig", "promptVariables")
    usage_marks = ("inputTokens",)

    def serves(self, path: str) -> bool:
        """Whether the path is Converse's or ConverseStream's."""
        return bedrock.action_in(path).startswith("converse")

    def model(self, request: WireRequest) -> Any:
        """The id in the path."""
        return bedrock.model_in(request.path)

    def asks_for_stream(self, request: WireRequest) -> bool:
        """Whether the path is a stream's."""
        return request.path.endswith("-stream")

    def output_cap(self, body: Body) -> int | None:
        """The `maxTokens` of `inferenceConfig`."""
        return positive_cap(members_of(body.get("inferenceConfig")).get("maxTokens"))

    def cap_names(self, request: WireRequest) -> tuple[str, ...]:
        """The one setting that this API has. A managed prompt takes none."""
        return () if ":prompt/" in str(self.model(request)) else ("maxTokens",)

    def with_output_cap(self, body: Body, name: str, tokens: int) -> Body:
        """The body with the cap in `inferenceConfig`."""
        return {**body, "inferenceConfig": {**members_of(body.get("inferenceConfig")), name: tokens}}

    def billing_tier(self, body: Body) -> str | None:
        """The type of `serviceTier`."""
        return _tier_in(body)

    def cache_life(self, body: Body) -> CacheLife | None:
        """The longest `ttl` of the cache points among the tools, the system prompt and the messages."""
        lists = [_tools(body), _objects(body.get("system")), *map(_blocks, self.messages(body))]
        points = [block["cachePoint"] for blocks in lists for block in blocks if "cachePoint" in block]
        if not points:
            return None
        return "hour" if any(point.get("ttl") == "1h" for point in points) else "minutes"

    def held_by_provider(self, body: Body) -> bool:
        """Whether the request fills in a managed prompt."""
        return "promptVariables" in body

    def hosted_tools(self, body: Body) -> list[str]:
        """The names of the system tools."""
        return [str(tool["systemTool"].get("name")) for tool in _tools(body) if "systemTool" in tool]

    def is_media(self, part: dict[str, Any]) -> bool:
        """Whether the object's `source` is bytes or a place in S3."""
        source = part.get("source")
        return isinstance(source, dict) and ("bytes" in source or "s3Location" in source)

    def history(self, body: Body) -> Any:
        """The body's `messages`."""
        return body.get("messages")

    def messages(self, body: Body) -> list[Any]:
        """The body's `messages`, as a new list."""
        return list(_objects(body.get("messages")))

    def with_messages(self, body: Body, messages: list[Any]) -> Body:
        """The body with other `messages`."""
        return {**body, "messages": messages}

    def speaker(self, message: Any) -> Speaker:
        """Whose message it is. A tool's result is a block of the user's."""
        role = message.get("role")
        if role != "user":
            return "system" if role == "system" else "assistant"
        return "result" if any("toolResult" in block for block in _blocks(message)) else "user"

    def edit_texts(self, message: Any, edit: Callable[[str], str]) -> Any:
        """The message, or a tool's result, with its texts edited. Reasoning is signed, and stays as it is."""
        return {**message, "content": [self._edited(block, edit) for block in _blocks(message)]}

    def _edited(self, block: Any, edit: Callable[[str], str]) -> Any:
        if isinstance(block.get("text"), str):
            return {**block, "text": edit(block["text"])}
        if "toolResult" in block:
            return {**block, "toolResult": self.edit_texts(block["toolResult"], edit)}
        if "json" in block and (shorter := edited_as_text(block["json"], edit)):
            return {"text": shorter}
        return block

    def with_note(self, body: Body, note: str) -> Body:
        """The body with the note at the end of the user's last message, since roles must alternate."""
        messages = self.messages(body)
        if not messages or messages[-1].get("role") != "user":
            messages.append({"role": "user", "content": []})
        messages[-1] = {**messages[-1], "content": [*_blocks(messages[-1]), {"text": note}]}
        return self.with_messages(body, messages)

    def after_trim(self, body: Body) -> Body:
        """The body with no reasoning. Older models, whose thinking is `enabled`, bind none and may require it."""
        thinking = members_of(body.get("additionalModelRequestFields")).get("thinking")
        if members_of(thinking).get("type") == "enabled":
            return body
        return self.without_thoughts(body, _thought_ids(self.messages(body)))

    def refused_thoughts(self, body: Body, message: str) -> list[int]:
        """The ids of the reasoning from the message that Claude's error names."""
        first = first_misbound(message)
        return [] if first is None else _thought_ids(self.messages(body)[first:])

    def without_thoughts(self, body: Body, ids: Container[int]) -> Body:
        """The body less those blocks of reasoning."""
        messages = self.messages(body)
        if not any(id in ids for id in _thought_ids(messages)):
            return body
        kept = [{**one, "content": [it for it in _blocks(one) if _thought_id(it) not in ids]} for one in messages]
        return self.with_messages(body, _alternating(kept))

    def switch(self, request: WireRequest, model: str) -> WireRequest:
        """The request at another model's path, less reasoning. Cache points go too, unless its family is the same."""
        family = bedrock.family_of(model)
        is_kin = family is not None and family == bedrock.family_of(self.model(request))
        unwanted = {"reasoningContent"} if is_kin else {"reasoningContent", "cachePoint"}

        def kept(blocks: Any) -> list[Any]:
            return [block for block in _objects(blocks) if unwanted.isdisjoint(block)]

        body = without(request.body, *_BOUND_SETTINGS)
        messages = [{**message, "content": kept(message.get("content"))} for message in self.messages(body)]
        body["messages"] = _alternating(messages)
        if "system" in body:
            body["system"] = kept(body["system"])
        if "toolConfig" in body:
            body["toolConfig"] = {**body["toolConfig"], "tools": kept(_tools(body))}
        if "outputConfig" in body:
            body["outputConfig"] = without(body["outputConfig"], "effort")
        return WireRequest(bedrock.path_with_model(request.path, model), body)

    def read_usage(self, counts: Any) -> Usage | None:
        """The usage, whose input tokens leave out the cached ones. InvokeModel has other names for those."""
        members = members_of(counts)
        uncached = count(members.get("inputTokens"))
        output = count(members.get("outputTokens"))
        if uncached is None or output is None:
            return None
        read = count(members.get("cacheReadInputTokens") or members.get("cacheReadInputTokenCount")) or 0
        written = count(members.get("cacheWriteInputTokens") or members.get("cacheWriteInputTokenCount")) or 0
        details = _objects(members.get("cacheDetails"))
        hour = sum(count(detail.get("inputTokens")) or 0 for detail in details if detail.get("ttl") == "1h")
        return Usage(uncached + read + written, output, read, written, hour)

    def read_response(self, response: Any) -> WireResponse:
        """The response's `usage` and `output`. Only a prompt router's names the model that answered."""
        members = members_of(response)
        return WireResponse(_usage_in(self, members), _routed_to(members), members.get("output"), None)

    def stream_reader(self) -> StreamReader:
        """A reader of ConverseStream's events."""
        return ConverseEventReader(self)

    def read_answer(self, response: Any) -> Answer | None:
        """The response's message and `stopReason`."""
        members = members_of(response)
        message = members_of(members.get("output")).get("message")
        if message is None:
            return None
        answer = Answer()
        _read_stop(answer, members.get("stopReason"))
        for index, block in enumerate(_blocks(message)):
            _read_block(answer, index, block)
        return answer

    def answer_schema(self, body: Body) -> Mapping[str, Any] | None:
        """The schema in `outputConfig`, which holds it as text."""
        form = members_of(body.get("outputConfig")).get("textFormat")
        if not form:
            return None
        with suppress(LookupError, TypeError, ValueError):
            return members_of(msgspec.json.decode(form["structure"]["jsonSchema"]["schema"]))
        return {}

    def tool_schema(self, body: Body, name: str) -> Mapping[str, Any] | None:
        """The schema of the tool with this name. Tools that are declared elsewhere may have any name."""
        tools = _tools(body)
        for specification in (tool["toolSpec"] for tool in tools if "toolSpec" in tool):
            if specification.get("name") == name:
                return members_of(members_of(specification.get("inputSchema")).get("json"))
        elsewhere = self.hosted_tools(body) or members_of(body.get("additionalModelRequestFields")).get("tools")
        return {} if elsewhere or not tools else None

    def system_prompt(self, body: Body) -> str:
        """The texts of `system`."""
        return "\n".join(texts_in(body.get("system")))

    def tool_definitions(self, body: Body) -> Sequence[Any]:
        """The tools of `toolConfig`, without the cache points among them."""
        return [tool for tool in _tools(body) if "cachePoint" not in tool]

    def settings(self, body: Body) -> Mapping[str, Any]:
        """The members that set sampling, reasoning, the cap and the answer's form."""
        return {key: value for name in _SETTINGS for key, value in members_of(body.get(name)).items()}

    def tool_results(self, messages: list[Any]) -> Iterator[tuple[str, Any]]:
        """The content of each `toolResult` block."""
        tools = {}
        for block in (block for message in messages for block in _blocks(message)):
            if use := block.get("toolUse"):
                tools[use.get("toolUseId")] = use.get("name")
            elif result := block.get("toolResult"):
                yield str(tools.get(result.get("toolUseId")) or "unknown"), result.get("content")

    def error_message(self, error: Any) -> str:
        """The error's message and code."""
        return bedrock.error_message(error)

    def error_status(self, error: Any) -> int | None:
        """The status of the exception that a stream names."""
        return bedrock.error_status(error)


class ConverseEventReader(bedrock.BedrockStreamReader):
    """Reads ConverseStream's events. The usage comes last, after the answer is over."""

    _usage: Usage | None = None

    def __init__(self, format: WireFormat) -> None:
        super().__init__()
        self._format = format

    def read_event(self, kind: str, event: Any) -> None:
        """Note what one event says."""
        answer = self.answer = self.answer or Answer()
        if kind == "contentBlockDelta":
            self.output_estimate += self._format.tokens_in(list(event["delta"].values()))
            _read_block(answer, event.get("contentBlockIndex"), event["delta"])
        elif kind == "contentBlockStart":
            _read_block(answer, event.get("contentBlockIndex"), event["start"])
        elif kind == "messageStop":
            self.complete = True
            _read_stop(answer, event.get("stopReason"))
        elif kind == "metadata":
            self._usage = _usage_in(self._format, event)
            self.over = self.complete
            self.model = _routed_to(event)

    def close(self) -> Usage | None:
        """The usage, if the stream got that far."""
        return self._usage


def _objects(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _blocks(message: Any) -> Sequence[Any]:
    return _objects(message.get("content"))


def _tools(body: Body) -> Sequence[Any]:
    return _objects(members_of(body.get("toolConfig")).get("tools"))


def _tier_in(members: Mapping[str, Any]) -> str | None:
    return tier_named(members_of(members.get("serviceTier")).get("type"))


def _usage_in(format: WireFormat, response: Mapping[str, Any]) -> Usage | None:
    usage = format.read_usage(response.get("usage"))
    return usage._replace(tier=_tier_in(response)) if usage and "serviceTier" in response else usage


def _thought_id(block: Mapping[str, Any]) -> int | None:
    reasoning = block.get("reasoningContent")
    if reasoning is None:
        return None
    return hash(str(members_of(reasoning.get("reasoningText")).get("signature") or reasoning))


def _thought_ids(messages: list[Any]) -> list[int]:
    ids = (_thought_id(block) for message in messages for block in _blocks(message))
    return [id for id in ids if id is not None]


def _routed_to(response: Mapping[str, Any]) -> Any:
    return members_of(members_of(response.get("trace")).get("promptRouter")).get("invokedModelId")


def _alternating(messages: list[Any]) -> list[Any]:
    """The messages without the empty ones, and with those joined that then follow one of their own role."""
    kept: list[Any] = []
    for message in messages:
        if kept and kept[-1].get("role") == message.get("role"):
            kept[-1] = {**kept[-1], "content": kept[-1]["content"] + message["content"]}
        elif message["content"]:
            kept.append(message)
    return kept


def _read_stop(answer: Answer, reason: Any) -> None:
    answer.note_finish(reason)
    if reason in ("malformed_tool_use", "malformed_model_output"):  # as a call whose arguments are no object
        answer.call(reason).add_arguments(reason)


def _read_block(answer: Answer, index: object, block: Mapping[str, Any]) -> None:
    """Add a block, or its start or its next piece, which have the same members."""
    if "text" in block:
        answer.text.add(block["text"])
    elif use := block.get("toolUse"):
        answer.call(index, use.get("name")).add_arguments(use.get("input"))
    elif block and "reasoningContent" not in block:
        answer.has_more = True


CONVERSE: Final = register(ConverseFormat())
