"""Codex's session logs, from `~/.codex/sessions`."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Count, Moment, hex_id, is_unique, made_up_id
from reknit.evidence.files.messages import read_message, texts_of
from reknit.evidence.files.replies import Reply
from reknit.evidence.files.runs import RecordedRun, ToolCall, spans_of
from reknit.evidence.files.unread import holds_calls
from reknit.evidence.files.usage import read_usage
from reknit.evidence.recorded_signs import parsed
from reknit.formats.members import members_of

_SERVICE: Final = "codex"
_TYPES: Final = ("session_meta", "turn_context", "response_item", "event_msg", "compacted", "token_usage_record")
# What Codex writes above a command's output. It differs each time, and would hide a loop.
_HEADER: Final = re.compile(
    r"(?:(?:Chunk ID|Wall time|Exit code|Process|Original token|Total output)\b.*\n)+Output:\n?"
)
_EXIT_CODE: Final = re.compile(r"(?:Exit code:|exited with code) (-?\d+)")


class _Line(Struct):
    type: str
    payload: Json
    timestamp: Moment | None = None


class _Counts(Struct, frozen=True):
    input_tokens: Count
    output_tokens: Count
    cached_input_tokens: Count = 0
    cache_write_input_tokens: Count = 0


class _TokenCount(Struct):
    total_token_usage: _Counts | None = None
    last_token_usage: _Counts | None = None


@dataclass(slots=True)
class _Session:
    id: str
    forked_from: str | None
    family: str  # the session from which it and its relatives were forked
    run: RecordedRun
    model: Any = None
    total: _Counts = field(default_factory=lambda: _Counts(0, 0))
    in_reply: bool = False
    turn_replies: list[Hashable] = field(default_factory=list)
    turn_is_counted: bool = False
    turn_start: int = 0  # the place of its first model call
    last_reply: Reply = field(default_factory=Reply)
    # The last usage, and its key in each kind of line that has told of it. Newer versions write both kinds.
    usage: _Counts = field(default_factory=lambda: _Counts(0, 0))
    usage_times: tuple[float, float] = (0.0, 0.0)
    usage_keys: dict[str, Hashable] = field(default_factory=dict)


class Codex(FileReader):
    """Reads one line. A session is a run. A fork or a subagent begins with a copy of its parent's lines."""

    name = _SERVICE
    has_other_documents = True

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._sessions: dict[str, _Session] = {}
        self._current: _Session | None = None
        self._owners: dict[Hashable, _Session] = {}  # by a call's key, the session in which it was first seen
        self._waiting: dict[str, ToolCall] = {}
        self._is_early = False  # its lines are bare items, without times or counts

    def claims(self, document: Json) -> bool:
        """By the type of a line with a payload, or by the first line of an early version's log."""
        if "payload" in document:
            return self._current is not None or document.get("type") in _TYPES
        return self._is_early or _begins_early_log(document)

    def read(self, document: Json, place: Place) -> Records:
        """The span of the tool call that this line answers."""
        if "record_type" in document:
            return ()
        if _begins_early_log(document):
            self.end_list()
            document = {"type": "session_meta", "timestamp": document["timestamp"], "payload": document}
            self._session(msgspec.convert(document, _Line), place)
            self._is_early = True
            return ()
        line = msgspec.convert(document, _Line) if "payload" in document else _Line("response_item", document)
        payload = line.payload
        session = self._session(line, place)
        if line.type == "turn_context":
            self._add_usage(session)
            session.model = payload.get("model") or session.model
        elif line.type == "response_item":
            self._add_item(session, line)
        elif line.type == "token_usage_record":
            counts = msgspec.convert(payload.get("usage"), _Counts, strict=False)
            self._note_usage(session, line, counts, str(payload.get("response_id") or payload))
        elif line.type == "event_msg" and payload.get("type") == "token_count":
            self._note_count(session, line)
        elif line.type != "world_state" and holds_calls(payload.get("usage") if line.type in _TYPES else payload):
            kind = str(payload.get("type") or line.type)[:40]
            raise ValueError(f"a line of the type {kind!r} holds calls or usage, and is not known")
        return session.run.answered_spans()

    def _session(self, line: _Line, place: Place) -> _Session:
        meta = line.payload if line.type == "session_meta" else {}
        id = str(meta.get("id") or place.path)
        parent = str(meta["forked_from_id"]) if meta.get("forked_from_id") else None
        current = self._current
        if current and not meta:
            return current
        if current and current.forked_from:  # the copy has its ancestors' first lines too
            if id == current.family:
                current.family = self._family(parent or id)
            return current
        self.end_list()
        if id not in self._sessions:
            project = str(meta.get("cwd") or "").replace("\\", "/").rpartition("/")[2] or _SERVICE
            run = RecordedRun(_SERVICE, hex_id(id, 16) or made_up_id(id), project, id)
            run.advance(line.timestamp)
            self._sessions[id] = _Session(id, parent, self._family(parent or id), run)
        self._current = self._sessions[id]
        return self._current

    def _family(self, id: str) -> str:
        return self._sessions[id].family if id in self._sessions else id

    def _is_new(self, session: _Session, key: Hashable) -> bool:
        """Counts have no id, so two forks of a session that is at hand may each have made a call with the same."""
        owner = self._owners.get((session.family, key))
        if owner is None:
            self._owners[session.family, key] = session
            return True
        are_siblings = owner is not session and owner.forked_from == session.forked_from
        return are_siblings and session.forked_from in self._sessions and not isinstance(key, str)

    def _add_item(self, session: _Session, line: _Line) -> None:
        kind = str(line.payload.get("type", "message"))
        if not kind.endswith(("_call", "_output")) and kind not in ("message", "reasoning"):
            if holds_calls(line.payload):
                raise ValueError(f"an item of the type {kind[:40]!r} holds calls, and is not known")
            return
        message = read_message(line.payload)
        if message.by_agent and not session.in_reply:
            session.turn_replies.append(str(hash(str(line.payload))))
            session.last_reply = Reply()
        if message.by_agent:
            session.last_reply.add_message(message)
        session.in_reply = message.by_agent
        if line.payload.get("role") == "user":
            self._end_turn(session)
            session.run.advance(line.timestamp)
        for asked in message.calls:
            if self._is_new(session, asked.id if is_unique(asked.id) else f"{asked.id} {hash(str(asked))}"):
                session.run.advance(line.timestamp)
                self._waiting[asked.id] = session.run.add_tool_call(asked)
        for result in message.results:
            if call := self._waiting.pop(str(result.call_id), None):
                output, failed = _command_output(result.content)
                session.run.advance(line.timestamp)
                session.run.settle(call, output, failed=failed or result.failed)

    def _note_count(self, session: _Session, line: _Line) -> None:
        """The same count is written again whenever a rate limit changes."""
        given = line.payload.get("info", {"last_token_usage": line.payload} if "input_tokens" in line.payload else None)
        info = msgspec.convert(given or {}, _TokenCount, strict=False)
        if not (info.total_token_usage or info.last_token_usage) and (given or holds_calls(line.payload)):
            raise ValueError("this count of tokens has a shape that is not known")
        total = info.total_token_usage
        if total == session.total or not (total or info.last_token_usage):
            return
        counts = info.last_token_usage or _difference(total or session.total, session.total)
        session.total = total or session.total
        self._note_usage(session, line, counts, (total or line.timestamp, counts))

    def _note_usage(self, session: _Session, line: _Line, counts: _Counts, key: Hashable) -> None:
        if not (counts.input_tokens or counts.output_tokens):
            return
        if counts != session.usage or line.type in session.usage_keys:
            self._add_usage(session)
            session.run.advance(line.timestamp)
            session.usage_times = session.run.last_interval
        session.usage = counts
        session.usage_keys[line.type] = key
        session.turn_is_counted = True

    def _add_usage(self, session: _Session) -> None:
        are_new = [self._is_new(session, key) for key in session.usage_keys.values()]
        if are_new and all(are_new):
            call = session.run.add_model_call(session.model, read_usage(msgspec.structs.asdict(session.usage)))
            call.start, call.end = session.usage_times
        session.usage_keys.clear()

    def _end_turn(self, session: _Session) -> None:
        """A turn that was interrupted, or that an early version logged, has replies and no counts."""
        self._add_usage(session)
        if not session.turn_is_counted:
            for reply in session.turn_replies:
                if self._is_new(session, reply):
                    session.run.add_model_call(session.model)
        if calls := session.run.models[session.turn_start :]:
            for call in calls[:-1]:  # a turn goes on only while the model asks for tools
                call.reply.has_more = True
            calls[-1].reply = session.last_reply
        session.turn_start = len(session.run.models)
        session.last_reply = Reply()
        session.turn_replies.clear()
        session.turn_is_counted = False

    def end_list(self) -> Records:
        """Nothing, but the file's session is over."""
        if self._current:
            self._end_turn(self._current)
        self._current = None
        self._is_early = False
        self._waiting.clear()
        return ()

    def end(self) -> Records:
        """The runs and their model calls."""
        return spans_of(session.run for session in self._sessions.values())


def _begins_early_log(document: Json) -> bool:
    return document.keys() - {"git"} == {"id", "timestamp", "instructions"}


def _difference(total: _Counts, before: _Counts) -> _Counts:
    if total.input_tokens < before.input_tokens:  # it has begun to count again
        return total
    pairs = zip(msgspec.structs.astuple(total), msgspec.structs.astuple(before), strict=True)
    return _Counts(*(max(now - then, 0) for now, then in pairs))


def _command_output(content: Any) -> tuple[Any, bool]:
    """A tool's result without what Codex puts around a command's, and whether the command failed."""
    text = texts_of(content)
    if isinstance(text, str) and (header := _HEADER.match(text)):
        code = _EXIT_CODE.search(header[0])
        if code is None:  # it is still running, and to ask again is no loop
            return text, False
        return text[header.end() :], code[1] != "0"
    wrapped = members_of(parsed(text)) if isinstance(text, str) and text.startswith('{"output"') else {}
    if "exit_code" in (metadata := members_of(wrapped.get("metadata"))):
        return wrapped["output"], metadata["exit_code"] != 0
    return text, False
