"""A service's changes in words."""

from collections.abc import Iterable, Sequence
from typing import Final

from reknit.store.changes import Change, ChangeKind

THINGS: Final[dict[ChangeKind, str]] = {
    "release": "the release",
    "prompt": "the prompt",
    "system_prompt": "the system prompt",
    "tools": "the tools' definitions",
    "settings": "the sampling settings",
    "model": "the model",
    "knob": "the knob",
    "answering_model": "the answering model",
}
_FINGERPRINTED: Final = ("system_prompt", "tools", "settings")
_LONGEST_TITLE: Final = 36


def title(changes: Sequence[Change]) -> str:
    """Changes that share a mark on a chart, in the few words that fit there. A release comes first."""
    ordered = sorted(changes, key=lambda change: change.kind != "release")
    first, *others = dict.fromkeys(map(_label, ordered))
    words = f"{first} and {len(others)} more" if others[1:] else ", ".join([first, *others])
    words = words[0].upper() + words[1:]
    return words if len(words) <= _LONGEST_TITLE else f"{words[: _LONGEST_TITLE - 1]}…"


def _label(change: Change) -> str:
    return f"release {change.after}" if change.kind == "release" else f"new {THINGS[change.kind].removeprefix('the ')}"


def describe_change(change: Change) -> str:
    """One change as a sentence."""
    clause = describe_together([change])
    return f"{clause[0].upper()}{clause[1:]}."


def describe_together(changes: Sequence[Change]) -> str:
    """Changes that came at one time as a clause, such as "release 1.8 changed the system prompt"."""
    if any(change.kind == "prompt" for change in changes):  # its name says more than its fingerprint
        changes = [change for change in changes if change.kind != "system_prompt"]
    parts = [change for change in changes if change.kind != "release"]
    by_release: dict[str, list[Change]] = {}
    for change in parts:
        if change.release:
            by_release.setdefault(change.release, []).append(change)
    clauses = [
        *(_release_alone(one) for one in changes if one.kind == "release" and one.after not in by_release),
        *(f"release {release} {_joined(map(_by_release, own))}" for release, own in by_release.items()),
        *(_by_itself(one) for one in parts if not one.release),
    ]
    return _joined(clauses)


def _joined(clauses: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(clauses))


def _release_alone(change: Change) -> str:
    if change.is_rollback:
        return f"the service went back to release {change.after}"
    return f"release {change.after} went out"


def _by_release(change: Change) -> str:
    if change.kind == "model" and change.before is None:
        return f"started calling {change.after}"
    return f"changed {_thing(change)}{_versions(change)}"


def _by_itself(change: Change) -> str:
    if change.kind == "model" and change.before is None:
        return f"runs started calling {change.after}"
    if change.kind == "answering_model":
        instead = f" instead of {change.before}" if change.before else ""
        return f"the provider started answering {change.subject} with {change.after}{instead}"
    return f"{_thing(change)} changed{_versions(change)}"


def _thing(change: Change) -> str:
    thing = THINGS[change.kind]
    if change.kind in ("prompt", "knob"):
        return f"{thing} {change.subject}"
    return f'{thing} of "{change.subject}"' if change.subject else thing


def _versions(change: Change) -> str:
    if change.kind in _FINGERPRINTED:
        return " back" if change.is_rollback else ""
    if change.is_rollback:
        return f" back to {change.after}"
    return f" from {change.before} to {change.after}" if change.before else f" to {change.after}"
