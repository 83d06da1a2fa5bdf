"""The Agents SDK's shell, patch, custom and computer tools, each of which has its own way to be run."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any, Final

from reknit.formats.members import plain, without
from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.openai_agents import PATCH

ReadArguments = Callable[..., Mapping[str, Any]]

_EDITS: Final = ("create_file", "update_file", "delete_file")


def patch(module: ModuleType) -> None:
    """Patch `agents.run_internal.tool_actions`."""
    actions = [  # all found before any is changed
        (module.ShellAction, "shell_tool", _gate_shell),
        (module.LocalShellAction, "local_shell_tool", _gate_local_shell),
        (module.CustomToolAction, "custom_tool", _gate_custom),
        (module.ApplyPatchAction, "apply_patch_tool", _gate_editor),
    ]
    computer = module.ComputerAction
    computer._execute_action_and_capture = staticmethod(
        _gated("computer", computer._execute_action_and_capture, _computer_arguments, _NativeCall)
    )
    for action, member, gate in actions:
        action.execute = staticmethod(_with_gated_tool(action.execute, member, gate))


class _NativeCall(tool_calls.FrameworkToolCall):
    def __init__(self, name: str, invoke: partial[Any], read: ReadArguments) -> None:
        self._invoke = invoke
        self.name = name
        self.function = invoke.func
        self.arguments = read(*invoke.args)

    async def invoke(self) -> Any:
        result = self._invoke()
        return await result if inspect.isawaitable(result) else result

    def refused(self, error: ReknitError) -> Any:
        raise error  # the SDK makes a failed result of it, where the tool's kind has those

    def end(self, call: ToolCall, output: Any) -> None:
        if getattr(output, "status", None) == "failed":
            tool_calls.end_failed(call, output)
        else:
            call.end(output)


class _LocalShellCall(_NativeCall):
    def refused(self, error: ReknitError) -> Any:
        return tool_calls.refusal_text(error)


def _gated(name: str, function: Callable[..., Any], read: ReadArguments, kind: type[_NativeCall]) -> Callable[..., Any]:
    async def call(*args: Any) -> Any:
        request = tool_calls.read(kind, name, partial(function, *args), read) if PATCH.enabled else None
        if request is not None:
            return await tool_calls.guarded_async(request)
        result = function(*args)
        return await result if inspect.isawaitable(result) else result

    return call


def _with_gated_tool(execute: Callable[..., Any], member: str, gate: Callable[[Any], None]) -> Callable[..., Any]:
    """The SDK runs a copy of the tool, so the gate comes after its own approval, and the user's tool stays as it is."""

    @wraps(execute)
    async def execute_gated(*, call: Any, **kwargs: Any) -> Any:
        if PATCH.active():
            tool = copy(getattr(call, member))
            gate(tool)
            call = copy(call)
            setattr(call, member, tool)
        return await execute(call=call, **kwargs)

    return execute_gated


def _gate_shell(tool: Any) -> None:
    if tool.executor is not None:  # or else it runs at the provider
        tool.executor = _gated(tool.name, tool.executor, _shell_arguments, _NativeCall)


def _gate_local_shell(tool: Any) -> None:
    tool.executor = _gated(tool.name, tool.executor, _local_shell_arguments, _LocalShellCall)


def _gate_custom(tool: Any) -> None:
    tool.on_invoke_tool = _gated(tool.name, tool.on_invoke_tool, lambda context, input: {"input": input}, _NativeCall)


def _gate_editor(tool: Any) -> None:
    edits = {name: getattr(tool.editor, name) for name in _EDITS if hasattr(tool.editor, name)}
    gated = {name: _gated(tool.name, edit, _edit_arguments, _NativeCall) for name, edit in edits.items()}
    tool.editor = SimpleNamespace(**gated)


def _shell_arguments(request: Any) -> Mapping[str, Any]:
    return {"commands": request.data.action.commands}


def _local_shell_arguments(request: Any) -> Mapping[str, Any]:
    return without(plain(request.data.action), "type")


def _edit_arguments(operation: Any) -> Mapping[str, Any]:
    given = {name: getattr(operation, name) for name in ("type", "path", "diff", "move_to")}
    return {name: value for name, value in given.items() if value is not None}


def _computer_arguments(computer: Any, call: Any) -> Mapping[str, Any]:
    return {"actions": [plain(action) for action in getattr(call, "actions", None) or [call.action]]}
