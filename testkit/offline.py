"""Switch off the calls home of CrewAI, ADK, Strands, smolagents and LlamaIndex. Import this before any of them."""

import os
import tempfile

_STORAGE = tempfile.TemporaryDirectory(prefix="crewai-")

os.environ.update(
    CREWAI_DISABLE_TELEMETRY="true",
    CREWAI_DISABLE_TRACKING="true",
    CREWAI_DISABLE_VERSION_CHECK="true",
    CREWAI_TRACING_ENABLED="false",
    CREWAI_TESTING="true",  # or its first run collects a trace, and offers to upload it
    CREWAI_STORAGE_DIR=_STORAGE.name,
    ANONYMIZED_TELEMETRY="false",  # Chroma's
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="true",
    LITELLM_LOCAL_AUTOROUTER_PRESETS="true",
    LITELLM_LOCAL_BLOG_POSTS="true",
    LITELLM_LOCAL_POLICY_TEMPLATES="true",
    LITELLM_MODE="PRODUCTION",  # or it loads any .env file
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_EC2_METADATA_DISABLED="true",
    GOOGLE_API_KEY="none",
    GOOGLE_API_USE_CLIENT_CERTIFICATE="false",  # or an MCP client of ADK looks for default credentials
    NO_GCE_CHECK="true",
    OPENAI_API_KEY="none",
)
os.environ.pop("TIKTOKEN_CACHE_DIR", None)  # so that LlamaIndex uses the vocabulary that it ships with
