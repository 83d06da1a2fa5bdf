"""What one service has shown of its models, tools, prompts and knobs."""

from collections.abc import Mapping
from typing import Final

import msgspec

from reknit.config.mistakes import near_miss
from reknit.cures.base import NamedThing, NameKind
from reknit.evidence.attributes import label
from reknit.protocol import names
from reknit.protocol.records import Scope, Span

MAX_NAMES: Final = 300  # of each kind; a prompt's versions are a kind of their own
_REFRESH: Final = 3600.0  # seconds by which a name's time may be behind, so that a busy name is not stored each turn
_MOST_LISTED: Final = 5

KnobValue = bool | int | float | str


class Sighting(msgspec.Struct):
    """When a name was first and last shown. `last` may be an hour behind."""

    first: float
    last: float
    value: KnobValue | None = None  # a knob's, at `last`


class Inventory(msgspec.Struct):
    """The names that one service has shown. Unlike its baseline, it goes on learning during an incident."""

    scope: Scope
    since: float
    sightings: dict[NameKind, dict[str, Sighting]] = {}
    incomplete: set[NameKind] = set()  # the kinds of which some names gave way to newer ones

    def add(self, span: Span, now: float) -> bool:
        """Note the names in a span. True if the record has changed."""
        attributes = span.attributes
        kind = attributes.get(names.KIND)
        if kind == names.TOOL_CALL:
            return self._note("tool", attributes.get(names.TOOL), now)
        if kind == names.MODEL_CALL:
            asked = attributes.get(names.MODEL)
            sent = attributes.get(names.REQUEST_MODEL, asked)
            changed = self._note("model", asked, now)
            return (sent != asked and not span.error and self._note("replacement", sent, now)) or changed
        changed = False
        for key in attributes if kind == names.RUN else ():
            if key.startswith(names.PROMPT_PREFIX):
                prompt = label(key.removeprefix(names.PROMPT_PREFIX))
                changed |= self._note("prompt", prompt, now)
                changed |= self._note("version", _version_key(prompt, label(attributes[key])), now)
            elif key.startswith(names.KNOB_PREFIX):
                knob = key.removeprefix(names.KNOB_PREFIX)
                changed |= self._note("knob", knob, now, knob_in(attributes, knob))
        return changed

    def names(self, kind: NameKind) -> list[str]:
        """The names of one kind, in the order of their first showing."""
        return list(self.sightings.get(kind, ()))

    def versions(self, prompt: str) -> dict[str, Sighting]:
        """A prompt's versions, in the order of their first showing."""
        prefix = _version_key(label(prompt), "")
        versions = self.sightings.get("version", {})
        return {key.removeprefix(prefix): seen for key, seen in versions.items() if key.startswith(prefix)}

    def knob_value(self, knob: str) -> KnobValue | None:
        """A value that a knob had lately, which gives its type; None if it is unknown, or of no plain type."""
        seen = self.sightings.get("knob", {}).get(label(knob))
        return seen.value if seen else None

    def shown_like(self, thing: NamedThing) -> list[str]:
        """The names among which this one must be."""
        if thing.kind == "version":
            return list(self.versions(thing.prompt))
        if thing.kind == "replacement":
            return [*self.names("model"), *self.names("replacement")]
        return self.names(thing.kind)

    def lacks(self, thing: NamedThing) -> bool:
        """Whether the service has certainly never shown this. Where names gave way, that is not known."""
        return thing.kind not in self.incomplete and label(thing.name) not in self.shown_like(thing)

    def complaint(self, thing: NamedThing) -> str | None:
        """A sentence with the near miss, if the service has never shown this."""
        if not self.lacks(thing):
            return None
        return f"{self.scope} has never shown {describe(thing)}; {hint(thing, self.shown_like(thing))}"

    def _note(self, kind: NameKind, name: object, now: float, value: object = None) -> bool:
        if name is None:
            return False
        table = self.sightings.setdefault(kind, {})
        key = str(name) if kind == "version" else label(name)
        seen = table.get(key)
        if seen is not None and now < seen.last + _REFRESH:
            return False
        if seen is None and len(table) >= MAX_NAMES:
            self.incomplete.add(kind)
            for stale in _least_used(table):
                del table[stale]
        table[key] = Sighting(seen.first if seen else now, now, _storable(value))
        return True


def describe(thing: NamedThing) -> str:
    """A name in words, such as `the tool 'search'`."""
    if thing.kind == "version":
        return f"the version {thing.name!r} of the prompt {thing.prompt!r}"
    return f"the {'model' if thing.kind == 'replacement' else thing.kind} {thing.name!r}"


def hint(thing: NamedThing, shown: list[str]) -> str:
    """The end of a complaint: the near miss, or else what was shown."""
    extended = (name for name in shown if name and (name in thing.name or thing.name in name))
    if meant := near_miss(thing.name, shown) or max(extended, key=len, default=None):
        return f"did you mean {meant!r}?"
    if not shown:
        return f"no {thing.kind} was seen."
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return f"seen were {', '.join(map(repr, shown[:_MOST_LISTED]))}{more}."


def _version_key(prompt: str, version: str) -> str:
    return f"{prompt}\n{version}"


def _least_used(table: dict[str, Sighting]) -> list[str]:
    """A tenth of the names. Those that never came back go first, so that made-up names push out no lasting one."""
    ranked = sorted(table, key=lambda name: (table[name].last > table[name].first, table[name].last))
    return ranked[: len(ranked) // 10]


def knob_in(attributes: Mapping[str, object], knob: str) -> object:
    """The value that a run's attributes give a knob, in the type that it has in the code."""
    value = attributes.get(names.KNOB_PREFIX + knob)
    if type(value) is int and abs(value) < 2**63 and names.WHOLE_FLOAT_PREFIX + knob in attributes:
        return float(value)
    return value


def _storable(value: object) -> KnobValue | None:
    if isinstance(value, str):
        return label(value)
    return value if isinstance(value, int | float) and abs(value) < 2**63 else None
