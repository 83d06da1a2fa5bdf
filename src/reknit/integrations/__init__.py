"""The libraries that the guard hooks into, each patched when the application imports it."""

import sys
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module, metadata
from types import ModuleType
from typing import Final

from reknit.guard.active import active_guard


@dataclass(frozen=True, slots=True)
class Integration:
    module: str  # whose import triggers the patch
    adapter: str  # our module, whose `patch(module)` applies it
    distribution: str | None = None
    tested: tuple[str, ...] = ()  # versions, or their first parts
    beside: str | None = None  # another of its modules, where an application may have a package of the same name


INTEGRATIONS: Final = (
    Integration("threading", "threads"),
    Integration("concurrent.futures.thread", "threads"),
    Integration("openai._base_client", "clients.requests", "openai", ("3",)),
    Integration("openai.resources.realtime.realtime", "clients.sockets"),
    Integration("openai.resources.responses.responses", "clients.sockets"),
    Integration("anthropic._base_client", "clients.requests", "anthropic", ("2",)),
    Integration("groq._base_client", "clients.requests", "groq", ("1",)),
    Integration("langchain_core.tools.base", "langchain.tools", "langchain-core", ("1",)),
    Integration("langgraph.pregel.main", "langgraph.runs", "langgraph", ("1",)),
    Integration("langgraph.pregel.main", "langgraph.plans"),  # after the one above, so that it is around it
    Integration("langchain.agents.middleware.model_retry", "langchain.retries", "langchain", ("1",)),
    Integration("langchain.agents.middleware.tool_retry", "langchain.retries", "langchain", ("1",)),
    Integration("langchain.agents.middleware.model_fallback", "langchain.retries", "langchain", ("1",)),
    Integration("agents.run", "openai_agents.patches", "openai-agents", ("0.30",), beside="agents.run_context"),
    Integration("pydantic_ai.agent", "pydantic_ai.patches", "pydantic-ai-slim", ("2",)),
    Integration("opentelemetry.sdk.trace", "foreign_spans"),
)

# Clients whose calls the guard does not see.
UNCOVERED: Final = (
    "google.genai",
    "google.generativeai",
    "mistralai",
    "cohere",
    "ollama",
    "litellm",
    "vertexai",
    "xai_sdk",
    "together",
    "fireworks",
    "llama_cpp",
    "langchain_aws",
    "langchain_huggingface",
    "pydantic_ai.models.bedrock",
    "pydantic_ai.models.huggingface",
)

_problems: list[str] = []


def install() -> None:
    """Patches stay for the life of the process, and do nothing while the guard is off."""
    for problem in _problems:
        active_guard().warn(problem)
    _register()


@cache
def _register() -> None:
    from wrapt import register_post_import_hook

    for integration in INTEGRATIONS:
        register_post_import_hook(partial(_patch, integration), integration.module)
    for name in UNCOVERED:
        register_post_import_hook(_report_uncovered, name)


def _patch(integration: Integration, module: ModuleType) -> None:
    if integration.beside is not None and integration.beside not in sys.modules:
        return
    name = integration.distribution or integration.module
    try:
        import_module(f"{__name__}.{integration.adapter}").patch(module)
    except Exception as error:
        _report(f"{name} {_version(name)} could not be hooked ({error!r}), so its calls are not guarded")
        return
    if integration.distribution is not None:
        version = _version(name)
        if not any(f"{version}.".startswith(f"{tested}.") for tested in integration.tested):
            tested = ", ".join(f"{tested}.x" for tested in integration.tested)
            _report(f"{name} {version} is hooked, but only {tested} is tested: check that its calls appear")


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "(version unknown)"


def _report_uncovered(module: ModuleType) -> None:
    _report(f"calls that {module.__name__} makes itself are not guarded, and count in no budget")


def _report(problem: str) -> None:
    _problems.append(problem)
    active_guard().warn(problem)
