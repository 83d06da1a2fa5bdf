"""The fingerprints and the sizes of a prompt's parts. They are worked out after the call, off the caller's thread."""

import os
from collections import Counter
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Final

import msgspec

from reknit.formats import Body, WireFormat
from reknit.formats.members import plain
from reknit.guard.signs.templates import Caller, Clauses, Templates
from reknit.protocol import signs
from reknit.protocol.tokens import find_token

KEY_VARIABLE: Final = "REKNIT_FINGERPRINT_KEY"
_MOST_TOOLS_NAMED: Final = 8
_LONGEST_NAME: Final = 64


def _as_json(value: Any) -> Any:
    return plain(value) if hasattr(value, "model_dump") else type(value).__name__  # a repr may hold an address


_encode = msgspec.json.Encoder(enc_hook=_as_json, order="sorted").encode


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

    def of(self, format: WireFormat, body: Body, caller: Caller) -> dict[str, str]:
        """The fingerprints of a request, as attributes."""
        found = {signs.SETTINGS_FINGERPRINT: self._digest(_encode(format.settings(body)))}
        if tools := format.tool_definitions(body):
            found[signs.TOOLS_FINGERPRINT] = self._digest(b"".join(sorted(map(_encode, tools))))
        if system := format.system_prompt(body):
            caller = caller._replace(agent=(caller.agent, found.get(signs.TOOLS_FINGERPRINT)))
            template, settled = self._templates.of(system, caller)
            found[signs.SYSTEM_FINGERPRINT if settled else signs.PROVISIONAL_FINGERPRINT] = self._of_template(template)
        return found

    def _of_clauses(self, clauses: Clauses) -> str:
        return self._digest("\n".join(sorted(clauses)).encode(errors="replace"))

    def _digest(self, content: bytes) -> str:
        return f"{self._key_id}-{blake2b(content, key=self._key, digest_size=6).hexdigest()}"


def sizes(format: WireFormat, body: Body) -> dict[str, Any]:
    """The estimated tokens in each part of a prompt, as attributes."""
    messages = [message for message in format.messages(body) if format.speaker(message) != "system"]
    by_tool: Counter[str] = Counter()
    for tool, result in format.tool_results(messages):
        by_tool[tool] += format.tokens_in(result)
    found: dict[str, Any] = {
        signs.SYSTEM_TOKENS: format.tokens_in(format.system_prompt(body)),
        signs.TOOLS_TOKENS: format.tokens_in(format.tool_definitions(body)),
        signs.HISTORY_TOKENS: format.tokens_in(messages) - by_tool.total(),
        signs.RESULTS_TOKENS: by_tool.total(),
    }
    if by_tool:
        largest = by_tool.most_common(_MOST_TOOLS_NAMED)
        named = ",".join(f"{tool[:_LONGEST_NAME]}={tokens}" for tool, tokens in largest)
        found[signs.RESULTS_BY_TOOL] = named.encode(errors="replace").decode()
    return found
