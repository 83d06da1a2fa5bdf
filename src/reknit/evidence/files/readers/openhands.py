"""OpenHands's events: a trajectory, a line of an evaluation's output, or a saved conversation's folder."""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import count, label
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Moment, first_of, made_up_id
from reknit.evidence.files.messages import AskedCall
from reknit.evidence.files.replies import read_reply
from reknit.evidence.files.runs import ModelCall, RecordedRun, ToolCall, spans_of
from reknit.evidence.files.usage import read_usage
from reknit.formats import Usage
from reknit.formats.members import members_of, without

_SERVICE: Final = "openhands"
_NO_REPLY: Final = ("system", "change_agent_state", "null", "recall", "condensation", "condensation_request")
_NO_TOOL: Final = ("message", "finish", "reject")


class _Metrics(Struct):
    model_name: str | None = None
    accumulated_cost: Amount | None = None
    accumulated_token_usage: Json | None = None
    token_usages: list[Json] | None = None


class _Event(Struct):
    """The fields of version 0, whose events have an `action` or an `observation`, and of 1, where they have a kind."""

    source: Literal["agent", "user", "environment", "hook"] | None = None
    id: str | int | None = None
    timestamp: Moment | None = None
    action: Any = None
    observation: Any = None
    args: Json | None = None
    cause: int | None = None
    content: Any = None
    extras: Json | None = None
    tool_call_metadata: Json | None = None
    llm_metrics: _Metrics | None = None
    kind: str | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    llm_response_id: str | None = None
    llm_message: Any = None
    summary: Any = None
    error: Any = None
    key: str | None = None
    value: Any = None


@dataclass(slots=True)
class _Conversation:
    run: RecordedRun
    model: Any = None
    replies: dict[str, ModelCall] = field(default_factory=dict)
    waiting: dict[Hashable, ToolCall] = field(default_factory=dict)
    metrics: list[_Metrics] = field(default_factory=list)  # the latest, of each model


class OpenHands(FileReader):
    """Reads one event, a list of them with their metrics, or a conversation's saved state."""

    name = _SERVICE

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._conversations: list[_Conversation] = []
        self._by_folder: dict[Path, _Conversation] = {}
        self._current: _Conversation | None = None
        self._seen: set[Hashable] = set()  # a folder has its events in a cache too

    def claims(self, document: Json) -> bool:
        """By an event's source and type, or by the metrics of a saved state."""
        match document:
            case {"history": [dict(event) | [dict(event), *_], *_]} if _is_event(event):
                return True
            case {"stats": {"usage_to_metrics": _}} | {"instance_id": _, "test_result": _, "history": None | []}:
                return True
        return _is_event(document)

    def read(self, document: Json, place: Place) -> Records:
        """The spans of the tool calls that it answers."""
        if _is_event(document):
            conversation = self._conversation(place)
            self._add(conversation, msgspec.convert(document, _Event, strict=False))
        elif "history" in document:
            name = str(document.get("instance_id") or place.file_name)
            key = (name, hash(json.dumps([document["history"], document.get("error")])))
            if key in self._seen:  # an evaluation writes a run to its attempt's file too
                return ()
            self._seen.add(key)
            conversation = self._begin(name, place)
            for entry in document["history"] or ():
                for event in msgspec.convert(entry if isinstance(entry, list) else [entry], list[_Event], strict=False):
                    self._add(conversation, event)
            if document.get("metrics"):
                conversation.metrics = [msgspec.convert(document["metrics"], _Metrics, strict=False)]
            conversation.run.failure = str(document["error"]) if document.get("error") else None
        else:
            conversation = self._conversation(place, place.path.parent)
            _note_stats(conversation, document["stats"])
        return conversation.run.answered_spans()

    def _conversation(self, place: Place, folder: Path | None = None) -> _Conversation:
        if place.path.parent.name in ("events", "event_cache"):
            folder = place.path.parent.parent
        if folder is None:
            self._current = self._current or self._begin(place.file_name, place)
            return self._current
        if folder not in self._by_folder:
            self._by_folder[folder] = self._begin(folder.name or _SERVICE, place)
        return self._by_folder[folder]

    def _begin(self, name: str, place: Place) -> _Conversation:
        trace_id = made_up_id(name, place.line, len(self._conversations))
        self._conversations.append(_Conversation(RecordedRun(_SERVICE, trace_id, name)))
        return self._conversations[-1]

    def _add(self, conversation: _Conversation, event: _Event) -> None:
        if event.id is not None and event.timestamp:
            key = (conversation.run.name, event.id, event.timestamp)
            if key in self._seen:
                return
            self._seen.add(key)
        if event.key == "stats":
            _note_stats(conversation, event.value)
            return
        conversation.run.advance(event.timestamp)
        if event.kind:
            _add_kind(conversation, event)
        elif event.action:
            _add_action(conversation, event)
        elif event.observation != "null" and (call := conversation.waiting.pop(str(event.cause), None)):
            extras = event.extras or {}
            code = first_of({**members_of(extras.get("metadata")), **extras}, "exit_code")
            conversation.run.settle(call, event.content, failed=event.observation == "error" or _is_failure(code))

    def end_list(self) -> Records:
        """Nothing, but the next event is another conversation's."""
        self._current = None
        return ()

    def end(self) -> Records:
        """The runs and their model calls."""
        for conversation in self._conversations:
            if conversation.run.has_calls or conversation.run.failure is None:
                _match_metrics(conversation)
            else:  # an evaluation keeps no history of a run that crashed
                conversation.run.has_unseen_calls = True
                yield from conversation.run.spans()
        yield from spans_of(conversation.run for conversation in self._conversations)


def _is_event(document: Json) -> bool:
    if "source" not in document or "role" in document:
        return False
    has_type = isinstance(first_of(document, "action", "observation"), str)
    return has_type or (isinstance(document.get("kind"), str) and "id" in document and "timestamp" in document)


def _is_failure(exit_code: Any) -> bool:
    return count(exit_code) > 0  # -1 is a command that is still running


def _reply(conversation: _Conversation, id: Any) -> ModelCall:
    """The actions that one response asked for are one model call."""
    call = conversation.replies.get(str(id)) or conversation.run.add_model_call(conversation.model)
    if id:
        conversation.replies[str(id)] = call
    return call


def _add_action(conversation: _Conversation, event: _Event) -> None:
    if event.llm_metrics:
        conversation.metrics = [event.llm_metrics]
    if event.source != "agent" or event.action in _NO_REPLY:
        return
    metadata = event.tool_call_metadata or {}
    response = members_of(metadata.get("model_response"))
    conversation.model = response.get("model") or conversation.model
    call = _reply(conversation, response.get("id"))
    call.usage = read_usage(response.get("usage"))
    call.reply = read_reply(response)
    call.reply.has_more |= event.action != "message"
    if not response:
        call.reply.add_text((event.args or {}).get("content"))
    if event.action not in _NO_TOOL:
        asked = AskedCall(
            "", label(metadata.get("function_name") or event.action), without(event.args or {}, "thought")
        )
        conversation.waiting[str(event.id)] = conversation.run.add_tool_call(asked)


def _add_kind(conversation: _Conversation, event: _Event) -> None:
    if event.kind == "ActionEvent":
        _reply(conversation, event.llm_response_id).reply.has_more = True
        asked = AskedCall("", label(event.tool_name), without(members_of(event.action), "kind"))
        conversation.waiting[event.tool_call_id] = conversation.run.add_tool_call(asked)
    elif event.kind == "Condensation" or (event.kind == "MessageEvent" and event.source == "agent"):
        _reply(conversation, event.llm_response_id).reply = read_reply(event.llm_message or event.summary)
    elif event.tool_call_id and (call := conversation.waiting.pop(event.tool_call_id, None)):
        seen = members_of(event.observation)
        failed = bool(event.error or seen.get("is_error")) or _is_failure(seen.get("exit_code"))
        conversation.run.settle(call, event.error or first_of(seen, "content", "output"), failed=failed)


def _note_stats(conversation: _Conversation, stats: Any) -> None:
    metrics = list(msgspec.convert(members_of(stats).get("usage_to_metrics") or {}, dict[str, _Metrics]).values())
    if _totals(metrics).input >= _totals(conversation.metrics).input:  # the saved state is read before its events
        conversation.metrics = metrics


def _totals(metrics: list[_Metrics]) -> Usage:
    usages = [read_usage(one.accumulated_token_usage) or Usage(0, 0) for one in metrics]
    return Usage(
        sum(usage.input for usage in usages),
        sum(usage.output for usage in usages),
        sum(usage.cache_read for usage in usages),
        sum(usage.cache_write for usage in usages),
    )


def _match_metrics(conversation: _Conversation) -> None:
    metrics = conversation.metrics
    for counts in (counts for one in metrics for counts in one.token_usages or ()):
        if call := conversation.replies.get(str(counts.get("response_id"))):
            call.usage = call.usage or read_usage(counts)
            call.model = call.model or counts.get("model")
    model = conversation.model or next((one.model_name for one in metrics if one.model_name != "default"), None)
    cost = sum(one.accumulated_cost or 0 for one in metrics)
    conversation.run.match_totals(model, None, _totals(metrics), cost)
