"""A log with a row for each request, which holds the conversation so far and the reply."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final

from reknit.evidence.attributes import count
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import first_of, is_unique, made_up_id
from reknit.evidence.files.readers.transcript import add_messages
from reknit.evidence.files.replies import Reply, messages_in, read_reply
from reknit.evidence.files.runs import RecordedRun, ToolCall
from reknit.evidence.files.usage import find_usage
from reknit.evidence.recorded_signs import parsed
from reknit.formats import Usage
from reknit.formats.chat import CHAT
from reknit.formats.members import members_of

_HISTORY: Final = ("messages", "contents", "input")


@dataclass(slots=True, kw_only=True)
class LoggedRequest:
    """One row, without its conversation."""

    file_name: str
    name: str
    session: str | None = None  # rows that share it are one run
    start: float | None = None
    end: float | None = None
    model: Any = None
    usage: Usage | None = None
    cost: float | None = None
    reply: Reply = field(default_factory=Reply)
    failure: str | None = None
    earlier_calls: list[Hashable] = field(default_factory=list)  # those that no row before it has shown
    own_calls: list[Hashable] = field(default_factory=list)


class RequestLog(FileReader):
    """Reads one request. A row is one model call, and rows that share a tool call or a session are one run."""

    name = "request-log"
    is_general = True

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._rows: list[LoggedRequest] = []
        self._joined: list[int] = []  # for each row, an earlier one of the same run, or itself
        self._first_row: dict[Hashable, int] = {}  # by a session or a tool call
        self._tools: dict[Hashable, ToolCall] = {}
        self._replied = Counter[Hashable]()
        self._seen: set[Hashable] = set()  # logs and pages overlap

    def claims(self, document: Json) -> bool:
        """By a provider's response, or by a request with something in the place of one."""
        if "role" in document and "stop_reason" in document:  # a transcript may keep a whole response as a message
            return False
        if messages_in(_response_of(document)) is not None:
            return True
        has_history = isinstance(first_of(_request_of(document), *_HISTORY), list)
        return has_history and ("response" in document or ("request" in document and "error" in document))

    def accepts(self, document: Json) -> bool:
        """Also a conversation that ends with its reply."""
        return self.claims(document) or isinstance(first_of(_request_of(document), *_HISTORY), list)

    def read(self, document: Json, place: Place) -> Records:
        """Nothing yet, since a tool's result is in a later row, and rows may come in any order."""
        response = _response_of(document)
        history = first_of(_request_of(document), *_HISTORY)
        if is_unique(id := str(members_of(response).get("id") or "")):
            key = (id, hash(json.dumps(history)))  # a mock gives every response the same id
            if key in self._seen:
                return ()
            self._seen.add(key)
        usage, model, cost = find_usage(document)
        if usage is None and response is document and isinstance(history, list) and history:  # it ends with its reply
            usage, answered_by, cost = find_usage(dict(members_of(history[-1])))
            model = answered_by or model
        session = first_of(document, "session_id", "conversation_id", "trace_id")
        error = document.get("error") or members_of(response).get("error") or _http_error(document)
        row = LoggedRequest(
            file_name=place.file_name,
            name=str(document.get("id") or f"line {place.line}"),
            session=str(session) if session else None,
            model=model,
            usage=usage,
            cost=cost,
            failure=CHAT.error_message(error) if error else None,
        )
        self._add(row, history, response)
        if row.usage and "custom_id" in document:  # a batch's result, whose price is not listed
            row.usage = row.usage._replace(estimated=True)
        return ()

    def _add(self, row: LoggedRequest, history: Any, response: Any) -> None:
        reply: list[Any] = []
        if found := messages_in(response):
            format, reply = found
            try:
                whole = format.read_response(response)
            except (TypeError, AttributeError) as error:
                raise ValueError(f"its response is not as the provider writes one ({error})") from None
            row.model = whole.model or row.model
            row.usage = whole.usage if whole.usage and whole.usage.input else row.usage
            row.reply = read_reply(response)
        index = len(self._rows)
        self._rows.append(row)
        self._joined.append(index)
        if row.session:
            self._join(index, ("session", row.session))
        is_conversation = isinstance(history, list) and any(isinstance(one, dict) for one in history)
        self._add_tool_calls(index, history if is_conversation else [], reply)  # an embedding's input is texts

    def _add_tool_calls(self, index: int, history: list[Any], reply: list[Any]) -> None:
        row = self._rows[index]
        conversation = RecordedRun("", "", "")
        replies = add_messages(conversation, history, None)
        earlier = len(conversation.tools)
        add_messages(conversation, reply, None)
        # Short ids are told apart by all that led to them.
        context = hash(json.dumps(history[: replies[0]] if replies else history))
        for place, call in enumerate(conversation.tools.values()):
            key: Hashable = call.asked.id
            if not is_unique(call.asked.id):
                context = hash((context, call.asked.name, json.dumps(call.asked.arguments, sort_keys=True)))
                key = context
            if place >= earlier:  # a reply's call is a new one, even if another conversation went the same way
                self._replied[key] += 1
                key = (key, self._replied[key])
                row.own_calls.append(key)
            else:
                key = (key, self._replied[key] or 1)
                if key not in self._tools:
                    row.earlier_calls.append(key)
            if self._tools.setdefault(key, call).result is None:
                self._tools[key] = call
            self._join(index, key)

    def _join(self, index: int, key: Hashable) -> None:
        first, other = sorted((self._run_of(self._first_row.setdefault(key, index)), self._run_of(index)))
        self._joined[other] = first

    def _run_of(self, index: int) -> int:
        while self._joined[index] != index:
            self._joined[index] = self._joined[self._joined[index]]
            index = self._joined[index]
        return index

    def end(self) -> Records:
        """The spans of every run."""
        by_run: dict[int, list[LoggedRequest]] = {}
        for index, row in enumerate(self._rows):
            by_run.setdefault(self._run_of(index), []).append(row)
        for index, rows in by_run.items():
            yield from self._run(index, sorted(rows, key=lambda row: row.start or 0)).spans()

    def _run(self, index: int, rows: list[LoggedRequest]) -> RecordedRun:
        first = rows[0]
        run = RecordedRun(first.file_name, made_up_id(first.file_name, first.name, index), first.name, first.session)
        owned = {key for row in rows for key in row.own_calls}
        for row in rows:
            run.advance(row.start)
            self._copy_calls(run, (key for key in row.earlier_calls if key not in owned))
            run.advance(row.end or row.start)
            call = run.add_model_call(row.model, row.usage, row.cost)
            call.reply = row.reply
            call.failure = row.failure
            self._copy_calls(run, iter(row.own_calls))
        run.failure = rows[-1].failure
        return run

    def _copy_calls(self, run: RecordedRun, keys: Iterator[Hashable]) -> None:
        for key in keys:
            logged = self._tools.pop(key)
            call = run.add_tool_call(logged.asked)
            call.result = logged.result
            call.failure = logged.failure


def _request_of(row: Json) -> Any:
    request = members_of(parsed(row.get("request"))) or row
    return members_of(parsed(request.get("body"))) or request


def _http_error(row: Json) -> str | None:
    status = count(first_of({**members_of(row.get("response")), **row}, "status_code", "statusCode", "status"))
    return f"HTTP {status}" if status >= 400 else None


def _response_of(row: Json) -> Any:
    response = parsed(row.get("response", row))
    return parsed(members_of(response).get("body", response))
