"""Make a prompt smaller, leaving a conversation that the provider still accepts."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, Final

from reknit.formats.wire import Body, Format, history_key, plain, prompt_tokens, tokens_in

_GAP: Final = "\n[... trimmed to fit ...]\n"
_SHORTEST: Final = 32  # tokens; a text is never cut below this
_TEXT_KEYS: Final = ("content", "text", "output")


@dataclass(slots=True)
class _Group:
    """Messages that stay or go together, such as a tool call and its results."""

    speaker: str
    messages: list[Any]
    pinned: bool = False


def trim(format: Format, body: Body, max_tokens: int) -> Body:
    """A copy that fits, or comes as near as the system prompt and tools allow; the same body if nothing can go."""
    key = history_key(format)
    history = body.get(key)
    before = prompt_tokens(body)
    if before <= max_tokens or not isinstance(history, str | list | tuple):
        return body
    messages = [{"role": "user", "content": history}] if isinstance(history, str) else [plain(one) for one in history]
    fixed = before - tokens_in(history) + sum(tokens_in(one) for one in messages if _speaker(one) == "system")
    room = max(max_tokens - fixed, _SHORTEST)

    # One huge document must not push out the whole conversation, nor be dropped whole.
    messages = _shorten(messages, lambda size: int(0.6 * room) if size > room else size)
    messages = _drop_oldest(messages, room)
    if _weight(messages) > room:
        cap = _fair_cap(messages, room)
        messages = _shorten(messages, lambda size: min(size, cap))
    trimmed = {**body, key: messages[0]["content"] if isinstance(history, str) else messages}
    return trimmed if prompt_tokens(trimmed) < before else body


def _speaker(message: Any) -> str:
    role = message.get("role")
    content = message.get("content")
    if role in ("system", "developer"):
        return "system"
    if role in ("tool", "function") or str(message.get("type")).endswith(("_output", "_response")):
        return "result"
    if role != "user":
        return "assistant"
    blocks = content if isinstance(content, list | tuple) else ()
    return "result" if any(plain(block).get("type") == "tool_result" for block in blocks) else "user"


def _weight(messages: list[Any]) -> int:
    return sum(tokens_in(message) for message in messages if _speaker(message) != "system")


def _groups(messages: list[Any]) -> list[_Group]:
    groups: list[_Group] = []
    previous = ""
    caller = None
    latest = max((at for at, message in enumerate(messages) if _speaker(message) == "user"), default=-1)
    for at, message in enumerate(messages):
        speaker = _speaker(message)
        if speaker == "result" and caller is not None:
            for between in groups[caller + 1 :]:
                groups[caller].messages += between.messages
                groups[caller].pinned |= between.pinned
            del groups[caller + 1 :]
        elif not speaker == previous == "assistant":
            caller = len(groups) if speaker == "assistant" else caller
            groups.append(_Group(speaker, []))
        groups[-1].messages.append(message)
        # A result with no call before it answers one that the provider holds.
        orphan = speaker == "result" and caller is None
        groups[-1].pinned |= speaker == "system" or orphan or at in (latest, len(messages) - 1)
        previous = speaker
    return groups


def _drop_oldest(messages: list[Any], room: int) -> list[Any]:
    excess = _weight(messages) - room
    if excess <= 0:
        return messages
    # Cutting in steps of half the room keeps the cut in one place for many turns, and so the provider's cache warm.
    step = max(room // 2, 1)
    to_drop = ceil(excess / step) * step
    kept: list[Any] = []
    opened = not any(_speaker(message) == "user" for message in messages)
    for group in _groups(messages):
        if group.pinned or (to_drop <= 0 and (opened or group.speaker == "user")):
            kept += group.messages
            opened |= group.speaker == "user"  # a conversation opens with the user
        else:
            to_drop -= _weight(group.messages)
    return kept


def _fair_cap(messages: list[Any], room: int) -> int:
    """The size to which the largest texts must come down for all to fit."""
    sizes: list[int] = []

    def note(size: int) -> int:
        sizes.append(size)
        return size

    _shorten(messages, note)
    left = int(0.9 * room) - (_weight(messages) - sum(sizes))  # a margin, as sizes are estimates
    for done, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - done)):
            return share
        left -= size
    return room


def _shorten(messages: list[Any], allowed: Callable[[int], int]) -> list[Any]:
    def visit(value: Any) -> Any:
        value = plain(value)
        if isinstance(value, str):
            size = tokens_in(value)
            return _cut_middle(value, size, max(allowed(size), _SHORTEST))
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        if not isinstance(value, dict) or value.get("type") == "reasoning":  # signed, so not ours to edit
            return value
        keys = (*_TEXT_KEYS, "source", "data") if value.get("type") in ("document", "text") else _TEXT_KEYS
        return {key: visit(item) if key in keys else item for key, item in value.items()}

    return [message if _speaker(message) == "system" else visit(message) for message in messages]


def _cut_middle(text: str, size: int, allowed: int) -> str:
    """A question comes before or after its documents, so both ends stay."""
    if size <= allowed:
        return text
    half = max(len(text) * allowed // size - len(_GAP), 0) // 2
    return text[:half] + _GAP + text[len(text) - half :]
