"""A tool call of Google's ADK, for the patch and the plugin alike."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, Final

from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.tool_methods import ToolMethodCall, ToolPaused

# The tools by which an agent answers or hands over.
_CONTROL_FLOW: Final = frozenset({"transfer_to_agent", "set_model_response", "finish_task", "exit_loop"})


class AdkToolCall(ToolMethodCall):
    """A call of `BaseTool.run_async`."""

    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        tool = self.tool
        self._context = invoke.keywords["tool_context"]
        self.name = tool.name
        self.id = getattr(self._context, "function_call_id", None)
        self.function = getattr(tool, "func", None)
        self.arguments = invoke.keywords["args"]
        self.exempt = self.name in _CONTROL_FLOW and (self.function or tool).__module__.startswith("google.adk.")
        if type(tool).__module__ == "google.adk.tools.function_tool":  # a subclass may add arguments of its own
            self._prepare_arguments()

    def _prepare_arguments(self) -> None:
        """Take the arguments as the function will get them: converted, and without those that it does not have."""
        converted, errors = self.tool._preprocess_args_with_validation(self.arguments)
        prepared = self.tool._prepare_invocation_args(converted, self._context)
        if errors or not prepared.keys() >= set(self.tool._get_mandatory_args()):
            self.exempt = True
        self.arguments = {name: value for name, value in prepared.items() if value is not self._context}

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """The tool's arguments, and its `tool_context` if the fallback asks for it."""
        if "tool_context" in signature(fallback).parameters:
            return (), {**self.arguments, "tool_context": self._context}
        return (), self.arguments

    def refused(self, error: ReknitError) -> Any:
        """An error as ADK's own tools return it. An exception would end the invocation."""
        return {"error": tool_calls.refusal_text(error)}

    def end(self, call: ToolCall, output: Any) -> None:
        """Record a wait for a person, or else the result."""
        actions = getattr(self._context, "actions", None)
        if actions and (self.id in actions.requested_tool_confirmations or self.id in actions.requested_auth_configs):
            call.fail(ToolPaused())
        else:
            call.end(output)
