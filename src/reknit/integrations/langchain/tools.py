"""LangChain's tools, MCP's among them: every way of calling one ends in `BaseTool.run` or `arun`."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any, Final

from reknit.guard.errors import ReknitError
from reknit.guard.gate import ToolCall
from reknit.integrations import tooling
from reknit.integrations.langgraph.runs import asked_for

# What the latest tool returned, and its status, before LangChain made a message of it.
_returned: ContextVar[list[Any] | None] = ContextVar("reknit_returned", default=None)

# Which arguments are the model's. LangChain takes as long to work that out as the guard takes for all the rest.
_kept: dict[tuple[Any, ...], tuple[str, ...]] = {}
_MOST_SHAPES: Final = 512


def patch(module: ModuleType) -> None:
    base: Any = module
    tool = base.BaseTool
    format_output = base._format_output
    run = tool.run
    arun = tool.arun
    tooling.require(tool, "_filter_injected_args", "_injected_args_keys", "_to_args_and_kwargs")
    tooling.require(base, "_get_runnable_config_param")

    @wraps(run)
    def guarded_run(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        invoke = partial(run, self, tool_input, *args, **kwargs)
        if (use := tooling.read(_Use, base, invoke)) is None:
            return invoke()
        with use:
            return tooling.guarded(use)

    @wraps(arun)
    async def guarded_arun(self: Any, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        invoke = partial(arun, self, tool_input, *args, **kwargs)
        if (use := tooling.read(_Use, base, invoke)) is None:
            return await invoke()
        with use:
            return await tooling.guarded_async(use)

    @wraps(format_output)
    def noted(content: Any, artifact: Any, tool_call_id: str | None, name: str, status: str) -> Any:
        if (returned := _returned.get()) is not None:
            returned[:] = content, status
        return format_output(content, artifact, tool_call_id, name, status)

    tool.run = guarded_run
    tool.arun = guarded_arun
    base._format_output = noted


class _Use(tooling.FrameworkToolCall):
    def __init__(self, base: Any, invoke: partial[Any]) -> None:
        tool, given = invoke.args[:2]
        self._base = base
        self._tool = tool
        self._given = given
        self._invoke = invoke
        self._returned: list[Any] = []
        self.name = tool.name
        self.id = invoke.keywords.get("tool_call_id")
        self.function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
        if isinstance(given, dict):
            self.arguments = _from_model(tool, given)
        else:
            self.arguments = {next(iter(tool.args), "input"): given}

    def __enter__(self) -> "_Use":
        self._outer = _returned.get()
        _returned.set(self._returned)
        return self

    def __exit__(self, *error: object) -> None:
        _returned.set(self._outer)

    def invoke(self) -> Any:
        return self._invoke()

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """As the tool would get them; but what LangChain injects, only if the fallback asks for it."""
        args, kwargs = self._tool._to_args_and_kwargs(self._given, self.id)
        own = self._tool._filter_injected_args(kwargs)
        wanted = inspect.signature(fallback).parameters
        kwargs = {key: value for key, value in kwargs.items() if key in own or key in wanted}
        if name := self._base._get_runnable_config_param(fallback):
            kwargs[name] = self._invoke.keywords.get("config")
        return args, kwargs

    def output(self, result: Any) -> Any:
        paired = self._tool.response_format == "content_and_artifact" and type(result) is tuple and len(result) == 2
        content, artifact = result if paired else (result, None)
        return self._base._format_output(content, artifact, self.id, self.name, "success")

    def refused(self, error: ReknitError) -> Any:
        if self.id is None and not asked_for(self.name):
            raise error  # the caller is code, which would take the message for a result
        return self._base._format_output(tooling.told(error), None, self.id, self.name, "error")

    def end(self, call: ToolCall, output: Any) -> None:
        result, status = self._returned or (output, None)
        if not isinstance(result, str):
            try:
                call.news = _without_ids(result)
            except Exception as error:
                call.guard.fault(f"reading the result of {self.name}", error)
        if status == "error" or (_is_message(result) and getattr(result, "status", None) == "error"):
            tooling.end_failed(call, result)
        else:
            call.end(result)


def _from_model(tool: Any, given: dict[str, Any]) -> Mapping[str, Any]:
    """Without the state and the runtime, which LangGraph injects and which differ at every call."""
    schema = tool.args_schema if isinstance(tool.args_schema, type) else None
    shape = (type(tool), schema, tool._injected_args_keys, *given)
    if (kept := _kept.get(shape)) is None:
        if len(_kept) >= _MOST_SHAPES:
            _kept.clear()
        kept = _kept[shape] = tuple(tool._filter_injected_args(given))
    return {name: given[name] for name in kept}


def _is_message(value: Any) -> bool:
    return hasattr(value, "tool_call_id") and hasattr(value, "content")


def _without_ids(value: Any, depth: int = 3) -> Any:
    """LangChain gives each message and content block a new id, which would make every result look new."""
    if _is_message(value):
        return _without_ids(value.content, depth)
    if is_dataclass(value) and type(value).__name__ == "Command":
        command: Any = value
        return [_without_ids(command.update, depth), repr(command.goto)]
    if depth and type(value) is list and len(value) <= 32:
        return [_without_ids(item, depth - 1) for item in value]
    if depth and type(value) is dict and "messages" in value:
        return {**value, "messages": _without_ids(value["messages"], depth - 1)}
    if type(value) is dict and str(value.get("id")).startswith("lc_"):
        return {**value, "id": None}
    return value
