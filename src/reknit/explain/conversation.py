"""A model's turns with the tools, held to a number of calls, a token budget and a deadline."""

import asyncio
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
from pydantic_ai import messages as chat
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.models import Model as Client
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from reknit.common.time import format_duration
from reknit.config.models import Model, Models
from reknit.explain.answers import ChatEvent
from reknit.explain.facts import tokens
from reknit.explain.masking import mask
from reknit.explain.toolbox import Toolbox, schema_of
from reknit.replies import ToolUse

MAX_CALLS: Final = 6
_FRAMING: Final = 12  # tokens around a message or a tool's definition
_LARGEST_RESULT: Final = 700
_SMALLEST_RESULT: Final = 80
_REPORT: Final = "report"
_NO_MORE: Final = "Not run: no calls are left. Answer now."
_ENDED_EARLY: Final[dict[str | None, str]] = {  # by the reason for which a reply finished
    "length": "The answer was cut off at the model's limit of tokens, so it is not whole. Ask a narrower question.",
    "content_filter": "The answer was cut off by the provider's content filter, so it is not whole.",
    "error": "The answer was cut off by an error at the provider, so it is not whole.",
}
_NO_ENDING: Final = "The answer may be cut off: its stream ended without saying that it was finished."


class NoAnswer(Exception):
    """No model gave a usable answer. The message says why, and holds no secret."""


@dataclass(slots=True, kw_only=True)
class Conversation:
    """One question put to the models, with the tool calls made for it.

    With a `report`, the answer is one of that shape; otherwise it is text.
    """

    settings: Models
    toolbox: Toolbox
    instructions: str
    report: type[msgspec.Struct] | None = None
    listener: Callable[[ChatEvent], None] | None = None
    model: str | None = None  # the one that answered
    spent: int = 0  # tokens, over every model tried
    used: list[ToolUse] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    cut_off: bool = False  # the answer is not whole, as a notice says
    _calls: int = 0

    @property
    def _reply(self) -> int:
        """The most tokens in one reply, any reasoning included."""
        return min(4000, max(400, self.settings.tokens_per_minute // 15))

    async def answer(self, prompt: str, history: Sequence[tuple[str, str]] = ()) -> Any:
        """The answer to a prompt.

        From the first model that gives one. The calls, the tokens and the deadline are for all of them together.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + self.settings.deadline
        failure = "No model is configured."
        for place, model in enumerate(self.settings.use):
            if place:
                self.notices.append(f"{failure} Falling back to {model.name}.")
                self._notify(ChatEvent(type="notice", text=self.notices[-1]))
            # A model that hangs must leave the next some time.
            timeout = (deadline - clock()) * (1 if place == len(self.settings.use) - 1 else 0.6)
            try:
                async with asyncio.timeout(timeout):
                    found = await self._answer_from(model, prompt, history)
            except Exception as error:  # whatever a provider or its client does, there is a fallback
                failure = f"{model.name} gave no answer: {_why(error, timeout)}."
            else:
                self.model = model.name
                return found
        raise NoAnswer(failure)

    async def _answer_from(self, model: Model, prompt: str, history: Sequence[tuple[str, str]]) -> Any:
        messages: list[chat.ModelMessage] = []
        parts: list[chat.ModelRequestPart] = [chat.SystemPromptPart(self.instructions)]
        for question, answer in history:
            messages.append(chat.ModelRequest([*parts, chat.UserPromptPart(mask(question))]))
            messages.append(chat.ModelResponse([chat.TextPart(mask(answer))]))
            parts = []
        parts.append(chat.UserPromptPart(mask(prompt)))
        size = sum(
            tokens(text) + _FRAMING for text in (self.instructions, prompt, *(t for turn in history for t in turn))
        )
        tools = [_definition(one.name, one.description, one.schema) for one in self.toolbox.tools.values()]
        report = [_definition(_REPORT, self.report.__doc__, schema_of(self.report))] if self.report else []
        size += _size(report)
        client = await asyncio.to_thread(_connect, model)
        mistakes = 0
        async with client.client:  # type: ignore[attr-defined]  # each of these models has its SDK's client
            while True:
                messages.append(chat.ModelRequest(parts))
                left = self.settings.tokens_per_minute - self.spent
                # Tools are offered only while there is room to read a result and then answer.
                more = self._calls < MAX_CALLS and left >= 2 * (size + self._reply + _size(tools)) + _SMALLEST_RESULT
                more = more and not mistakes
                # Anthropic refuses a history with tool calls unless the tools are still defined.
                offered = tools if more or (model.provider == "anthropic" and self._calls) else []
                if size + _size(offered) + self._reply > left:
                    raise NoAnswer(f"it did not finish within {self.settings.tokens_per_minute:,} tokens")
                parameters = _parameters(model, offered, report)
                response = await self._request(client, messages, parameters, size + _size(offered), more)
                messages.append(response)
                size += _response_size(response)
                calls = response.tool_calls
                reported = next((call for call in calls if call.tool_name == _REPORT and report), None)
                if calls and not reported and more:
                    room = self.settings.tokens_per_minute - self.spent - size - self._reply - _size(tools)
                    parts = await self._use(calls, room)
                else:
                    try:
                        return self._accept(response, reported)
                    except (ValueError, RecursionError) as error:
                        mistakes += 1
                        if mistakes > 1:
                            raise NoAnswer(f"its reply was not usable ({error})") from None
                        complaint = f"Not usable: {error}. {'Give the report.' if report else 'Answer in words.'}"
                        parts = [chat.ToolReturnPart(call.tool_name, complaint, call.tool_call_id) for call in calls]
                        parts = parts or [chat.UserPromptPart(complaint)]
                size += sum(tokens(str(getattr(part, "content", ""))) + _FRAMING for part in parts)

    async def _request(
        self,
        client: Client,
        messages: list[chat.ModelMessage],
        parameters: ModelRequestParameters,
        size: int,
        more: bool,
    ) -> chat.ModelResponse:
        settings = ModelSettings(max_tokens=self._reply, thinking=False)
        if parameters.function_tools and not more:
            settings["tool_choice"] = "none"  # which leaves the report
        options: dict[str, Any] = {
            "model_settings": settings,
            "model_request_parameters": parameters,
            "instrument": False,
        }
        self.spent += size + self._reply  # it stands if the request is cut off
        try:
            if self.listener is None:
                response = await model_request(client, messages, **options)
            else:
                async with model_request_stream(client, messages, **options) as stream:
                    async for event in stream:
                        match event:
                            case chat.PartStartEvent(part=chat.TextPart(content=text)):
                                self._notify(ChatEvent(type="text", text=text))
                            case chat.PartDeltaEvent(delta=chat.TextPartDelta(content_delta=text)):
                                self._notify(ChatEvent(type="text", text=text))
                response = stream.get()
        except ModelAPIError:
            self.spent -= size + self._reply
            raise
        self.spent += (response.usage.total_tokens or size + _response_size(response)) - size - self._reply
        return response

    async def _use(self, calls: list[chat.ToolCallPart], room: int) -> list[chat.ModelRequestPart]:
        parts: list[chat.ModelRequestPart] = []
        room -= len(calls) * (_FRAMING + tokens(_NO_MORE))
        for place, call in enumerate(calls):
            text = _NO_MORE
            sharing = max(1, min(len(calls) - place, MAX_CALLS - self._calls))
            if self._calls < MAX_CALLS and room >= _SMALLEST_RESULT:
                self._calls += 1
                arguments = call.args if isinstance(call.args, str) else msgspec.json.encode(call.args or {}).decode()
                budget = max(_SMALLEST_RESULT, min(_LARGEST_RESULT, room // sharing))
                result = await self.toolbox.call(call.tool_name, arguments, budget)
                text = result.text
                room -= tokens(result.text)
                self.used.append(
                    ToolUse(name=call.tool_name[:60], arguments=mask(arguments)[:500], failed=result.failed)
                )
                if not result.failed:  # an error may only echo what the model made up
                    self.results.append(text)
                self._notify(ChatEvent(type="tool", tool=self.used[-1]))
            parts.append(chat.ToolReturnPart(call.tool_name, text, call.tool_call_id))
        return parts

    def _accept(self, response: chat.ModelResponse, reported: chat.ToolCallPart | None) -> Any:
        """The answer in a model's last reply. A report that can be read is whole, but text need not be."""
        found = self._read(reported.args_as_json_str() if reported else response.text or "")
        has_no_ending = self.listener is not None and response.finish_reason is None
        notice = _NO_ENDING if has_no_ending else _ENDED_EARLY.get(response.finish_reason)
        if notice and self.report is None:
            self.cut_off = True
            self.notices.append(notice)
        return found

    def _read(self, reply: str) -> Any:
        reply = reply.strip()
        if not reply:
            raise ValueError("it is empty")
        if self.report is None:
            return reply
        return msgspec.json.decode(reply.removeprefix("```json").strip("`"), type=self.report, strict=False)

    def _notify(self, event: ChatEvent) -> None:
        if self.listener:
            self.listener(event)


def _parameters(model: Model, tools: list[ToolDefinition], report: list[ToolDefinition]) -> ModelRequestParameters:
    if not report:
        return ModelRequestParameters(function_tools=tools)
    if model.url and model.provider == "openai" and not tools:
        # Local servers hold a reply to a schema, whereas a small model may talk on and never make a required call.
        shape = OutputObjectDefinition(report[0].parameters_json_schema, name=_REPORT, strict=False)
        return ModelRequestParameters(output_mode="native", output_object=shape)
    return ModelRequestParameters(
        function_tools=tools, output_tools=report, output_mode="tool", allow_text_output=False
    )


def _definition(name: str, description: str | None, schema: dict[str, Any]) -> ToolDefinition:
    kind: Any = "output" if name == _REPORT else "function"
    return ToolDefinition(name=name, description=description, parameters_json_schema=schema, kind=kind, strict=False)


def _size(tools: list[ToolDefinition]) -> int:
    """A schema is plain English and common JSON, which no tokenizer splits finer than this."""
    written = (msgspec.json.encode([one.name, one.description, one.parameters_json_schema]) for one in tools)
    return sum(len(one) // 3 + _FRAMING for one in written)


def _response_size(response: chat.ModelResponse) -> int:
    calls = sum(tokens(f"{call.tool_name}{call.args}") + _FRAMING for call in response.tool_calls)
    return calls + tokens((response.text or "") + (response.thinking or "")) + _FRAMING


def _connect(model: Model) -> Client:
    """Without the clients' own retries, which would spend the deadline and the provider's limit."""
    key = os.environ.get(model.key_variable, "").strip() if model.key_variable else "none"
    if not key:
        raise NoAnswer(f"{model.key_variable} is not set in the supervisor's environment")
    options: dict[str, Any] = {"api_key": key, "base_url": model.url, "max_retries": 0}
    if model.provider == "anthropic":
        from anthropic import AsyncAnthropic
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(model.name, provider=AnthropicProvider(anthropic_client=AsyncAnthropic(**options)))
    if model.provider == "groq":
        from groq import AsyncGroq
        from pydantic_ai.models.groq import GroqModel
        from pydantic_ai.providers.groq import GroqProvider

        return GroqModel(model.name, provider=GroqProvider(groq_client=AsyncGroq(**options)))
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(model.name, provider=OpenAIProvider(openai_client=AsyncOpenAI(**options)))


def _why(error: Exception, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return f"it took over {format_duration(timeout)}"
    if isinstance(error, ModelHTTPError):
        return mask(f"its server answered {error.status_code} ({error.body})")[:200]
    return mask(str(error) or type(error).__name__)[:200].rstrip(".")
