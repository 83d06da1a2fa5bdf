"""A loop is repetition that brings no new information. The live guard and `reknit scan` share this rule."""

import re
from collections.abc import Hashable, Mapping
from typing import Any, Final, Literal, NamedTuple

import msgspec

Action = Literal["nudge", "block", "stop"]

# A run's staleness grows with each call whose result it has seen before, and is cleared by any new result.
_REPEAT: Final = 3  # the same call gave the same result
_VARIATION: Final = 1  # other arguments gave the same result, which a search that finds nothing also does
_NUDGE_AT: Final = 4 * _REPEAT
_BLOCK_AT: Final = 7 * _REPEAT
_BLOCKS_BEFORE_STOP: Final = 3
_MEMORY: Final = 2048  # calls

# An argument that names what the call acts on. Doing the same to something else is progress, whatever the result.
_SUBJECT: Final = re.compile(
    r"(?:^|_)(?i:id|uuid|path|file|filename|url|uri|key|name|email|to|recipient|sku|user|record|row|item)s?$|[a-z]Ids?$"
)
_BOOKKEEPING: Final = re.compile(r"(?i)(request|call|trace|correlation|idempotency|attempt)_?(id|key)$")


class Call(NamedTuple):
    """Fingerprints, so that no argument or result is kept."""

    tool: str
    arguments: Hashable
    subject: Hashable


def _as_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError


_encode = msgspec.json.Encoder(enc_hook=_as_json, order="deterministic").encode
_names_subject: dict[str, bool] = {}


def _fingerprint(value: Any) -> Hashable | None:
    try:
        return hash(value if isinstance(value, str) else _encode(value))
    except Exception:  # an object that is not data, such as a connection
        return None


def identify(tool: str, arguments: Mapping[str, Any]) -> Call:
    everything, subject = 0, 0
    for name, value in arguments.items():
        part = hash((name, _fingerprint(value) or id(value)))
        everything ^= part
        if (names := _names_subject.get(name)) is None:
            if len(_names_subject) > _MEMORY:
                _names_subject.clear()
            names = _names_subject[name] = bool(_SUBJECT.search(name)) and not _BOOKKEEPING.search(name)
        if names:
            subject ^= part
    return Call(tool, everything, subject)


class Loops:
    """One run's tool calls. Ask `before` each, and tell `after` each that ran; leave out declared pollers."""

    __slots__ = ("_blocks", "_nudged", "_seen", "_stale", "_staleness", "looped")

    def __init__(self) -> None:
        self.looped = False  # it went on past a nudge
        self._seen: dict[Hashable, None] = {}
        self._stale: set[Hashable] = set()  # what has been repeated since the last new result
        self._staleness = self._blocks = 0
        self._nudged = False

    def before(self, call: Call) -> Literal["block", "stop"] | None:
        """A call that the run has not been repeating always goes ahead, since it may be the way out."""
        if self._staleness < _BLOCK_AT or not (call in self._stale or (call.tool, call.subject) in self._stale):
            return None
        self.looped = True
        self._blocks += 1
        return "stop" if self._blocks > _BLOCKS_BEFORE_STOP else "block"

    def after(self, call: Call, result: Any) -> Literal["nudge"] | None:
        """For a call that raised, the result is the error's text."""
        outcome = _fingerprint(result)
        exact, similar = hash((call, outcome)), hash((call.tool, call.subject, outcome, None))
        if outcome is None or similar not in self._seen:
            self._staleness = self._blocks = 0
            self._nudged = False
            self._stale.clear()
        elif exact in self._seen:
            self._staleness += _REPEAT
            self._stale.add(call)
        else:
            self._staleness += _VARIATION
            self._stale.add((call.tool, call.subject))
        if len(self._seen) > 2 * _MEMORY:
            self._seen = dict.fromkeys(list(self._seen)[-_MEMORY:])
        self._seen[exact] = self._seen[similar] = None

        if self._nudged:
            self.looped = True
        elif self._staleness >= _NUDGE_AT:
            self._nudged = True
            return "nudge"
        return None
