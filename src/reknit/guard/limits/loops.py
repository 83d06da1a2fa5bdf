"""A loop is repetition that brings no new information. The live guard and `reknit scan` share this rule."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

import msgspec

from reknit.guard.large_values import is_large, sample
from reknit.guard.signs.results import is_error

Action = Literal["nudge", "block", "stop"]

# A run's staleness grows with each call whose result it has seen before, and is cleared by any new result.
_REPEAT: Final = 3  # the same call gave the same result
_VARIATION: Final = 1  # a call with the same gist gave the same result, as a short search that finds nothing also does
_REWORDING: Final = -1  # a write in other words gave the same result: it may be progress, but must not hide a loop
_NUDGE_AT: Final = 4 * _REPEAT
_BLOCK_AT: Final = 7 * _REPEAT
_BLOCKS_BEFORE_STOP: Final = 3
_MEMORY: Final = 2048  # calls

# An argument that names what the call acts on. Doing the same to something else is progress, whatever the result.
_SUBJECT: Final = (
    r"(^|_)(id|uuid|path|file|filename|url|uri|key|name|email|phone|to|recipient|sku"
    r"|filepath|dir|directory|folder|module|target|doc|document|table|host"
    r"|user|customer|account|order|ticket|issue|invoice|product|record|row|item)(s|_number|_num|_no)?$"
)
_BOOKKEEPING: Final = (
    r"(request|call|trace|correlation|idempotency|attempt)_?(id|key)$"
    r"|^(nonce|thought|reason|reasoning|rationale|explanation|justification)$"
)
# What is new in an error each time that it is the same error: ids, addresses, times and counts of attempts.
_INCIDENTAL: Final = (
    rb"[0-9a-fA-F]{8}-[0-9a-fA-F-]{27}|\d{4}-\d\d-\d\d(?:[T ][\d:.,]+)?|\d\d?:\d\d:\d\d[.\d]*"
    rb"|\b\d[\d.]* ?(?:m?s|sec\w*)\b|\b(?i:attempt|retry|try|pid|port|id)\W{1,4}\w+|\b(?=[A-Za-z_]*\d)\w{6,}"
)
_ERROR_ENDS: Final = 1024  # bytes at each end of an error, where those are looked for


class Failure(NamedTuple):
    """A hash that stands for an error, whatever id or time it carries."""

    digest: int


_COMPARABLE: Final = (str, Failure)  # without being encoded


class CallFingerprint(NamedTuple):
    """Hashes that stand for a tool call, so that no argument is kept."""

    exact: int
    gist: int  # the same for calls that differ only cosmetically
    aim: int  # the same for calls of one tool on one subject


def _as_json(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError


_encode = msgspec.json.Encoder(enc_hook=_as_json, order="deterministic").encode


def _written(value: Any, identity: int | None = None) -> bytes | None:
    try:
        if is_large(value):
            value = sample(value), identity
        return _encode(value)
    except Exception:  # an object that is not data, such as a connection
        return None


@lru_cache(maxsize=1024)
def _role(name: str) -> Literal["subject", "bookkeeping", "other"]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    if re.search(_BOOKKEEPING, name):
        return "bookkeeping"
    return "subject" if re.search(_SUBJECT, name) else "other"


def identify(tool: str, arguments: Mapping[str, Any], *, read_only: bool = False) -> CallFingerprint:
    """A call's fingerprint. Rewording a read is cosmetic, but a write with other words is another write."""
    exact = hash(tool)
    gist = exact
    aim = exact
    for name, value in arguments.items():
        # Two large values may differ only outside their samples, so each stands only for itself.
        written = _written(value, id(value)) or b"<%x>" % id(value)
        part = hash((name, written))
        exact ^= part
        role = _role(name)
        if role == "subject":
            gist ^= part
            aim ^= part
        elif role == "other" and not read_only:
            gist ^= hash((name, written.translate(None, b"0123456789.")))
    return tuple.__new__(CallFingerprint, (exact, gist, aim))  # its own constructor is Python, and slow


def failure(said: Any) -> Failure:
    """What stands for an error's text, or for a result that says that its call failed."""
    written = _written(said) or repr(said).encode(errors="replace")
    rest = written[_ERROR_ENDS:]
    start = re.sub(_INCIDENTAL, b"", written[:_ERROR_ENDS])
    end = re.sub(_INCIDENTAL, b"", rest[-_ERROR_ENDS:])
    return Failure(hash((start, rest[:-_ERROR_ENDS], end)))


class Loops:
    """One run's tool calls. Ask `before` each, and tell `after` each that ran; leave out declared pollers."""

    __slots__ = ("_blocks", "_nudged", "_repeated", "_seen", "_staleness", "_varied", "looped")

    def __init__(self) -> None:
        self.looped = False  # it went on past a nudge
        self._seen: dict[int, None] = {}
        # Since the last new result: the calls that were repeated, and the gists that were varied.
        self._repeated: set[int] = set()
        self._varied: set[int] = set()
        self._staleness = 0
        self._blocks = 0
        self._nudged = False

    def before(self, call: CallFingerprint) -> Literal["block", "stop"] | None:
        """What to do about a call. One that the run has not been repeating goes ahead: it may be the way out."""
        if self._staleness < _BLOCK_AT:
            return None
        if call.exact not in self._repeated and self._varied.isdisjoint((call.gist, call.aim)):
            return None
        self.looped = True
        self._blocks += 1
        return "stop" if self._blocks > _BLOCKS_BEFORE_STOP else "block"

    def after(self, call: CallFingerprint, result: Any) -> Literal["nudge"] | None:
        """Note a call's result, or its `failure`, and say whether to nudge the model."""
        if isinstance(result, Failure):  # it wrote nothing, so any rewording of it is cosmetic
            call = call._replace(gist=call.aim)
        outcome = result if isinstance(result, _COMPARABLE) else _written(result)
        exact = hash((call.exact, outcome, 0))
        similar = hash((call.gist, outcome, 1))
        related = hash((call.aim, outcome, 2))
        stale = similar in self._seen
        if outcome is None or related not in self._seen:
            if self._repeated or self._varied:  # or else there is nothing to clear
                self._staleness = 0
                self._blocks = 0
                self._nudged = False
                self._repeated.clear()
                self._varied.clear()
        elif not stale:
            self._staleness = max(self._staleness + _REWORDING, 0)
        elif exact in self._seen:
            self._staleness += _REPEAT
            self._repeated.add(call.exact)
        else:
            self._staleness += _VARIATION
            self._varied.add(call.gist)
        if len(self._seen) > 6 * _MEMORY:
            self._seen = dict.fromkeys(list(self._seen)[-3 * _MEMORY :])
        self._seen[exact] = self._seen[similar] = self._seen[related] = None

        if self._staleness < _NUDGE_AT:
            return None
        if self._nudged:
            self.looped |= stale
            return None
        self._nudged = True
        return "nudge"


def replay(calls: Iterable[tuple[str, Mapping[str, Any], Any]]) -> Iterator[tuple[int, Action]]:
    """What the guard would have done to a recorded run of (tool, arguments, result), and at which call, from 1."""
    loops = Loops()
    for step, (tool, arguments, result) in enumerate(calls, 1):
        call = identify(tool, arguments)
        said = failure(result) if not isinstance(result, Failure) and is_error(result) else result
        if action := loops.before(call) or loops.after(call, said):
            yield step, action
        if action == "stop":
            return
