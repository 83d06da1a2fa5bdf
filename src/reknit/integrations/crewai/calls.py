"""CrewAI's two ways of calling a tool: by the provider's function calling, and from an action written in text."""

from functools import partial
from typing import Any

from crewai.tools.tool_failure import ToolFailure
from crewai.utilities.string_utils import sanitize_tool_name

from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.tool_methods import ToolMethodCall


class _CrewCall(ToolMethodCall):
    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        self.name = sanitize_tool_name(self.tool.name)  # as the model sees it

    def end(self, call: ToolCall, output: Any) -> None:
        if isinstance(output, ToolFailure):
            tool_calls.end_failed(call, output)
        else:
            call.end(output)


class BaseToolRun(_CrewCall):
    """A call of `BaseTool.run` or `arun`, which function calling uses."""

    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        self.function = _function_of(self.tool)
        self.arguments = invoke.keywords
        if positional := invoke.args[1:]:
            self.arguments = {
                **dict(zip(self.tool.args_schema.model_fields, positional, strict=False)),
                **self.arguments,
            }
        elif invoke.func.__module__ == "crewai.tools.base_tool":  # an override may not validate
            try:
                self.arguments = self.tool._validate_kwargs(invoke.keywords)
            except ValueError:
                self.exempt = True

    def refused(self, error: ReknitError) -> Any:
        """Raise it: an agent tells the model, and code that calls the tool itself must not take it for a result."""
        raise error


class StructuredToolInvoke(_CrewCall):
    """A call of `CrewStructuredTool.invoke` or `ainvoke`, which actions in text use."""

    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        source = getattr(self.tool, "_original_tool", None)
        self.function = self.tool.func if source is None else _function_of(source)
        given = invoke.args[1] if len(invoke.args) > 1 else invoke.keywords["input"]
        try:
            self.arguments = self.tool._parse_args(given)
        except ValueError:
            self.exempt = True

    def refused(self, error: ReknitError) -> Any:
        """A failure as a result, since CrewAI would answer an exception by making the same call six times."""
        return ToolFailure(message=tool_calls.refusal_text(error))


def _function_of(tool: Any) -> object:
    return getattr(tool, "func", None) or tool._run
