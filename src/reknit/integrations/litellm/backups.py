"""Send a call of LiteLLM's to a declared provider, with nothing in it that could be meant for the first one alone."""

import sys
from collections.abc import Mapping
from typing import Any, Final

from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.integrations.litellm.routes import route_of

# LiteLLM takes each provider's credentials as options of their own, so only those that are listed here go along.
_PORTABLE: Final = frozenset(
    {
        *("messages", "input", "instructions", "prompt", "tools", "tool_choice", "functions", "function_call"),
        *("parallel_tool_calls", "max_tool_calls", "response_format", "text", "text_format", "modalities", "audio"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "n", "stop", "seed", "temperature", "top_p"),
        *("top_k", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs", "prediction"),
        *("reasoning", "reasoning_effort", "thinking", "verbosity", "web_search_options", "safety_settings"),
        *("stream", "stream_options", "store", "include", "truncation", "background", "previous_response_id"),
        *("service_tier", "user", "safety_identifier", "prompt_cache_key", "dimensions", "encoding_format"),
        *("timeout", "stream_timeout", "drop_params", "additional_drop_params", "metadata", "litellm_metadata"),
        *("caching", "cache", "no-log", "turn_off_message_logging", "guardrails", "cache_control_injection_points"),
    }
)
# Each option of a `litellm.LiteLLM`, with its name in a call, and the global that LiteLLM uses in its absence.
_CONNECTION: Final = (
    ("api_key", "api_key", "api_key"),
    ("base_url", "api_base", "api_base"),
    ("organization", "organization", "organization"),
    ("default_headers", "headers", "headers"),
)


def endpoint_at(provider: DeclaredProvider, model: str, own: Endpoint) -> Endpoint | str:
    """Where a call goes at a declared provider, or else why it cannot go there."""
    if provider.library != "LiteLLM":
        return (
            f"the provider {provider.name} is a client of {provider.library}; "
            "give it a litellm.LiteLLM(api_key=..., base_url=...)"
        )
    given = _given(provider)
    for option, _, shared in _CONNECTION:
        if getattr(sys.modules["litellm"], shared, None) and not given.get(option):
            return f"litellm.{shared} would apply to the provider {provider.name} too; give its client {option}"
    route = route_of(model, None)
    if route.provider is None:
        return f"LiteLLM cannot tell the provider of {model}; give it a prefix, as in 'openai/{model}'"
    return Endpoint(own.format, route.provider_name(), str(given.get("base_url") or ""), route.full_prefix())


def backup_options(options: Mapping[str, Any], provider: DeclaredProvider) -> dict[str, Any]:
    """A call's options for a declared provider, less the model."""
    given = _given(provider)
    connection = {name: given[option] for option, name, _ in _CONNECTION if given.get(option)}
    return {name: value for name, value in options.items() if name in _PORTABLE} | connection


def _given(provider: DeclaredProvider) -> Mapping[str, Any]:
    options: Mapping[str, Any] = provider.handle.client(is_async=False).params
    return options
