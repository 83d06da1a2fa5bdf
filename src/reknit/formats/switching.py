"""Address a request to another model at the same endpoint."""

from typing import Any, Final

from reknit.formats.wire import Body, Format, held_by_provider, history_key, output_cap, plain, prompt_tokens

# Settings that one model takes and another refuses, or reads differently.
_BOUND: Final = ("reasoning", "reasoning_effort", "reasoning_format", "include_reasoning", "thinking", "verbosity")
_ALSO_BOUND: Final = ("logit_bias", "prediction", "speed")
_BOUND_WITHIN: Final = {"text": "verbosity", "output_config": "effort"}
_THOUGHTS: Final = ("thinking", "redacted_thinking", "reasoning")


def obstacle(body: Body, window: int | None) -> str | None:
    """Why the request cannot go to a model with this context window."""
    if held_by_provider(body):
        return "the provider holds the conversation, with the first model's reasoning"
    if window is not None and prompt_tokens(body) + (output_cap(body) or 0) > window:
        return f"the prompt does not fit its window of {window:,} tokens"
    return None


def switch(format: Format, body: Body, model: str) -> Body:
    switched = {key: value for key, value in body.items() if key not in _BOUND + _ALSO_BOUND}
    switched["model"] = model
    for key, bound in _BOUND_WITHIN.items():
        if isinstance(switched.get(key), dict):
            switched[key] = _without(switched[key], bound)
    if isinstance(switched.get("include"), list):
        switched["include"] = [part for part in switched["include"] if not part.startswith("reasoning.")]
    key = history_key(format)
    if isinstance(body.get(key), list | tuple):
        switched[key] = _without_thoughts([plain(message) for message in body[key]])
    return switched


def _without(mapping: dict[str, Any], unwanted: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != unwanted}


def _without_thoughts(messages: list[Any]) -> list[Any]:
    """Reasoning is signed or encrypted for the model that wrote it."""
    kept = [message for message in messages if message.get("type") not in _THOUGHTS]
    if len(kept) < len(messages):
        # An item that keeps its id is refused without the reasoning that led to it.
        return [_without(one, "id") if one.get("type") in ("message", "function_call") else one for one in kept]
    cleaned = []
    for message in kept:
        if message.get("role") == "assistant" and isinstance(message.get("content"), list) and message["content"]:
            blocks = [block for block in map(plain, message["content"]) if block.get("type") not in _THOUGHTS]
            if not blocks:
                continue
            message = {**message, "content": blocks}
        cleaned.append(message)
    return cleaned
