"""The providers' names in OpenTelemetry's GenAI conventions."""

import re
from functools import lru_cache
from typing import Final

_CONVENTIONAL: Final = {
    "azure": "azure.ai.openai",
    "azure_ai": "azure.ai.inference",
    "bedrock": "aws.bedrock",
    "bedrock_mantle": "aws.bedrock",
    "cohere_chat": "cohere",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "vertex_ai_beta": "gcp.vertex_ai",
    "watsonx": "ibm.watsonx.ai",
    "xai": "x_ai",
}
_HOSTS: Final = {
    r"(openai|cognitiveservices)\.azure\.(com|us|cn)": "azure.ai.openai",
    r"(services|models|inference)\.ai\.azure\.com": "azure.ai.inference",
    r"bedrock-[\w.-]+\.(amazonaws\.com|api\.aws)": "aws.bedrock",
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r"aiplatform\.([\w.]+\.)?googleapis\.com": "gcp.vertex_ai",
    r"api\.anthropic\.com": "anthropic",
    r"api\.cohere\.(ai|com)": "cohere",
    r"api\.deepseek\.com": "deepseek",
    r"api\.groq\.com": "groq",
    r"api\.mistral\.ai": "mistral_ai",
    r"api\.openai\.com": "openai",
    r"api\.perplexity\.ai": "perplexity",
    r"api\.x\.ai": "x_ai",
}


def conventional_name(provider: str) -> str:
    """A provider's name in the conventions, from its usual short name. One that they do not list stays as it is."""
    return _CONVENTIONAL.get(provider, provider)


@lru_cache(maxsize=256)
def provider_at(url: str) -> str | None:
    """The provider that owns an address, if the conventions list it."""
    return next(
        (name for host, name in _HOSTS.items() if re.match(rf"https://([\w.-]+[.-])?({host})([:/]|$)", url)), None
    )
