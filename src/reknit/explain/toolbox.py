"""What a tool is, and how one is called: its arguments checked, and its result masked and cut to size."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from reknit.evidence.protocol import EvidenceError
from reknit.explain.facts import DEFAULT_TOKENS, Fact, fit
from reknit.explain.masking import mask
from reknit.replies import ToolResult

NO_EXTRA: Final = 'This needs the models extra: in a clone of Reknit, run pip install ".[models]".'
_NOTE_TOKENS: Final = 20
Text = Annotated[str, Meta(max_length=500)]
Lines = Iterable[str | Fact]  # a plain line is worth less than the one before


class ToolError(Exception):
    """The call cannot be answered. The message is for whoever made it."""


class Arguments(Struct, forbid_unknown_fields=True, kw_only=True):
    """The arguments of a tool.

    A subclass's docstring is its tool's description, so it is short: each word is sent with every request.
    """


@dataclass(frozen=True, slots=True)
class Tool:
    """A read-only tool that a model may call."""

    name: str
    arguments: type[Arguments]
    read: Callable[[Any], Awaitable[Lines]]

    @property
    def description(self) -> str:
        """What a model is told of the tool."""
        return self.arguments.__doc__ or ""

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON schema of its arguments."""
        return schema_of(self.arguments)


def schema_of(shape: type[Struct]) -> dict[str, Any]:
    """A struct's JSON schema, cut to what a model needs to read."""
    found = msgspec.json.schema(shape)["$defs"][shape.__name__]
    # Bounds and defaults are applied here whether or not the model has read them.
    properties = {
        name: {key: value for key, value in one.items() if key in ("type", "enum", "items", "maxItems", "description")}
        for name, one in found["properties"].items()
    }
    return {"type": "object", "properties": properties, "required": found.get("required", [])}


class Toolbox:
    """The tools that may be called. What is not in it cannot be."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    def only(self, allowed: Iterable[str]) -> "Toolbox":
        """A toolbox of those of its tools that are named."""
        return Toolbox(self.tools[name] for name in allowed if name in self.tools)

    async def call(self, name: str, arguments: Mapping[str, Any] | str, budget: int = DEFAULT_TOKENS) -> ToolResult:
        """Call a tool by name. The result is masked, and fits the budget."""
        try:
            if (tool := self.tools.get(name)) is None:
                raise ToolError(f"There is no tool {name[:60]!r}; there is {', '.join(self.tools)}.")
            lines = await tool.read(_checked(arguments, tool))
        except (ToolError, EvidenceError) as error:
            return ToolResult(mask(str(error))[:500], failed=True)
        # In a thread, since the caller's loop may be serving agents.
        return ToolResult(await asyncio.to_thread(masked_text, lines, budget))


def _checked(arguments: Mapping[str, Any] | str, tool: Tool) -> Arguments:
    try:
        given = msgspec.json.decode(arguments or "{}", type=dict | None) if isinstance(arguments, str) else arguments
        given = {key: value for key, value in (given or {}).items() if value is not None}
        return msgspec.convert(given, tool.arguments, strict=False)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The arguments are wrong: {error}.") from None


def masked_text(lines: Lines, budget: int) -> str:
    """Lines as a model may see them. What does not fit is left out whole."""
    facts = [Fact("summary", -place, line) if isinstance(line, str) else line for place, line in enumerate(lines)]
    fitting = [Fact(one.topic, one.weight, mask(one.text)) for one in facts if len(one.text) <= 20 * budget]
    kept = [fact.text for fact in fit(fitting, budget - _NOTE_TOKENS)]
    left = len(facts) - len(kept)
    return "\n".join([*kept, f"({left} more did not fit.)"] if left else kept) or "Nothing was found."


def ids_in(text: str) -> list[str]:
    """The ids of incidents, runs, spans and traces in a text."""
    return list(dict.fromkeys(re.findall(r"\b(?:[0-9a-f]{32}|[0-9a-f]{16}|[0-9a-f]{8})\b", text.lower())))
