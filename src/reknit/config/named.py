"""Every model, tool, prompt and knob that a configuration names, with where it does so."""

from collections.abc import Iterator
from typing import Final

from reknit.config.failures import Failure
from reknit.config.mistakes import Path
from reknit.config.model import Config, Service
from reknit.cures.base import NamedThing, NameKind
from reknit.protocol import names

_KIND_OF_ATTRIBUTE: Final[dict[str, NameKind]] = {names.TOOL: "tool", names.MODEL: "model"}
_KIND_OF_PREFIX: Final[dict[str, NameKind]] = {names.PROMPT_PREFIX: "prompt", names.KNOB_PREFIX: "knob"}


def named_in(section: Config | Service) -> Iterator[tuple[Path, NamedThing]]:
    """What the top level, or one entry of `services`, names by itself."""
    for tool in section.protect:
        yield ("protect",), NamedThing("tool", tool)
    for mode, failure in section.failures.items():
        if failure.enabled:
            yield from ((("failures", mode, *path), thing) for path, thing in _named_in_failure(failure))
    gateway = section.gateway
    for tool in gateway.tools:
        yield ("gateway", "tools"), NamedThing("tool", tool)
    for model, backup in gateway.failover.items():
        yield ("gateway", "failover"), NamedThing("model", model)
        if isinstance(backup, str):  # another provider names its models as it likes
            yield ("gateway", "failover"), NamedThing("replacement", backup, replaces=model)
    for key in ("budget", "session_budget", "daily_budget"):
        budget = getattr(gateway, key)
        for model, cheaper in budget.cheaper.items() if budget else ():
            yield ("gateway", key, "cheaper"), NamedThing("model", model)
            yield ("gateway", key, "cheaper"), NamedThing("replacement", cheaper, replaces=model)


def _named_in_failure(failure: Failure) -> Iterator[tuple[Path, NamedThing]]:
    for index, entry in enumerate(failure.cures):
        for thing in entry.cure.things_named(entry.options.params()):
            yield ("cures", index, entry.name), thing
    for part, conditions in (("events", failure.events), ("bad", failure.bad)):
        for key, condition in (conditions or {}).items():
            if key in _KIND_OF_ATTRIBUTE and isinstance(condition.equals, str):
                yield (part,), NamedThing(_KIND_OF_ATTRIBUTE[key], condition.equals)
            for prefix, kind in _KIND_OF_PREFIX.items():
                if key.startswith(prefix):
                    yield (part,), NamedThing(kind, key.removeprefix(prefix))
