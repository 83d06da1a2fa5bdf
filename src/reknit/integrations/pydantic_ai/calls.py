"""A tool call of Pydantic AI, for the patch and the capability alike."""

from collections.abc import Callable, Mapping
from typing import Any, Final

from pydantic_ai.exceptions import ToolFailed

from reknit.guard import outcomes
from reknit.guard.errors import ReknitError
from reknit.integrations import tool_calls

# A call that waits for approval, or is deferred, has not failed.
_PAUSES: Final = {"ApprovalRequired": "interrupt", "CallDeferred": "interrupt"}
outcomes.NOT_FAILURES.update(_PAUSES)


class ToolsetCall(tool_calls.FrameworkToolCall):
    """A call of a toolset's tool, with arguments that have been validated."""

    def __init__(
        self, invoke: Callable[[], Any], name: str, arguments: Mapping[str, Any], context: Any, tool: Any
    ) -> None:
        self._invoke = invoke
        self._context = context
        self._definition = tool.tool_def
        self.name = name
        self.id = context.tool_call_id
        self.arguments = arguments
        self.function = _function_of(tool)

    def invoke(self) -> Any:
        """Have the toolset run the tool."""
        return self._invoke()

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """The tool's arguments, after the run's context if the fallback asks for it."""
        known = {*self.arguments, *self._definition.parameters_json_schema.get("properties", ())}
        return tool_calls.context_for(fallback, self._context, known), self.arguments

    def refused(self, error: ReknitError) -> Any:
        """Raise the refusal as a failure, not a retry: the tool's few retries would run out and end the run."""
        raise self.failure(error) from error

    def failure(self, error: ReknitError) -> Exception:
        """The exception that tells the model of a refusal."""
        return ToolFailed(tool_calls.refusal_text(error))


def _function_of(tool: Any) -> object:
    """The user's own function, below any toolsets that wrap it."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    call_func = getattr(tool, "call_func", None)
    schema = getattr(call_func, "__self__", None)
    return getattr(schema, "function", None)
