"""Claude Code's session logs, from `~/.claude/projects`."""

from collections.abc import Callable, Hashable
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from reknit.common.figures import counted
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Moment, hex_id, is_unique, made_up_id
from reknit.evidence.files.messages import Message, read_message, texts_of
from reknit.evidence.files.runs import ModelCall, RecordedRun, ToolCall, spans_of
from reknit.evidence.files.unread import holds_calls
from reknit.evidence.files.usage import read_usage
from reknit.formats.members import members_of
from reknit.formats.messages import MESSAGES

_SERVICE: Final = "claude-code"
# Lines that hold no call of their own, though they may quote one or add them up.
_BOOKKEEPING: Final = ("summary", "file-history-snapshot", "cost-state", "attachment", "system", "queue-operation")


class _Line(Struct, rename="camel"):
    message: Json
    session_id: str = ""
    timestamp: Moment | None = None
    uuid: str | None = None
    cwd: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    is_api_error_message: bool | None = None
    cost: Amount | None = field(name="costUSD", default=None)
    tool_use_result: Any = None


class ClaudeCode(FileReader):
    """Reads one line. A session is a run, and so is each of its subagents.

    A reply is written as a line for each of its parts, and a resumed or forked session copies earlier lines.
    """

    name = _SERVICE
    has_other_documents = True

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._runs: dict[tuple[str, str | None], RecordedRun] = {}
        self._replies: dict[Hashable, ModelCall] = {}
        self._asked: set[Hashable] = set()
        self._waiting: dict[str, tuple[RecordedRun, ToolCall]] = {}
        self._launched: dict[str, RecordedRun] = {}  # by a subagent's id, the run that started it

    def claims(self, document: Json) -> bool:
        """By a message inside a line of its type, by the session's id, or by a kind of line that only it writes."""
        if document.get("type") in _BOOKKEEPING[:3]:
            return "leafUuid" in document or "snapshot" in document or "totalCostUSD" in document
        if "role" in document or "parts" in members_of(document.get("message")):  # Qwen Code's lines look much alike
            return False
        if isinstance(document.get("message"), dict):
            return "sessionId" in document or document.get("type") in ("user", "assistant")
        return "sessionId" in document and ("uuid" in document or document.get("type") in _BOOKKEEPING)

    def read(self, document: Json, place: Place) -> Records:
        """The spans of the tool calls that this line answers."""
        match document:
            case {"type": "progress", "data": {"message": {"message": dict()} as inner} as data}:  # a subagent's line
                document = {**document, **inner, "isSidechain": True, "agentId": data.get("agentId")}
            case {"type": "user" | "assistant"} | {"message": {"role": "assistant"}}:
                pass
            case _ if document.get("type") in _BOOKKEEPING or not holds_calls(document):
                return ()
            case _:
                raise ValueError(f"a line of the type {str(document.get('type'))[:40]!r} holds calls, and is not known")
        line = msgspec.convert(document, _Line)
        line.session_id = line.session_id or place.file_name
        message = read_message({"role": document.get("type"), **line.message})
        run = self._run(line)
        if message.by_agent:
            self._add_reply(run, line, message)
            return ()
        if agent := members_of(line.tool_use_result).get("agentId"):
            self._launched.setdefault(str(agent), run)
        return self._add_results(run, line, message)

    def _run(self, line: _Line) -> RecordedRun:
        agent = (line.agent_id or "") if line.is_sidechain else None
        if (line.session_id, agent) not in self._runs:
            own_id = hex_id(line.session_id, 16) if agent is None else None
            project = (line.cwd or "").replace("\\", "/").rpartition("/")[2] or _SERVICE
            name = project if agent is None else f"{project} subagent"
            run = RecordedRun(_SERVICE, own_id or made_up_id(line.session_id, agent), name, line.session_id)
            self._runs[line.session_id, agent] = run
        return self._runs[line.session_id, agent]

    def _add_reply(self, run: RecordedRun, line: _Line, message: Message) -> None:
        model = line.message.get("model")
        is_own_words = model == "<synthetic>"
        if is_own_words and not line.is_api_error_message:
            return
        usage = None if is_own_words else MESSAGES.read_response(line.message).usage
        usage = usage or (None if is_own_words else read_usage(line.message.get("usage")))
        id = str(line.message.get("id") or line.uuid or f"#{len(self._replies)}")
        key = id if is_unique(id) else (id, usage and usage.input)
        call = self._replies.get(key)
        if call is None:
            run.advance(line.timestamp)
            call = run.add_model_call(None if is_own_words else model)
            self._replies[key] = call
        # A reply's early lines have early counts, and it writes zeros where a gateway gave none.
        if usage and usage[:2] > (call.usage[:2] if call.usage else (0, 0)):
            call.usage = usage
        call.cost = line.cost or call.cost
        call.reply.add_message(message)
        if line.is_api_error_message:
            call.failure = str(texts_of(line.message.get("content")))
        for asked in message.calls:
            asked_key = asked.id if is_unique(asked.id) else (asked.id, key)
            if asked_key not in self._asked:
                self._asked.add(asked_key)
                run.advance(line.timestamp)
                self._waiting[asked.id] = (run, run.add_tool_call(asked))

    def _add_results(self, run: RecordedRun, line: _Line, message: Message) -> Records:
        if not message.results:
            run.advance(line.timestamp)
        for result in message.results:
            if waiting := self._waiting.pop(str(result.call_id), None):
                owner, call = waiting
                owner.advance(line.timestamp)
                owner.settle(call, result.content, failed=result.failed)
                yield from owner.answered_spans()

    def end(self) -> Records:
        """The runs and their model calls. A run whose subagent's log is missing has an unknown cost."""
        missing = self._launched.keys() - {agent for _, agent in self._runs}
        for agent in missing:
            self._launched[agent].has_unseen_calls = True
        if missing:
            self.note(f"No log was given of {counted(len(missing), 'subagent')}. Give the project's whole folder.")
        return spans_of(self._runs.values())
