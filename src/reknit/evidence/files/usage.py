"""A recorded call's usage, read by the guard's wire formats, and its listed price."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Final

from reknit.evidence.attributes import UNPRICEABLE, amount, label
from reknit.evidence.files.base import Json
from reknit.evidence.files.fields import first_of, present
from reknit.formats import Usage, read_any_usage
from reknit.formats.chat import CHAT
from reknit.formats.members import members_of
from reknit.formats.prices import listed_price
from reknit.protocol import names

# Frameworks' own names for what a provider counted. In all of them the input includes the cache.
_INPUT: Final = ("input_tokens", "prompt_tokens", "inputTokens", "promptTokens", "request_tokens")
_OUTPUT: Final = ("output_tokens", "completion_tokens", "outputTokens", "completionTokens", "response_tokens")
_DETAILS: Final = ("input_token_details", "prompt_token_details", "inputTokenDetails")
_READ: Final = ("cache_read", "cache_read_tokens", "cached_input_tokens", "cachedInputTokens", "cacheReadTokens")
_WRITTEN: Final = ("cache_creation", "cache_write_tokens", "cache_write_input_tokens", "cacheWriteTokens")
_FRAMEWORK_MARKS: Final = frozenset({*_DETAILS, *_READ, *_WRITTEN[1:], "promptTokens", "request_tokens"})
_HOUR: Final = "ephemeral_1h_input_tokens"
_MINUTES: Final = "ephemeral_5m_input_tokens"
_USAGE_KEYS: Final = ("usage", "usage_metadata", "usageMetadata", "token_usage", "tokenUsage")
_MODEL_KEYS: Final = ("model", "model_name", "modelVersion", "model_version", "modelId", "model_id")
_SOUGHT_KEYS: Final = frozenset({*_USAGE_KEYS, *_MODEL_KEYS, "cost"})
_CONTENT_KEYS: Final = frozenset({"content", "parts", "tool_calls", "function_call", "arguments", "args", "input"})
_PLAIN_KEYS: Final = _CONTENT_KEYS | {"role", "name", "id", "type", "refusal"}
_DEEPEST: Final = 3


def read_usage(counts: Any) -> Usage | None:
    """What a provider's or a framework's usage object says; None if it is not understood, or is all zeros.

    It is `estimated`, and so gets no listed price, if it counts a cache under a name that is not known.
    """
    if not isinstance(counts, dict):
        return None
    numbers = _as_numbers(counts)
    if numbers.keys() == {"prompt_tokens", "total_tokens"}:  # an embedding's
        numbers = {**numbers, "completion_tokens": 0}
    is_wire = _FRAMEWORK_MARKS.isdisjoint(numbers) or "cache_read_input_tokens" in numbers
    usage = read_any_usage(numbers) if is_wire else CHAT.read_usage(_as_chat(numbers))
    if usage is None or not (usage.input or usage.output):  # recorders write zeros for what they were not told
        return None
    if not (usage.cache_read or usage.cache_write) and _counts_a_cache(numbers):
        return usage._replace(estimated=True)
    return usage


def _as_numbers(counts: Json) -> Json:
    """Counts that were written as text, as numbers."""
    if str not in map(type, counts.values()):
        return counts
    numbers = {key: amount(value) for key, value in counts.items() if isinstance(value, str)}
    return counts | present(numbers)


def _as_chat(counts: Json) -> Json:
    cache = {**counts, **members_of(first_of(counts, *_DETAILS))}
    hour = amount(cache.get(_HOUR)) or 0
    written = amount(first_of(cache, *_WRITTEN)) or hour + (amount(cache.get(_MINUTES)) or 0)
    return {
        "prompt_tokens": first_of(counts, *_INPUT),
        "completion_tokens": first_of(counts, *_OUTPUT),
        "total_tokens": first_of(counts, "total_tokens", "totalTokens"),
        "prompt_tokens_details": {"cached_tokens": first_of(cache, *_READ), "cache_write_tokens": written},
        "cache_creation": {_HOUR: hour},
    }


def _counts_a_cache(counts: Json) -> bool:
    for key, value in counts.items():
        if _counts_a_cache(value) if type(value) is dict else value and _is_of_cache(key) and amount(value):
            return True
    return False


@lru_cache(maxsize=256)
def _is_of_cache(key: str) -> bool:
    return "cache" in key.lower() and not any(word in key.lower() for word in ("miss", "uncached", "nocache"))


def find_usage(message: Json) -> tuple[Usage | None, Any, float | None]:
    """The usage, model and cost that a message keeps, in itself or in what a framework has nested in it."""
    if _PLAIN_KEYS.issuperset(message):
        return None, None, None
    usage = None
    model = None
    cost = None
    level = [message]
    for _ in range(_DEEPEST):
        for node in level:
            if _SOUGHT_KEYS.isdisjoint(node):
                continue
            counts = first_of(node, *_USAGE_KEYS)
            usage = usage or read_usage(counts)
            model = model or first_of(node, *_MODEL_KEYS)
            cost = cost or amount(node.get("cost"))  # recorders write 0 for a price that they do not know
        level = [
            value for node in level for key, value in node.items() if type(value) is dict and key not in _CONTENT_KEYS
        ]
        if not level:
            break
    return usage, model, cost or None


def usage_attributes(usage: Usage | None, model: str | None, cost: float | None) -> Mapping[str, Any]:
    """A model call's tokens and cost as attributes. A recorded cost wins over the listed one."""
    if usage is None:
        return {names.COST: cost} if cost else {}
    return present(
        {
            names.INPUT_TOKENS: usage.input,
            names.OUTPUT_TOKENS: usage.output,
            names.CACHE_READ_TOKENS: usage.cache_read or None,
            names.CACHE_WRITE_TOKENS: usage.cache_write or None,
            names.COST: cost or _listed_cost(usage, model),
            UNPRICEABLE: usage.estimated or None,
        }
    )


def _listed_cost(usage: Usage, model: str | None) -> float | None:
    price = listed_price(model, tier=usage.tier) if model else None
    if price is None or usage.estimated or (usage.output and not usage.input):  # no reply comes without a prompt
        return None
    if not usage.parts:
        return price.of(usage)
    prices = [listed_price(label(part.model)) if part.model else None for part in usage.parts]
    return sum((own or price).of(part.usage) for own, part in zip(prices, usage.parts, strict=True))
