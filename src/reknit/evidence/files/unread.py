"""Whether something that no reader understood holds calls or usage, so that a total without it would be wrong."""

import re
from collections.abc import Iterator
from typing import Any, Final

_KEY: Final = (
    r"(?:input|output|prompt|completion|total)[_. ]?tokens?(?:_?count)?|token_count\.\w+|tokens_sent|usage_?details"
    r"|tool_?calls|tool_?use|function_?call|span_?id|resource_?spans|scope_?spans"
)
_CALL_KEY: Final = re.compile(rf"(?:^|[._])(?:{_KEY})$", re.IGNORECASE)
_CALL_TEXT: Final = re.compile(rf"""(?:{_KEY})\\?["']\s*:|["']role["']\s*:\s*["']assistant""", re.IGNORECASE)
_SPAN_TEXT: Final = re.compile(
    r"""["'](?:start_?time\w*|resource_?spans|span_?context)\\?["']\s*:|\binstrumentation(?:Scope|Library): \{""",
    re.IGNORECASE,
)
_KINDS: Final = ("assistant", "ai", "gemini", "tool_use", "function_call", "tool_call")


def holds_calls(value: Any) -> bool:
    """Whether parsed JSON has, at any depth, a count of tokens, a tool call, a span or a model's message."""
    for node in _objects(value):
        if _is_reply(node) or any(member and _CALL_KEY.search(key) for key, member in node.items()):
            return True
    return False


def holds_replies(value: Any) -> bool:
    """Whether parsed JSON has a model's message at any depth."""
    return any(map(_is_reply, _objects(value)))


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    nodes = [value]
    for node in nodes:
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            yield node
            nodes += node.values()


def _is_reply(node: dict[str, Any]) -> bool:
    return node.get("role") in (*_KINDS, "model") or node.get("type") in _KINDS


def names_calls(text: str) -> bool:
    """The same of text that is not whole JSON."""
    return _CALL_TEXT.search(text) is not None


def heads_calls(cells: list[str]) -> bool:
    """Whether a table's row is a header with a column of tokens, tool calls or spans."""
    return len(cells) > 1 and any(len(cell) < 80 and _CALL_KEY.search(cell) for cell in cells)


def names_span(text: str) -> bool:
    """Whether text that a program printed has a span in it. It may print replies too, which its spans count."""
    return _SPAN_TEXT.search(text) is not None
