"""The fingerprints and the sizes of a prompt's parts. They are worked out after the call, off the caller's thread."""

import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from hashlib import blake2b
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec

from reknit.formats import Body, WireFormat, segments
from reknit.formats.members import plain
from reknit.guard.signs.templates import Caller, Clauses, Templates
from reknit.protocol import signs
from reknit.protocol.tokens import find_token

KEY_VARIABLE: Final = "REKNIT_FINGERPRINT_KEY"
_MOST_TOOLS_NAMED: Final = 8
_LONGEST_NAME: Final = 64
_UNDECLARED: Final = "other"
_MOST_TOOL_SETS: Final = 32


def _as_json(value: Any) -> Any:
    return plain(value) if hasattr(value, "model_dump") else type(value).__name__  # a repr may hold an address


_encode = msgspec.json.Encoder(enc_hook=_as_json, order="sorted").encode
_encode_as_given = msgspec.json.Encoder(enc_hook=_as_json).encode


class _Tools(NamedTuple):
    written: bytes  # the same in whatever order they and their members were given
    tokens: int


_NO_TOOLS: Final = _Tools(b"", 0)
_tool_sets: dict[tuple[WireFormat, bytes], _Tools] = {}


def _read_tools(format: WireFormat, definitions: Sequence[Any]) -> _Tools:
    """An agent sends the same tools with every call, and it is quicker to recognise them than to read them."""
    if not definitions:
        return _NO_TOOLS
    key = (format, _encode_as_given(definitions))
    tools = _tool_sets.get(key)
    if tools is None:
        if len(_tool_sets) >= _MOST_TOOL_SETS:
            _tool_sets.clear()
        tools = _Tools(b"".join(sorted(map(_encode, definitions))), format.tokens_in(definitions))
        _tool_sets[key] = tools
    return tools


class PromptParts:
    """A request's body, with the parts that both its fingerprints and its sizes need."""

    def __init__(self, format: WireFormat, body: Body) -> None:
        self.format = format
        self.body = body
        self.system = format.system_prompt(body)
        self.tools = _read_tools(format, format.tool_definitions(body))


def snapshot(body: Body) -> Body:
    """A body that stays as it is when its caller goes on to add messages to the same list."""
    return {key: value.copy() if type(value) is list else value for key, value in body.items()}


def fingerprint_secret(service: str, url: str) -> str:
    """What keys a service's fingerprints: the variable, or else the token for the supervisor at this address."""
    secret = os.environ.get(KEY_VARIABLE, "").strip() or find_token("agent", url) or ""
    return f"{service}\n{secret}"


class Fingerprints:
    """Makes one guard's fingerprints. Without its secret, nobody can test a guess at a prompt against them."""

    def __init__(self, secret: str = "") -> None:
        self._key = blake2b(secret.encode(errors="replace"), digest_size=32).digest()
        self._key_id = blake2b(b"key", key=self._key, digest_size=2).hexdigest()
        self._templates = Templates()
        self._of_template = lru_cache(maxsize=32)(self._of_clauses)
        self._of_recurring = lru_cache(maxsize=32)(self._digest)

    def of(self, prompt: PromptParts, caller: Caller) -> dict[str, str]:
        """The fingerprints of a request, as attributes."""
        found = {signs.SETTINGS_FINGERPRINT: self._of_recurring(_encode(prompt.format.settings(prompt.body)))}
        if prompt.tools.written:
            found[signs.TOOLS_FINGERPRINT] = self._of_recurring(prompt.tools.written)
        if prompt.system:
            agent = (caller.agent, found.get(signs.TOOLS_FINGERPRINT))
            template, settled = self._templates.of(prompt.system, Caller(agent, caller.session, caller.run))
            found[signs.SYSTEM_FINGERPRINT if settled else signs.PROVISIONAL_FINGERPRINT] = self._of_template(template)
        return found

    def _of_clauses(self, clauses: Clauses) -> str:
        return self._digest("\n".join(sorted(clauses)).encode(errors="replace"))

    def _digest(self, content: bytes) -> str:
        return f"{self._key_id}-{blake2b(content, key=self._key, digest_size=6).hexdigest()}"


def sizes(prompt: PromptParts) -> dict[str, Any]:
    """The estimated tokens in each part of a prompt, as attributes."""
    format = prompt.format
    history = 0
    by_tool: dict[str, int] = {}
    for tokens, of_results in segments.measure(format, format.messages(prompt.body), _history_measure(format)):
        history += tokens
        for tool, of_tool in of_results.items():
            by_tool[tool] = by_tool.get(tool, 0) + of_tool
    results = sum(by_tool.values())
    found: dict[str, Any] = {
        signs.SYSTEM_TOKENS: format.tokens_in(prompt.system),
        signs.TOOLS_TOKENS: prompt.tools.tokens,
        signs.HISTORY_TOKENS: history - results,
        signs.RESULTS_TOKENS: results,
    }
    if by_tool:
        largest = sorted(_by_declared_tool(prompt, by_tool).items(), key=itemgetter(1), reverse=True)[
            :_MOST_TOOLS_NAMED
        ]
        named = ",".join(f"{tool[:_LONGEST_NAME]}={tokens}" for tool, tokens in largest)
        found[signs.RESULTS_BY_TOOL] = named.encode(errors="replace").decode()
    return found


@cache
def _history_measure(format: WireFormat) -> Callable[[list[Any]], tuple[int, dict[str, int]]]:
    return partial(_measure_history, format)


def _measure_history(format: WireFormat, messages: list[Any]) -> tuple[int, dict[str, int]]:
    """The tokens in all but the system's messages, and those of each tool's results among them."""
    messages = [message for message in messages if format.speaker(message) != "system"]
    by_tool: dict[str, int] = {}
    for tool, result in format.tool_results(messages):
        by_tool[tool] = by_tool.get(tool, 0) + format.tokens_in(result)
    return format.tokens_in(messages), by_tool


def _by_declared_tool(prompt: PromptParts, by_tool: dict[str, int]) -> dict[str, int]:
    """A name that the request does not declare was written by a model, and may hold a user's words."""
    declared: dict[str, int] = {}
    for tool, tokens in by_tool.items():
        name = tool if prompt.format.tool_schema(prompt.body, tool) else _UNDECLARED
        declared[name] = declared.get(name, 0) + tokens
    return declared
