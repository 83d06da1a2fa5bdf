"""A chat transcript as one run's spans: a model call for each of the assistant's turns, and its tool calls."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Final

from reknit.evidence.attributes import ARGUMENTS, RESULT, UNTIMED, amount, label
from reknit.formats import read_any_usage
from reknit.guard.signs.results import is_error
from reknit.protocol import names
from reknit.protocol.records import Span

Json = dict[str, Any]

_KEYS: Final = ("messages", "traj", "trajectory")
_AGENT: Final = ("assistant", "ai", "model")
_USER: Final = ("user", "human")
_STEP: Final = 0.001  # a transcript has no times; these only keep its order


@dataclass(slots=True)
class _Call:
    name: str
    id: str
    attributes: Json
    failure: str | None = None
    answered: bool = False


def is_transcript(document: Json) -> bool:
    """Whether the document holds a conversation's messages."""
    return any(key in document for key in _KEYS)


def are_messages(items: list[Any]) -> bool:
    """Whether a list is a conversation's messages."""
    return bool(items) and isinstance(items[0], dict) and "role" in items[0]


def read(document: Json, file: str, line: int, seen: Counter[bytes]) -> Iterator[Span]:
    """A transcript's spans: the run's own, and one for each call.

    A run's id comes from its messages, and from how often `seen` has had the same ones.
    """
    key = next(key for key in _KEYS if key in document)
    messages = document[key]
    if not isinstance(messages, list):
        raise ValueError(f'"{key}" must be a list of messages')
    messages = _with_reply(messages, document)
    chat = _Chat(document.get("model"))
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not ("role" in message or "type" in message):
            raise ValueError(f'message {number} must be an object with a "role"')
        inner = message.get("data")  # where LangChain keeps the fields
        try:
            chat.add({**message, **inner} if isinstance(inner, dict) else message)
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    digest = blake2b(json.dumps(messages).encode(), digest_size=16).digest()
    seen[digest] += 1
    trace_id = blake2b(b"%b%d" % (digest, seen[digest]), digest_size=16).hexdigest()
    root = trace_id[:16]
    yield Span(
        service=file,
        trace_id=trace_id,
        span_id=root,
        name=f"line {line}" if document.get("id") is None else label(document["id"]),
        start=0.0,
        duration=_STEP * (len(chat.calls) + 1),
        attributes={names.KIND: names.RUN, UNTIMED: True},
    )
    for number, call in enumerate(chat.calls, 1):
        yield Span(
            service=file,
            trace_id=trace_id,
            span_id=f"{number:016x}",
            parent_id=root,
            name=call.name,
            start=_STEP * number,
            duration=0.0,
            error=call.failure is not None,
            message=call.failure or "",
            attributes=call.attributes,
        )


def _with_reply(messages: list[Any], document: Json) -> list[Any]:
    """A log of one request keeps the reply, or only its usage, beside the messages."""
    reply = document["response"] if isinstance(document.get("response"), dict) else document
    beside = {key: reply[key] for key in ("model", "usage", "cost") if key in reply}
    match reply.get("choices"):
        case [{"message": dict(message)}, *_] if [message] != messages[-1:]:
            return [*messages, {"role": "assistant", **beside, **message}]
    turns = [one for one in messages if isinstance(one, dict) and one.get("role") in _AGENT]
    # Beside several turns, it may be the last one's usage or the sum.
    return [{**beside, **one} if one is turns[0] else one for one in messages] if len(turns) == 1 else messages


def _counts(usage: Json) -> Json:
    """As integers, however they were written."""
    read = {key: _counts(value) if isinstance(value, dict) else amount(value) for key, value in usage.items()}
    return {key: value if isinstance(value, dict) else int(value) for key, value in read.items() if value is not None}


class _Chat:
    def __init__(self, model: Any) -> None:
        self.calls: list[_Call] = []
        self._model = model
        self._speaking = False
        # The calls that wait for a result: by id, and for results without one, the last turn's by name and in order.
        self._by_id: dict[str, deque[_Call]] = {}
        self._by_name: defaultdict[str | None, deque[_Call]] = defaultdict(deque)

    def add(self, message: Json) -> None:
        role = str(_first(message, "role", "type")).strip().lower()
        content = message.get("content")
        parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
        speaking = self._speaking
        self._speaking = role in (*_AGENT, "function_call")
        if results := [part for part in parts if part.get("type") in ("tool_result", "tool-result")]:
            for result in results:
                self._answer(result)
        elif role in ("tool", "function", "function_call_output"):
            self._answer(message)
        elif role == "function_call":  # in the Responses API each call is an item of its own
            if not speaking:
                self._turn(message)
            self._ask([message], by_agent=True, new_turn=not speaking)
        else:
            asked = message.get("tool_calls") or message.get("function_call") or []
            asked = asked if isinstance(asked, list) else [asked]
            asked = asked or [part for part in parts if part.get("type") in ("tool_use", "tool-call")]
            # Agents go by many names, and a simulated user may have tools too.
            by_agent = role in _AGENT or (bool(asked) and role not in _USER)
            if by_agent:
                self._turn(message)
            self._ask(asked, by_agent=by_agent, new_turn=True)

    def _turn(self, message: Json) -> None:
        attributes = {names.OPERATION: "chat", names.REQUEST_MODEL: message.get("model") or self._model}
        given = message.get("usage")
        usage = read_any_usage(_counts(given)) if isinstance(given, dict) else None
        if usage:
            attributes[names.INPUT_TOKENS] = usage.input
            attributes[names.OUTPUT_TOKENS] = usage.output
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
        if cost := amount(message.get("cost")):  # recorders write 0 for a price that they do not know
            attributes[names.COST] = cost
        if len(attributes) == 2:  # with nothing to price, it needs no translation
            attributes[names.KIND] = names.MODEL_CALL
        self.calls.append(_Call("chat", "", attributes))

    def _ask(self, asked: list[Any], *, by_agent: bool, new_turn: bool) -> None:
        if asked and new_turn:
            self._by_name.clear()
        ids: defaultdict[str, deque[_Call]] = defaultdict(deque)
        for given in asked:
            if not isinstance(given, dict):
                raise ValueError("each tool call must be an object")
            inner = next((given[key] for key in ("function", "custom") if isinstance(given.get(key), dict)), given)
            name = _first(inner, "name", "toolName", "function") or "unknown"  # models do make such calls
            arguments = _first(inner, "arguments", "args", "input", "parameters") or {}
            attributes = {names.KIND: names.TOOL_CALL, names.TOOL: label(name), ARGUMENTS: arguments}
            call = _Call(label(name), str(_first(given, "call_id", "id", "toolCallId") or ""), attributes)
            for queue in (ids[call.id], self._by_name[call.name], self._by_name[None]):
                queue.append(call)
            if by_agent:
                self.calls.append(call)
        self._by_id.update(ids)  # some models use the same ids in every turn

    def _answer(self, result: Json) -> None:
        given = _first(result, "tool_call_id", "tool_use_id", "call_id", "toolCallId", "id")
        by_id = self._by_id.get(str(given)) if given else None
        for queue in (by_id, self._by_name.get(str(result.get("name"))), self._by_name.get(None)):
            while queue:
                call = queue.popleft()
                if not call.answered:
                    _record_result(call, result)
                    return


def _record_result(call: _Call, result: Json) -> None:
    content = _text(_first(result, "content", "output", "result"))
    error = result.get("error")
    call.answered = True
    call.attributes[RESULT] = content or (error if isinstance(error, str) else "")
    flagged = error or result.get("is_error") or result.get("isError") or result.get("status") == "error"
    if flagged or is_error(content):
        call.failure = str(error if error and isinstance(error, str) else content)[:500]


def _text(content: Any) -> Any:
    """The same result, whether it came as a string or as parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        return "".join(str(_first(part, "text", "content") or part) for part in content)
    return content if content is None or isinstance(content, str | dict | list) else str(content)


def _first(found: Json, *keys: str) -> Any:
    for key in keys:
        if (value := found.get(key)) is not None:
            return value
    return None
