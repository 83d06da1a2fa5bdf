"""Have LangChain's retry and fallback middleware let the guard's refusal through.

A stopped run refuses their further attempts anyway. But they would sleep between them, try a model that the guard does
not see, and write the refusal into the history as the assistant's answer.
"""

from types import ModuleType

from reknit.integrations.langchain import PATCH
from reknit.integrations.patching import unless_refused


def patch(module: ModuleType) -> None:
    """Patch the module of one such middleware."""
    name = "should_fallback_on" if module.__name__.endswith("fallback") else "should_retry_exception"
    setattr(module, name, unless_refused(PATCH, getattr(module, name)))
