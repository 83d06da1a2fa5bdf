"""The signs of calls that other instrumentors recorded, as far as their spans show them. No I/O."""

from typing import Any, Final

import msgspec

from reknit.evidence.attributes import amount
from reknit.formats.answers import Answer
from reknit.guard.signs import answers
from reknit.guard.signs.results import sign_of_result
from reknit.protocol import names, signs
from reknit.protocol.records import Attributes

HIDDEN: Final = ("__REDACTED__", "[REDACTED]", "<redacted>")

_FINISH_REASONS: Final = (
    "gen_ai.response.finish_reasons",
    "gen_ai.response.finish_reason",
    "gen_ai.completion.0.finish_reason",
    "llm.finish_reason",
    "llm.response.finish_reason",
    "llm.response.stop_reason",
    "ai.response.finishReason",
    "metadata.finish_reason",
)
_TEXTS: Final = (
    "gen_ai.completion.0.content",
    "llm.output_messages.0.message.content",
    "llm.output_messages.0.message.contents.0.message_content.text",
    "ai.response.text",
    "ai.response.object",
)
# With any of these, the answer has more than its first text.
_MORE: Final = frozenset(
    {
        "gen_ai.completion.0.tool_calls.0.name",
        "gen_ai.completion.0.function_call.name",
        "gen_ai.completion.1.role",
        "llm.output_messages.0.message.tool_calls.0.tool_call.function.name",
        "llm.output_messages.0.message.function_call_name",
        "llm.output_messages.0.message.contents.1.message_content.type",
        "llm.output_messages.1.message.role",
        "ai.response.toolCalls",
    }
)
_MESSAGES: Final = "gen_ai.output.messages"
_REFUSAL: Final = "gen_ai.completion.0.refusal"
_ANSWER_KEYS: Final = frozenset({*_FINISH_REASONS, *_TEXTS, *_MORE, _MESSAGES, _REFUSAL})
ANSWER_CONTENT: Final = _ANSWER_KEYS - {*_FINISH_REASONS}
READ_FOR_ANSWERS: Final = _ANSWER_KEYS | {names.MAX_TOKENS}
_LONGEST_PARSED: Final = 1_000_000  # characters
_NO_VALUE: Final = ("", "null", "None")  # as a tool that only writes is recorded


def recorded_cap(call: Attributes) -> int | None:
    """A model call's output cap, if its span has one."""
    return int(amount(call.get(names.MAX_TOKENS)) or 0) or None


def asked_for_label(call: Attributes) -> bool:
    """Whether a translated model call had a cap of a few tokens. One that was cut off so soon must have."""
    cap: float | None = recorded_cap(call)
    if not cap and call.get(signs.FINISH) == signs.LENGTH:
        cap = amount(call.get(names.OUTPUT_TOKENS))
    return answers.asks_for_label(int(cap) if cap else None)


def add_answer_signs(call: dict[str, Any], given: Attributes) -> None:
    """Add the signs of its answer to a translated model call. `given` is all that its span recorded."""
    if _ANSWER_KEYS.isdisjoint(given):
        return
    answer = Answer()
    answer.note_finish(_first_reason(_first(given, _FINISH_REASONS)))
    answer.refused = bool(given.get(_REFUSAL))
    answer.has_more = answer.finish == signs.TOOL_CALLS or not _MORE.isdisjoint(given)
    text = _first(given, _TEXTS)
    is_recorded = isinstance(text, str) and text not in HIDDEN
    if is_recorded:
        answer.text.add(text)
    elif _MESSAGES in given:
        is_recorded = _read_messages(answer, _parsed_if_short(given[_MESSAGES]))
    if finish := answers.finish_reason(answer):
        call[signs.FINISH] = finish
    sign = answers.sign_of_answer(answer, is_label=asked_for_label(call))
    if sign != signs.EMPTY or (is_recorded and finish is not None):  # or else it only was not recorded
        call[signs.ANSWER] = sign


def _read_messages(answer: Answer, messages: Any) -> bool:
    """Read the conventions' output messages, and say whether they hold the answer's content."""
    match messages:
        case [{"parts": list(parts)} as message, *_]:
            answer.note_finish(message.get("finish_reason"))
        case _:
            return False
    is_recorded = True
    for part in parts:
        match part:
            case {"type": "text", "content": str(text)} if text not in HIDDEN:
                answer.text.add(text)
            case {"type": "text"}:
                is_recorded = False
            case {"type": "reasoning" | "thinking"}:
                pass
            case {"type": "refusal"}:
                answer.refused = True
            case _:
                answer.has_more = True
    return is_recorded


def sign_of_recorded(result: Any) -> str | None:
    """The sign of a tool's result as a span holds it; None if it was not recorded."""
    if result is None or result in HIDDEN:
        return None
    result = without_message(result)
    return signs.OK if result in _NO_VALUE else sign_of_result(result)


def without_message(result: Any) -> Any:
    """A result without the message that LangChain puts around it, whose id is new each time."""
    if not isinstance(result, str) or "tool_call_id" not in result:
        return result
    message = _parsed_if_short(result)
    for key in ("output", "data", "kwargs"):
        if isinstance(message, dict) and "tool_call_id" not in message:
            message = message.get(key, message)
    return message.get("content") if isinstance(message, dict) and "tool_call_id" in message else result


def parsed(value: Any) -> Any:
    """The value that an attribute holds as JSON, or else the attribute itself."""
    if isinstance(value, str):
        try:
            return msgspec.json.decode(value)
        except (ValueError, RecursionError):
            return value
    return value


def _parsed_if_short(value: Any) -> Any:
    """JSON may take 25 times its size once parsed, and the limits on a request do not look inside its strings."""
    return value if isinstance(value, str) and len(value) > _LONGEST_PARSED else parsed(value)


def _first(given: Attributes, keys: tuple[str, ...]) -> Any:
    return next((given[key] for key in keys if key in given), None)


def _first_reason(reasons: Any) -> Any:
    """They come as a list, as a list in JSON, or as one word."""
    if isinstance(reasons, str) and reasons.startswith("["):
        reasons = _parsed_if_short(reasons)
    return next(iter(reasons), None) if isinstance(reasons, list | tuple) else reasons
