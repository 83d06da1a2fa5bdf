"""LlamaIndex's tools, which agents, users' own workflows and `predict_and_call` all reach by `call` or `acall`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.llama_index import PATCH
from reknit.integrations.overrides import wrap_overrides
from reknit.integrations.patching import require
from reknit.integrations.tool_methods import ToolMethodCall, gated, gated_async


def patch(module: ModuleType) -> None:
    """Patch `llama_index.core.tools.types`."""
    require(module, "ToolOutput")
    wrap_overrides(
        module.AsyncBaseTool,
        call=partial(gated, PATCH, _LlamaToolCall),
        acall=partial(gated_async, PATCH, _LlamaToolCall),
    )


class _LlamaToolCall(ToolMethodCall):
    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        arguments = dict(invoke.keywords)
        self.name = self.tool.metadata.name or type(self.tool).__name__
        self.function = getattr(self.tool, "real_fn", None)
        if positional := invoke.args[1:]:
            names = inspect.signature(self.function).parameters if callable(self.function) else ("input",)
            arguments = {**dict(zip(names, positional, strict=False)), **arguments}
        self._context = arguments.pop(getattr(self.tool, "ctx_param_name", None) or "", None)
        self.arguments = arguments
        self.exempt = self.name == "handoff" and getattr(self.function, "__module__", "").startswith("llama_index.")

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        if self._context is None:
            return (), self.arguments
        known = {*self.arguments, *self.tool.metadata.get_parameters_dict()["properties"]}
        return tool_calls.context_for(fallback, self._context, known), self.arguments

    def output(self, result: Any) -> Any:
        kind = sys.modules["llama_index.core.tools.types"].ToolOutput
        return kind(content=str(result), tool_name=self.name, raw_input={"kwargs": self.arguments}, raw_output=result)

    def refused(self, error: ReknitError) -> Any:
        """Raise it: an agent tells the model, and code that calls the tool itself must not take it for a result."""
        raise error

    def end(self, call: ToolCall, output: Any) -> None:
        result = getattr(output, "raw_output", output)
        if getattr(output, "is_error", False):
            call.raised = output.exception
            tool_calls.end_failed(call, result)
        else:
            call.end(result)
