"""A conversation's messages as one run: a model call for each of the agent's replies, and its tool calls."""

import json
from collections import Counter
from collections.abc import Callable
from hashlib import blake2b
from typing import Any, Final

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import is_unique, made_up_id
from reknit.evidence.files.messages import is_message, read_message
from reknit.evidence.files.readers.mini_swe_agent import MiniSweAgent, has_results
from reknit.evidence.files.runs import RecordedRun
from reknit.evidence.files.unread import holds_calls, holds_replies
from reknit.evidence.files.usage import find_usage, read_usage
from reknit.formats import Usage

_KEYS: Final = ("messages", "traj", "trajectory")
_OTHER_KEYS: Final = ("contents", "history", "conversation", "input")


class Transcript(FileReader):
    """Reads an object with a list of messages, or messages that come one by one."""

    name = "transcript"
    is_general = True

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._seen = Counter[bytes]()
        self._ended: dict[int, set[bytes]] = {}  # by their length, conversations that no two runs could share
        self._loose: list[Json] = []
        self._loose_at: Place | None = None

    def claims(self, document: Json) -> bool:
        """By a list of messages, or by a message's own role."""
        return _key_of(document) is not None or is_message(document)

    def read(self, document: Json, place: Place) -> Records:
        """The run's spans."""
        key = _key_of(document)
        if key is None:
            self._loose.append(document)
            self._loose_at = self._loose_at or place
            return ()
        return self._spans({**place.outer, **document}, document[key], place)

    def end_list(self) -> Records:
        """The run of the messages that came one by one."""
        messages = self._loose
        place = self._loose_at
        self._loose = []
        self._loose_at = None
        if place and has_results(messages):  # its first versions saved only the messages
            return MiniSweAgent(self.note).read({"messages": messages}, place)
        return self._spans({}, messages, place) if place else ()

    def _spans(self, document: Json, messages: list[Any], place: Place) -> Records:
        """A run's id comes from its messages, and from how often the same ones have been seen."""
        digest = _digest(messages)
        self._seen[digest] += 1
        name = f"line {place.line}" if document.get("id") is None else str(document["id"])
        run = RecordedRun(place.file_name, made_up_id(digest, self._seen[digest]), name)
        usage, model, cost = find_usage(document)
        usage = usage or read_usage(document)
        replies = add_messages(run, messages, model)
        if not run.models and holds_calls(messages):
            raise ValueError("its messages hold calls or usage, but none of them is a model's reply")
        has_own_usage = any(call.usage for call in run.models)
        if replies and (usage or has_own_usage or any(is_unique(call.asked.id) for call in run.tools.values())):
            self._check_is_new(messages, replies, digest)
        if not run.models or has_own_usage:
            _note_calls_beside(run, [value for value in document.values() if value is not messages], usage)
        if usage and not has_own_usage:
            # Beside several replies it may be the last one's or the sum, so the others' stay unknown.
            last = run.models[-1] if run.models else run.add_model_call(model)
            last.usage = usage
            last.cost = last.cost or cost
        elif cost and len(run.models) == 1:
            run.models[0].cost = run.models[0].cost or cost
        return run.spans()

    def _check_is_new(self, messages: list[Any], replies: list[int], digest: bytes) -> None:
        """Refuse a conversation that is an earlier one with one more reply, since its history would count again."""
        end = replies[-2] + 1 if len(replies) > 1 else 0
        if (earlier := self._ended.get(end)) and _digest(messages[:end]) in earlier:
            raise ValueError("it continues an earlier line; if each line is one request, give --format request-log")
        self._ended.setdefault(len(messages), set()).add(digest)


def _note_calls_beside(run: RecordedRun, members: list[Any], usage: Usage | None) -> None:
    """Replies that are not among the messages, or a total that is more than theirs, are calls that were not read."""
    has_replies = holds_replies(members)
    if has_replies and not run.models and not usage:
        raise ValueError("a model's reply stands beside its messages, in a shape that Reknit does not know")
    sent = sum(call.usage.input for call in run.models if call.usage)
    run.has_unseen_calls |= bool(run.models) and (has_replies or (usage is not None and usage.input > sent))


def add_messages(run: RecordedRun, messages: list[Any], model: Any) -> list[int]:
    """Add a conversation to a run, and give the places of the agent's messages. A refusal names the message."""
    replies = []
    for place, given in enumerate(messages):
        try:
            message = read_message(given)
        except ValueError as error:
            raise ValueError(f"message {place + 1}: {error}") from None
        run.add_message(message, model)
        if message.by_agent:
            replies.append(place)
    return replies


def _key_of(document: Json) -> str | None:
    for key in _KEYS:
        if isinstance(messages := document.get(key), list) and (not messages or isinstance(messages[0], dict)):
            return key
    for key in _OTHER_KEYS:
        if isinstance(messages := document.get(key), list) and any(map(is_message, messages[:2])):
            return key
    return None


def _digest(messages: list[Any]) -> bytes:
    return blake2b(json.dumps(messages).encode(), digest_size=16).digest()
