"""Other instrumentors' spans, given the names in `protocol.names`. The original attributes stay. No I/O."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, Final, NamedTuple

from reknit.evidence.attributes import (
    ARGUMENTS,
    DIALECT,
    FAILS_PARENT,
    INSTRUMENTOR,
    MAX_LABEL,
    REASONING_TOKENS,
    RESPONSE_ID,
    RESULT,
    TOTAL_TOKENS,
    UNPRICEABLE,
    amount,
    label,
)
from reknit.evidence.recorded_signs import ANSWER_CONTENT, READ_FOR_ANSWERS, add_answer_signs, sign_of_recorded
from reknit.evidence.recorded_usage import reconciled_usage
from reknit.formats import mentions_overflow
from reknit.formats.faults import is_outage
from reknit.formats.prices import listed_price
from reknit.protocol import names, signs
from reknit.protocol.records import Attributes, Span

_MODEL = names.MODEL_CALL
_TOOL = names.TOOL_CALL
_STEP = names.STEP


class Marker(NamedTuple):
    """An attribute that says what a span is."""

    dialect: str
    key: str
    kinds: Mapping[str, str]  # by its value, in lower case
    otherwise: str | None = None  # for any other value
    instrumentor: str | None = None  # it holds for this one's spans alone


def _kinds(model: str = "", tool: str = "", step: str = "") -> dict[str, str]:
    groups = ((_MODEL, model), (_TOOL, tool), (_STEP, step))
    return {value: kind for kind, values in groups for value in values.lower().split()}


# The first that gives a kind wins. An agent's span is a step, so the usage that it repeats is never added.
MARKERS: Final = (
    # Its model calls are made in another process, so their usage is on the agent's span and nowhere else.
    Marker("openinference", "llm.token_count.prompt", {}, _MODEL, "openinference.instrumentation.claude_agent_sdk"),
    Marker("openinference", "openinference.span.kind", _kinds(model="LLM EMBEDDING", tool="TOOL"), _STEP),
    Marker(
        "vercel",
        "ai.operationId",
        _kinds(
            model="ai.generateText.doGenerate ai.streamText.doStream ai.generateObject.doGenerate "
            "ai.streamObject.doStream ai.embed.doEmbed ai.embedMany.doEmbed",
            tool="ai.toolCall",
        ),
        _STEP,
    ),
    Marker("claude_code", "span.type", _kinds(model="llm_request", tool="tool", step="interaction tool.execution")),
    Marker("openllmetry", "traceloop.span.kind", _kinds(tool="tool", step="workflow task agent")),
    Marker("openllmetry", "llm.request.type", {}, _MODEL),
    Marker(
        "genai",
        names.OPERATION,
        _kinds(
            model="chat text_completion generate_content embeddings call_llm completion responses "
            # LiteLLM gives its own type of call.
            "acompletion atext_completion embedding aembedding aresponses anthropic_messages aanthropic_messages "
            "agenerate_content generate_content_stream agenerate_content_stream",
            tool="execute_tool",
        ),
        _STEP,
    ),
    Marker("genai", "mcp.method.name", _kinds(tool="tools/call")),
    Marker(
        "monocle",
        "span.type",
        _kinds(
            model="inference inference.framework",
            tool="agentic.tool.invocation",
            step="workflow agentic.request agentic.turn agentic.invocation agentic.delegation",
        ),
    ),
    # Before the conventions had an operation's name:
    Marker("genai", names.TOOL, {}, _TOOL),
    Marker("genai", names.REQUEST_MODEL, {}, _MODEL),
    Marker("genai", names.RESPONSE_MODEL, {}, _MODEL),
)

# An operation that is not listed above, with a model and its tokens, is a model call unless it is named like a step.
_STEP_WORDS: Final = re.compile(r"agent|flow|chain|graph|swarm|team|crew|task|step|loop|cycle|turn|session|run|tool")

_IN_EVENTS: Final = ("monocle",)  # these keep usage in events, found below as EVENT.KEY

_INPUT_COST = "gen_ai.usage.input_cost"
_OUTPUT_COST = "gen_ai.usage.output_cost"

# For each name, where else it may be found, best first.
_ANY_SPAN: Final = {
    names.SESSION: (
        "gen_ai.conversation.id",
        "traceloop.association.properties.session_id",
        "ai.telemetry.metadata.sessionId",
    ),
    names.AGENT: ("agent.name",),
}
_TOKENS: Final = {
    names.INPUT_TOKENS: (
        "gen_ai.usage.prompt_tokens",
        "llm.token_count.prompt",
        "ai.usage.inputTokens",
        "ai.usage.promptTokens",
        "ai.usage.tokens",
        "metadata.prompt_tokens",
        "input_tokens",
        "prompt_tokens",
    ),
    names.OUTPUT_TOKENS: (
        "gen_ai.usage.completion_tokens",
        "llm.token_count.completion",
        "ai.usage.outputTokens",
        "ai.usage.completionTokens",
        "metadata.completion_tokens",
        "output_tokens",
        "completion_tokens",
    ),
}
_COUNTS: Final = frozenset(key for name, others in _TOKENS.items() for key in (name, *others))
ALIASES: Final[Mapping[str, Mapping[str, tuple[str, ...]]]] = {
    _STEP: {**_ANY_SPAN, **_TOKENS, names.RUN_NAME: ("ai.telemetry.functionId",)},
    _TOOL: {
        **_ANY_SPAN,
        names.TOOL: ("tool.name", "ai.toolCall.name", "traceloop.entity.name", "entity.1.name", "tool_name"),
    },
    _MODEL: {
        **_ANY_SPAN,
        names.PROVIDER: ("gen_ai.system", "llm.provider", "llm.system", "ai.model.provider"),
        names.REQUEST_MODEL: ("llm.request.model_name", "ai.model.id", "entity.2.name", "model"),
        names.RESPONSE_MODEL: (
            "llm.response.model_name",
            "ai.response.model",
            "llm.model_name",
            "embedding.model_name",
        ),
        RESPONSE_ID: ("ai.response.id",),
        **_TOKENS,
        names.CACHE_READ_TOKENS: (
            "gen_ai.usage.cache_read_input_tokens",
            "gen_ai.usage.input_tokens.cached",
            "gen_ai.usage.details.cache_read_tokens",
            "llm.token_count.prompt_details.cache_read",
            "ai.usage.inputTokenDetails.cacheReadTokens",
            "ai.usage.cachedInputTokens",
            "cache_read_tokens",
        ),
        names.CACHE_WRITE_TOKENS: (
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
            "gen_ai.usage.cache_write_input_tokens",
            "gen_ai.usage.details.cache_write_tokens",
            "llm.token_count.prompt_details.cache_write",
            "ai.usage.inputTokenDetails.cacheWriteTokens",
            "cache_creation_tokens",
        ),
        REASONING_TOKENS: (
            "gen_ai.usage.reasoning_tokens",
            "llm.usage.reasoning_tokens",
            "llm.token_count.completion_details.reasoning",
            "ai.usage.outputTokenDetails.reasoningTokens",
            "ai.usage.reasoningTokens",
        ),
        TOTAL_TOKENS: (
            "llm.usage.total_tokens",
            "llm.token_count.total",
            "ai.usage.totalTokens",
            "metadata.total_tokens",
        ),
        names.COST: (
            "llm.cost.total",
            "gen_ai.usage.cost",
            "operation.cost",
            "gen_ai.cost.total_cost",
            "litellm.cost.total",
        ),
    },
}

# Where a tool's arguments and result may be.
TOOL_ARGUMENTS: Final = (
    ARGUMENTS,
    "gcp.vertex.agent.tool_call_args",
    "input.value",
    "traceloop.entity.input",
    "ai.toolCall.args",
    "tool_arguments",
    "gen_ai.tool.args",
    "gen_ai.tool.message.content",
    "data.input.input",
)
TOOL_RESULTS: Final = (
    RESULT,
    "gcp.vertex.agent.tool_response",
    "output.value",
    "traceloop.entity.output",
    "ai.toolCall.result",
    "tool_response",
    "gen_ai.output",
    "gen_ai.choice.message",
    "data.output.response",
)
_PARAMETERS: Final = "llm.invocation_parameters"

# The attributes that `translate` reads, besides a tool's result; and those that hold what a model or a tool said.
READ: Final = frozenset(
    {
        *(marker.key for marker in MARKERS),
        *(key for aliases in ALIASES.values() for name, others in aliases.items() for key in (name, *others)),
        *(names.ERROR_TYPE, INSTRUMENTOR, _PARAMETERS, _INPUT_COST, _OUTPUT_COST),
        *READ_FOR_ANSWERS,
    }
)
CONTENT: Final = frozenset({*ANSWER_CONTENT, *TOOL_RESULTS, _PARAMETERS})
_READ_IN_EVENTS: Final = READ | CONTENT

_ASKED_MODEL: Final = re.compile(r'"model(?:_name)?"\s*:\s*"([^"\\]+)"')

# An exception that says nothing of a target's health, by its type or the start of its message.
_BLAMELESS: Final = (
    ("interrupt", re.compile(r"(GraphInterrupt|NodeInterrupt|ParentCommand|GraphBubbleUp)\b|[(\[]Interrupt\(value=")),
    ("cancelled", re.compile(r"(CancelledError|GeneratorExit|AbortError|KeyboardInterrupt)\b")),
    ("guard", re.compile(r"(BudgetExceeded|LoopDetected|PlanViolation)\b")),
)
_BAD_REQUEST: Final = re.compile(r"(BadRequestError|UnprocessableEntityError|400|422)\b")
_NOT_A_FAILURE: Final = "interrupt"
_PROVIDERS: Final = {"gcp": "google", "vertex_ai": "google", "gemini": "google", "az": "azure", "amazon-bedrock": "aws"}
_MAX_MESSAGE: Final = 2000


def _with_usual_usage(span: Span) -> Span:
    """A guard's span that came by the application's exporter, and so may be the only copy that is kept."""
    return replace(span, attributes={_OWN_USAGE.get(key, key): value for key, value in span.attributes.items()})


def translate(span: Span) -> Span:
    """The span with Reknit's names added. One that has them, or is of no known dialect, comes back as it is."""
    given = span.attributes
    if names.KIND in given:
        return span if _OWN_USAGE.keys().isdisjoint(given) else _with_usual_usage(span)
    marked = _marked(given)
    if marked is None and not span.error and _ANY_SPAN_KEYS.isdisjoint(given):
        return span
    attributes = dict(given)
    kind = None
    if marked:
        attributes[DIALECT], kind = marked
        attributes[names.KIND] = kind
        if marked[0] in _IN_EVENTS:
            given = {**_of_events(span, _READ_IN_EVENTS), **given}
    for name, others in (ALIASES[kind] if kind else _ANY_SPAN).items():
        if name not in given:
            for other in others:
                if other in given:
                    attributes[name] = given[other]
                    break
    error = span.error
    if marked and marked[0] == "claude_code":
        error = error or given.get("success") in (False, "false")
        if error and given["span.type"] == "tool.execution":
            attributes[FAILS_PARENT] = str(given.get("error") or span.message)
    if kind == _MODEL:
        error = error or bool(given.get(names.ERROR_TYPE))
        _model_call(attributes)
        if not error:
            add_answer_signs(attributes, given)
    elif kind == _TOOL:
        error = error or bool(given.get(names.ERROR_TYPE))
        if not error and (sign := _result_sign(given)):
            attributes[signs.RESULT] = sign
            error = sign == signs.ERROR
        attributes[names.TOOL] = label(attributes.get(names.TOOL) or span.name.rpartition(" ")[2])
    if error and (reason := _blameless(span, kind)):
        attributes[names.BLAMELESS] = reason
        error = reason != _NOT_A_FAILURE
        if reason == "cancelled" and kind in (_MODEL, _TOOL):
            attributes[signs.ENDING] = signs.CANCELLED
    return Span(  # `replace` would take a third of all the time
        service=span.service,
        environment=span.environment,
        version=span.version,
        trace_id=span.trace_id,
        span_id=span.span_id,
        parent_id=span.parent_id,
        name=span.name,
        start=span.start,
        duration=span.duration,
        error=error,
        message=span.message,
        attributes=attributes,
        events=span.events,
        links=span.links,
        received=span.received,
    )


_ANY_SPAN_KEYS: Final = frozenset(key for others in _ANY_SPAN.values() for key in others)
_OWN_USAGE: Final = {
    key.replace(names.USAGE_PREFIX, names.OWN_USAGE_PREFIX): key
    for key in (names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.CACHE_READ_TOKENS, names.CACHE_WRITE_TOKENS, names.COST)
}


def found_in(span: Span, keys: tuple[str, ...]) -> Any:
    """The first of these that the span has, as an attribute or as EVENT.KEY."""
    for key in keys:
        if key in span.attributes:
            return span.attributes[key]
    in_events = _of_events(span, keys)
    return next((in_events[key] for key in keys if key in in_events), None)


def _of_events(span: Span, wanted: Container[str]) -> dict[str, Any]:
    events = (event for event in span.events if len(event.name) <= MAX_LABEL)  # each key would copy the name
    named = ((f"{event.name}.{key}", value) for event in events for key, value in event.attributes.items())
    return {key: value for key, value in named if key in wanted}


def builds_an_agent(attributes: Attributes) -> bool:
    """Whether the span is that of creating an agent.

    Such a span is made as an application starts, in a trace of its own, and is no work of the agent's.
    """
    return attributes.get(names.OPERATION) == "create_agent"


def _marked(attributes: Attributes) -> tuple[str, str] | None:
    if builds_an_agent(attributes):
        return None
    for dialect, key, kinds, otherwise, instrumentor in MARKERS:
        if key not in attributes or (instrumentor and instrumentor != attributes.get(INSTRUMENTOR)):
            continue
        if kind := kinds.get(str(attributes[key]).lower(), otherwise):
            is_call = kind == _STEP and key == names.OPERATION and _is_unlisted_call(attributes)
            return dialect, _MODEL if is_call else kind
    # Usage that nothing explains makes its run's cost unknown, as a hosted agent's does.
    return None if _COUNTS.isdisjoint(attributes) else ("genai", _STEP)


def _is_unlisted_call(attributes: Attributes) -> bool:
    if _COUNTS.isdisjoint(attributes) or not (names.REQUEST_MODEL in attributes or names.RESPONSE_MODEL in attributes):
        return False
    return not _STEP_WORDS.search(str(attributes[names.OPERATION]).lower())


def _model_call(attributes: dict[str, Any]) -> None:
    asked = attributes.get(names.REQUEST_MODEL)
    # OpenInference names the model that answered, and keeps the one that was asked for among the parameters.
    if not asked and (found := _ASKED_MODEL.search(str(attributes.get(_PARAMETERS, "")))):
        asked = found[1]
    answered = attributes.get(names.RESPONSE_MODEL)
    model = attributes[names.MODEL] = attributes[names.REQUEST_MODEL] = label(asked or answered or "unknown")
    provider = None
    if names.PROVIDER in attributes:
        provider = label(attributes[names.PROVIDER]).lower().partition(".")[0]  # Vercel says openai.chat
        provider = attributes[names.PROVIDER] = _PROVIDERS.get(provider, provider)

    cost = amount(attributes.pop(names.COST, None)) or None  # recorders write 0 for a price that they do not know
    if cost is None and _INPUT_COST in attributes:
        cost = (amount(attributes[_INPUT_COST]) or 0) + (amount(attributes.get(_OUTPUT_COST)) or 0) or None
    usage, is_priceable = reconciled_usage(attributes, provider)
    if usage:
        attributes[names.INPUT_TOKENS] = usage.input
        attributes[names.OUTPUT_TOKENS] = usage.output
        for name, tokens in (
            (names.CACHE_READ_TOKENS, usage.cache_read),
            (names.CACHE_WRITE_TOKENS, usage.cache_write),
        ):
            if name in attributes:
                attributes[name] = tokens
        # No call is without a prompt, and recorders write zeros for what they were not told.
        if cost is None and usage.input and is_priceable and UNPRICEABLE not in attributes:
            price = (listed_price(label(answered), provider) if answered else None) or listed_price(model, provider)
            cost = price.of(usage) if price else None
    if cost is not None:
        attributes[names.COST] = cost


def _result_sign(given: Attributes) -> str | None:
    """Of several records of one result, any may be the one that kept MCP's flag."""
    found = [sign_of_recorded(given[key]) for key in TOOL_RESULTS if key in given]
    return signs.ERROR if signs.ERROR in found else next(filter(None, found), None)


def _blameless(span: Span, kind: str | None) -> str | None:
    exceptions = [event.attributes for event in span.events if event.name == "exception"]
    types = [span.attributes.get(names.ERROR_TYPE), *(exception.get("exception.type") for exception in exceptions)]
    messages = [span.message, *(exception.get("exception.message") for exception in exceptions)]
    texts = [str(name).rpartition(".")[2] for name in types if name]
    texts += [str(message)[:_MAX_MESSAGE] for message in messages if message]
    for reason, pattern in _BLAMELESS:
        if any(map(pattern.match, texts)):
            return reason
    if kind != _MODEL or any("RateLimit" in text or text == "429" for text in texts):  # "too many tokens" a minute
        return None
    if any(map(is_outage, texts)):
        return None
    if any(mentions_overflow(text) for text in texts):
        return "overflow"
    return "bad_request" if any(map(_BAD_REQUEST.match, texts)) else None
