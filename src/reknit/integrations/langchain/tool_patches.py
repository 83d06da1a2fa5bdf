"""LangChain's tools, MCP's among them: every way of calling one ends in `BaseTool.run` or `arun`."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any, Final

from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall, adapted
from reknit.integrations import tool_calls
from reknit.integrations.langchain import PATCH, results
from reknit.integrations.langgraph.runs import asked_for
from reknit.integrations.patching import require

# Which arguments are the model's. LangChain takes as long to work that out as the guard takes for all the rest.
_model_arguments: dict[tuple[Any, ...], tuple[str, ...]] = {}
_MOST_SHAPES: Final = 512


def patch(module: ModuleType) -> None:
    """Patch `langchain_core.tools.base`."""
    base: Any = module
    tool = base.BaseTool
    format_output = base._format_output
    run = tool.run
    arun = tool.arun
    require(tool, "_filter_injected_args", "_injected_args_keys", "_to_args_and_kwargs")
    require(base, "_get_runnable_config_param")

    @wraps(run)
    def guarded_run(*args: Any, **kwargs: Any) -> Any:
        request = tool_calls.read(_BaseToolCall, base, run, args, kwargs) if PATCH.enabled else None
        return run(*args, **kwargs) if request is None else tool_calls.guarded(request)

    @wraps(arun)
    async def guarded_arun(*args: Any, **kwargs: Any) -> Any:
        request = tool_calls.read(_BaseToolCall, base, arun, args, kwargs) if PATCH.enabled else None
        return await (arun(*args, **kwargs) if request is None else tool_calls.guarded_async(request))

    @wraps(format_output)
    def format_and_record(content: Any, artifact: Any, tool_call_id: str | None, name: str, status: str) -> Any:
        under_way = adapted.get()
        if under_way is not None and under_way[1].name == name:
            under_way[1].returned = content, status
        return format_output(content, artifact, tool_call_id, name, status)

    for name in ("_handle_tool_error", "_handle_validation_error"):
        setattr(base, name, _noting_error(getattr(base, name)))
    tool.run = guarded_run
    tool.arun = guarded_arun
    base._format_output = format_and_record


def _noting_error(handle: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(handle)
    def note_and_handle(error: BaseException, *args: Any, **kwargs: Any) -> Any:
        tool_calls.note_raised(error)
        return handle(error, *args, **kwargs)

    return note_and_handle


class _BaseToolCall(tool_calls.FrameworkToolCall):
    def __init__(self, base: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tool = args[0]
        given = args[1] if len(args) > 1 else kwargs["tool_input"]
        self._base = base
        self._tool = tool
        self._given = given
        self._run = run
        self._args = args
        self._kwargs = kwargs
        self.name = tool.name
        self.id = kwargs.get("tool_call_id")
        self.function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
        if isinstance(given, dict):
            self.arguments = _from_model(tool, given)
        else:
            self.arguments = {next(iter(tool.args), "input"): given}

    def invoke(self) -> Any:
        return self._run(*self._args, **self._kwargs)

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """As the tool would get them; but what LangChain injects, only if the fallback asks for it."""
        args, kwargs = self._tool._to_args_and_kwargs(self._given, self.id)
        own = self._tool._filter_injected_args(kwargs)
        wanted = inspect.signature(fallback).parameters
        kwargs = {key: value for key, value in kwargs.items() if key in own or key in wanted}
        if name := self._base._get_runnable_config_param(fallback):
            kwargs[name] = self._kwargs.get("config")
        return args, kwargs

    def output(self, result: Any) -> Any:
        content, artifact = results.content_and_artifact(self._tool, result)
        return self._base._format_output(content, artifact, self.id, self.name, "success")

    def refused(self, error: ReknitError) -> Any:
        if self.id is None and not asked_for(self.name):
            raise error  # the caller is code, which would take the message for a result
        return self._base._format_output(tool_calls.refusal_text(error), None, self.id, self.name, "error")

    def end(self, call: ToolCall, output: Any) -> None:
        result, status = call.returned or (output, None)
        results.end_call(call, result, status)


def _from_model(tool: Any, given: dict[str, Any]) -> Mapping[str, Any]:
    """Without the state and the runtime, which LangGraph injects and which differ at every call."""
    schema = tool.args_schema if isinstance(tool.args_schema, type) else None
    shape = (type(tool), schema, tool._injected_args_keys, *given)
    kept = _model_arguments.get(shape)
    if kept is None:
        if len(_model_arguments) >= _MOST_SHAPES:
            _model_arguments.clear()
        kept = tuple(tool._filter_injected_args(given))
        _model_arguments[shape] = kept
    return given.copy() if len(kept) == len(given) else {name: given[name] for name in kept}
