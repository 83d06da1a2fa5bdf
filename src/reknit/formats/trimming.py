"""Make a prompt smaller, in any wire format, leaving a conversation that the provider still accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, Final

from reknit.formats.base import Body, Speaker, WireFormat

_GAP: Final = "\n[... trimmed to fit ...]\n"
_SHORTEST: Final = 32  # tokens; a text is never cut below this


@dataclass(slots=True)
class _Group:
    """Messages that stay or go together, such as a tool call and its results."""

    speaker: Speaker
    messages: list[Any]
    pinned: bool = False


def trim(format: WireFormat, body: Body, max_tokens: int) -> Body:
    """A copy that fits, or comes as near as the system prompt and tools allow; the same body if nothing can go."""
    before = format.prompt_tokens(body)
    if before <= max_tokens:
        return body
    messages = format.messages(body)
    if not messages:
        return body
    system = [message for message in messages if format.speaker(message) == "system"]
    fixed = before - format.tokens_in(format.history(body)) + format.tokens_in(system)
    room = max(max_tokens - fixed, _SHORTEST)

    # One huge document must not push out the whole conversation, nor be dropped whole.
    messages = _shorten(format, messages, lambda size: int(0.6 * room) if size > room else size)
    messages = _drop_oldest(format, messages, room)
    if _weight(format, messages) > room:
        cap = _fair_cap(format, messages, room)
        messages = _shorten(format, messages, lambda size: min(size, cap))
    trimmed = format.with_messages(body, messages)
    return format.after_trim(trimmed) if format.prompt_tokens(trimmed) < before else body


def _weight(format: WireFormat, messages: list[Any]) -> int:
    return sum(format.tokens_in(message) for message in messages if format.speaker(message) != "system")


def _groups(format: WireFormat, messages: list[Any]) -> list[_Group]:
    speakers = [format.speaker(message) for message in messages]
    latest_request = max((at for at, speaker in enumerate(speakers) if speaker == "user"), default=-1)
    groups: list[_Group] = []
    previous = None
    caller = None  # the index of the assistant's latest group
    for at, speaker in enumerate(speakers):
        if speaker == "result" and caller is not None:
            _merge_from(groups, caller)
        elif speaker != "assistant":
            groups.append(_Group(speaker, []))
        elif previous != "assistant":
            caller = len(groups)
            groups.append(_Group(speaker, []))
        groups[-1].messages.append(messages[at])
        # A result with no call before it answers one that the provider holds.
        orphan = speaker == "result" and caller is None
        if speaker == "system" or orphan or at in (latest_request, len(messages) - 1):
            groups[-1].pinned = True
        previous = speaker
    return groups


def _merge_from(groups: list[_Group], first: int) -> None:
    for later in groups[first + 1 :]:
        groups[first].messages += later.messages
        groups[first].pinned |= later.pinned
    del groups[first + 1 :]


def _drop_oldest(format: WireFormat, messages: list[Any], room: int) -> list[Any]:
    excess = _weight(format, messages) - room
    if excess <= 0:
        return messages
    # Cutting in steps of half the room keeps the cut in one place for many turns, and so the provider's cache warm.
    step = max(room // 2, 1)
    to_drop = ceil(excess / step) * step
    kept: list[Any] = []
    opened = not any(format.speaker(message) == "user" for message in messages)
    for group in _groups(format, messages):
        may_come_next = opened or group.speaker == "user"  # a conversation opens with the user
        if group.pinned or (to_drop <= 0 and may_come_next):
            kept += group.messages
            opened = may_come_next
        else:
            to_drop -= _weight(format, group.messages)
    return kept


def _fair_cap(format: WireFormat, messages: list[Any], room: int) -> int:
    """The size to which the largest texts must come down for all to fit."""
    sizes: list[int] = []

    def note(size: int) -> int:
        sizes.append(size)
        return size

    _shorten(format, messages, note)
    structure = _weight(format, messages) - sum(sizes)
    left = int(0.9 * room) - structure  # a margin, as sizes are estimates
    for done, size in enumerate(sorted(sizes)):
        share = left // (len(sizes) - done)
        if size > share:
            return share
        left -= size
    return room


def _shorten(format: WireFormat, messages: list[Any], allowed: Callable[[int], int]) -> list[Any]:
    def cut(text: str) -> str:
        size = format.tokens_in(text)
        return _cut_middle(text, size, max(allowed(size), _SHORTEST))

    return [message if format.speaker(message) == "system" else format.edit_texts(message, cut) for message in messages]


def _cut_middle(text: str, size: int, allowed: int) -> str:
    """A question comes before or after its documents, so both ends stay."""
    if size <= allowed:
        return text
    half = max(len(text) * allowed // size - len(_GAP), 0) // 2
    return text[:half] + _GAP + text[len(text) - half :]
