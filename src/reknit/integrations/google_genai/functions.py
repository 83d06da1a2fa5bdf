"""google-genai's automatic function calling: its loop is one run, and each function passes the gate."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from reknit.formats.members import members_of
from reknit.guard.errors import ReknitError
from reknit.guard.runs import open_frame
from reknit.integrations.agent_methods import described, invoked, invoked_async, new_invocation
from reknit.integrations.google_genai import PATCH
from reknit.integrations.overrides import Method
from reknit.integrations.streamed_steps import StreamedInvocation
from reknit.integrations.tool_methods import ToolMethodCall, gated, gated_async


def patch(module: ModuleType) -> None:
    """Patch the models, the chats and the calling of functions, once `google.genai` has imported them."""
    calling: Any = import_module("google.genai._extra_utils")
    calling.invoke_function_from_dict_args = gated(PATCH, _FunctionCall, calling.invoke_function_from_dict_args)
    awaited = calling.invoke_function_from_dict_args_async
    calling.invoke_function_from_dict_args_async = gated_async(PATCH, _FunctionCall, awaited)
    adapter = calling.McpToGenAiToolAdapter
    adapter.call_tool = gated_async(PATCH, _McpCall, adapter.call_tool)
    models = import_module("google.genai.models")
    chats = import_module("google.genai.chats")
    _wrap_loops(models.Models, models.AsyncModels, "generate_content")
    _wrap_loops(chats.Chat, chats.AsyncChat, "send_message")


def _wrap_loops(plain: type, awaited: type, name: str) -> None:
    wrappers: list[tuple[type, str, Callable[[Method], Method]]] = [
        (plain, name, partial(invoked, PATCH, _describe)),
        (awaited, name, partial(invoked_async, PATCH, _describe)),
        (plain, f"{name}_stream", _streamed),
        (awaited, f"{name}_stream", _streamed_async),
    ]
    for kind, method, wrap in wrappers:
        setattr(kind, method, wrap(getattr(kind, method)))


class _FunctionCall(ToolMethodCall):
    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        self.arguments, function = invoke.args
        self.function = function
        self.name = function.__name__


class _McpCall(ToolMethodCall):
    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        function_call = invoke.args[1]
        self.name = function_call.name
        self.arguments = dict(function_call.args or {})

    def refused(self, error: ReknitError) -> Any:
        raise error  # the client tells the model of it, as an error


class _FunctionLoop(StreamedInvocation):
    def is_answer(self, event: Any) -> bool:
        return bool(event.candidates and event.candidates[0].finish_reason and not event.function_calls)


def _describe(owner: Any, message: Any = None, config: Any = None, **kwargs: Any) -> _FunctionLoop | None:
    """None inside a run, which holds the loop already, and where the client is to call no function."""
    options = members_of(config or getattr(owner, "_config", None))
    if not any(map(_is_called_by_client, options.get("tools") or ())) or open_frame() is not None:
        return None
    if members_of(options.get("automatic_function_calling")).get("disable"):
        return None
    return new_invocation(_FunctionLoop, "gemini")


def _is_called_by_client(tool: object) -> bool:
    """Whether it is a function or an MCP session."""
    return callable(tool) or hasattr(tool, "call_tool")


def _streamed(original: Method) -> Method:
    @wraps(original)
    def stream(*args: Any, **kwargs: Any) -> Any:
        chunks = original(*args, **kwargs)
        block = described(PATCH, _describe, args, kwargs)
        return chunks if block is None else block.around(chunks)

    return stream


def _streamed_async(original: Method) -> Method:
    @wraps(original)
    async def stream(*args: Any, **kwargs: Any) -> Any:
        chunks = await original(*args, **kwargs)
        block = described(PATCH, _describe, args, kwargs)
        return chunks if block is None else block.around_async(chunks)

    return stream
