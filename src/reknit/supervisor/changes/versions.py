"""The versions that a run used: its release, prompts, tools, settings, knobs and models."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from reknit.evidence.attributes import label
from reknit.protocol import names, signs
from reknit.store.changes import Change, ChangeKind
from reknit.supervisor.detection.profile import CallSetup
from reknit.supervisor.detection.runs import ObservedRun

FINGERPRINTED: Final = ("system_prompt", "tools", "settings")
_ATTRIBUTES: Final[dict[ChangeKind, str]] = {
    "release": names.VERSION,
    "prompt": names.PROMPT_PREFIX,
    "knob": names.KNOB_PREFIX,
    "system_prompt": signs.SYSTEM_FINGERPRINT,
    "tools": signs.TOOLS_FINGERPRINT,
    "settings": signs.SETTINGS_FINGERPRINT,
    "model": names.REQUEST_MODEL,
    "answering_model": names.RESPONSE_MODEL,
}
_MAX_NAMED: Final = 20  # prompts and knobs of one run


class UsedVersion(NamedTuple):
    """One version that a run used."""

    kind: ChangeKind
    subject: str
    value: str
    is_provisional: bool = False  # a fingerprint that its process may still revise


def attribute_of(one: UsedVersion | Change) -> str:
    """The attribute that holds such versions."""
    return _ATTRIBUTES[one.kind] + (one.subject if one.kind in ("prompt", "knob") else "")


def release_of(run: ObservedRun) -> str | None:
    """A run's release, which its calls tell before it ends."""
    return run.closing.version if run.closing else run.profile.release


def versions_of(run: ObservedRun, *, before_error: bool = False) -> set[UsedVersion]:
    """What a run used. With `before_error`, without the calls that followed a failure, which may be its effects."""
    found = set(_named(run))
    if release := release_of(run):
        found.add(UsedVersion("release", "", release))
    for usage in run.profile.of_kind(names.MODEL_CALL):
        if not (before_error and usage.after_error):
            found.update(version for version in _of_call(usage.setup) if version.value)
    return found


def uses(run: ObservedRun, change: Change, value: str) -> bool:
    """Whether a run used this version of the thing that changed."""
    wanted = (change.kind, change.subject, value)
    return any(version[:3] == wanted for version in versions_of(run))


def _named(run: ObservedRun) -> Iterator[UsedVersion]:
    keys = [key for key in run.attributes if key.startswith((names.PROMPT_PREFIX, names.KNOB_PREFIX))]
    for key in keys[:_MAX_NAMED]:
        kind: ChangeKind = "prompt" if key.startswith(names.PROMPT_PREFIX) else "knob"
        yield UsedVersion(kind, label(key.removeprefix(_ATTRIBUTES[kind])), label(run.attributes[key]))


def _of_call(setup: CallSetup) -> Iterator[UsedVersion]:
    yield UsedVersion("system_prompt", setup.agent, setup.system or setup.provisional_system, not setup.system)
    yield UsedVersion("tools", setup.agent, setup.tools)
    yield UsedVersion("settings", setup.agent, setup.settings)
    if not setup.is_backup:
        yield UsedVersion("model", setup.agent, setup.target)
    if not setup.is_backup and setup.sent_to == setup.target:
        yield UsedVersion("answering_model", setup.target, setup.answered_by)
