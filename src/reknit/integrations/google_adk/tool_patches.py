"""Google's ADK: agents, live sessions and workflows' nodes all call a tool by its `run_async`."""

from functools import partial
from types import ModuleType

from reknit.integrations.google_adk import PATCH
from reknit.integrations.google_adk.calls import AdkToolCall
from reknit.integrations.overrides import wrap_overrides
from reknit.integrations.tool_methods import gated_async


def patch(module: ModuleType) -> None:
    """Patch `google.adk.tools.base_tool`."""
    wrap_overrides(module.BaseTool, run_async=partial(gated_async, PATCH, AdkToolCall))
