"""Whose API an openai, anthropic or groq client calls. Each can be pointed at another provider."""

from typing import Any, Final

from reknit.formats import WireFormat
from reknit.formats.invoke import BEDROCK_MESSAGES
from reknit.formats.messages import MESSAGES
from reknit.formats.providers import provider_at
from reknit.guard.model_calls.endpoint import Endpoint

# By the name of the client's class or of a base, which holds behind a private address too.
_CLOUDS: Final = {
    "BaseAzureClient": "azure.ai.openai",
    "BaseFoundryClient": "azure.ai.inference",
    "BaseBedrockClient": "aws.bedrock",
    "BaseMantleClient": "aws.bedrock",
    "BedrockOpenAI": "aws.bedrock",
    "AsyncBedrockOpenAI": "aws.bedrock",
    "BaseVertexClient": "gcp.vertex_ai",
}


def endpoint_of(client: Any, library: str, format: WireFormat, url: str) -> Endpoint:
    """The endpoint of a client's calls in this format. A provider that is not known is named as the library is."""
    kinds = [kind.__name__ for kind in type(client).__mro__]
    if format is MESSAGES and "BaseBedrockClient" in kinds:
        format = BEDROCK_MESSAGES
    cloud = next((_CLOUDS[kind] for kind in kinds if kind in _CLOUDS), None)
    return Endpoint(format, cloud or provider_at(url) or library, url)
