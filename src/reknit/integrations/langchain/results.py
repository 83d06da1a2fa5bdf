"""Record what a LangChain tool gave, for the patch and the middleware alike."""

from dataclasses import is_dataclass
from typing import Any

from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls


def end_call(call: ToolCall, result: Any, status: str | None = None) -> None:
    """End a call with its result, which may be a message that says that the tool failed."""
    if not isinstance(result, str):
        try:
            call.news = _without_ids(result)
        except Exception as error:
            call.guard.fault(f"reading the result of {call.name}", error)
        if _is_message(result) and getattr(result, "status", None) == "error":
            status = "error"
    if status == "error":
        tool_calls.end_failed(call, result)
    else:
        call.end(result)


def content_and_artifact(tool: Any, result: Any) -> tuple[Any, Any]:
    """Split a result as the tool's `response_format` says."""
    if tool.response_format == "content_and_artifact" and type(result) is tuple and len(result) == 2:
        return result
    return result, None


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
