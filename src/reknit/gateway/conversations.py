"""Find the conversation that a request continues, from its messages alone.

A request continues a conversation if its last assistant's turn is an answer that the gateway passed on. Each answer is
continued once, so users who have so far said and heard the very same words are still kept apart.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Final, Generic, TypeVar

import msgspec

from reknit.formats import Body
from reknit.formats.answers import Answer, ToolUse
from reknit.formats.turns import ToolResult, Turns

T = TypeVar("T")

_COMPARED: Final = 1000  # characters of an answer's text
_DISTINCTIVE_TEXT: Final = 200  # characters, from which two conversations are unlikely to share an answer
_DISTINCTIVE_ID: Final = 16  # local servers number their calls from zero
_SHARED_STEP: Final = 32  # messages
_MOST_IDS: Final = 4  # of one answer
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class History:
    """A request's messages, split around the model's last turn.

    Only hashes of it are kept. They are keyed afresh in each process, so nobody can aim at one.
    """

    def __init__(self, turns: Turns, body: Body) -> None:
        self._turns = turns
        self._body = body
        self._hashes: dict[int, int] = {}  # of so many of the first messages
        self._messages = turns.format.messages(body)
        self._held_response = turns.earlier_response(body)
        speaker = turns.format.speaker
        end = len(self._messages)
        while end and speaker(self._messages[end - 1]) == "assistant":  # words that the model is to go on from
            end -= 1
        self._asked = end
        while end and speaker(self._messages[end - 1]) != "assistant":
            end -= 1
        start = end
        while start and speaker(self._messages[start - 1]) == "assistant":
            start -= 1
        self._start = start
        self._news = self._messages[end:]
        self.last_answer = turns.as_answer(self._messages[start:end]) if end else None
        self.results: list[ToolResult] = [result for message in self._news for result in turns.results(message)]

    def keys_of_last_answer(self) -> list[int]:
        """The keys of the answer that this request goes on from, the surest first."""
        keys = [] if self._held_response is None else [hash(("id", str(self._held_response)))]
        if self.last_answer is not None:
            keys += self._keys(self._start, self.last_answer)
        else:  # the provider holds the history, so only results name the answer
            keys += _keys_of_ids(str(result.call_id) for result in self.results)
        return keys

    def keys_of_next_answer(self, answer: Answer) -> list[int]:
        """The keys by which a later request will know this request's answer."""
        own = [hash(("id", answer.id))] if answer.id else []
        return own + self._keys(self._asked, answer)

    def undeclared(self, answer: Answer) -> list[str]:
        """The names of the functions that an answer calls, and that the request does not offer."""
        schema = self._turns.format.tool_schema
        return [call.name for call in answer.calls.values() if schema(self._body, call.name) is None]

    def key_of_request(self) -> int:
        """The key by which the same request is known if it is sent again."""
        return hash((_encode(self._messages), str(self._held_response)))

    def _keys(self, end: int, answer: Answer) -> list[int]:
        """The later keys hold for a client that edits, marks or drops earlier messages."""
        before = self._messages[:end]
        whole = self._hash_of_first(end)
        calls = answer.awaited_calls()
        words = answer.text.start[:_COMPARED].rstrip()
        said = hash((words, *[(call.name, _encode_sorted(arguments_of(call))) for call in calls]))
        ids = [call.id for call in calls if call.id] + answer.item_ids
        keys = [hash((whole, said, *[call.id for call in calls])), *_keys_of_ids(ids), hash((whole, said, "any ids"))]
        if words or calls:
            format = self._turns.format
            opening = next((self._gist(one) for one in before if format.speaker(one) == "user"), 0)
            latest = self._gist(before[-1]) if before else 0
            keys.append(hash((opening, latest, said)))
            if calls or len(words) >= _DISTINCTIVE_TEXT:
                keys.append(hash((latest, said)))
        return keys

    def _hash_of_first(self, count: int) -> int:
        """The last answer's keys and the next one's cover nearly the same messages, so they share most of the work."""
        shared = count - count % _SHARED_STEP
        if shared not in self._hashes:
            self._hashes[shared] = hash(_encode(self._messages[:shared]))
        return hash((self._hashes[shared], _encode(self._messages[shared:count])))

    def _gist(self, message: Any) -> int:
        return hash(self._turns.text(message))


def arguments_of(call: ToolUse) -> dict[str, Any]:
    """A call's arguments by name. Any that are too long to keep, or are no JSON object, stand as one text."""
    written = call.arguments.start
    if not written:
        return dict(call.parsed or {})
    try:
        return msgspec.json.decode(written, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {"arguments": written}


def _keys_of_ids(ids: Iterable[str]) -> list[int]:
    return [hash(("id", id)) for id in ids if len(id) >= _DISTINCTIVE_ID][-_MOST_IDS:]


class WaitingList(Generic[T]):
    """Things that each wait to be taken once, by any of their keys. Past `most`, the oldest is forgotten."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._keys: OrderedDict[T, Sequence[int]] = OrderedDict()
        self._first: dict[int, T] = {}
        self._others: dict[int, OrderedDict[T, None]] = {}  # few keys are shared, and this spares the rest a list

    def add(self, thing: T, keys: Iterable[int]) -> None:
        """Have a thing wait under these keys, in place of any that it had."""
        self.remove(thing)
        self._keys[thing] = distinct = tuple(dict.fromkeys(keys))
        for key in distinct:
            if self._first.setdefault(key, thing) is not thing:
                self._others.setdefault(key, OrderedDict())[thing] = None
        if len(self._keys) > self._most:
            self.remove(next(iter(self._keys)))

    def take(self, keys: Iterable[int]) -> T | None:
        """Remove and give the latest thing under the first key that has any. An older one has more likely left."""
        for key in keys:
            if key in self._first:
                others = self._others.get(key)
                thing = next(reversed(others)) if others else self._first[key]
                self.remove(thing)
                return thing
        return None

    def remove(self, thing: T) -> None:
        """Stop a thing's waiting, if it waits."""
        for key in self._keys.pop(thing, ()):
            others = self._others.get(key)
            if others is None:
                del self._first[key]
                continue
            if self._first[key] is thing:
                self._first[key] = others.popitem(last=False)[0]
            else:
                del others[thing]
            if not others:
                del self._others[key]
