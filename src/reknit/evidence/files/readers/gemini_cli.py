"""Gemini CLI's session files, from `~/.gemini/tmp`: one document, or JSON Lines in newer versions."""

import re
from collections.abc import Callable, Hashable
from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import label
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Count, Moment, hex_id, is_unique, made_up_id
from reknit.evidence.files.messages import AskedCall, read_message, texts_of
from reknit.evidence.files.runs import RecordedRun, spans_of
from reknit.evidence.files.unread import holds_calls
from reknit.formats import Usage
from reknit.formats.gemini import GEMINI
from reknit.formats.members import members_of

_SERVICE: Final = "gemini-cli"
_SHELL: Final = "run_shell_command"
# What it writes below a command's output. The process's id differs each time, and would hide a loop.
_PROCESS: Final = re.compile(r"\nProcess Group PGID: .*")
_EXIT_CODE: Final = re.compile(r"\nExit Code: (-?\d+)(?:\n(?:Signal|Background PIDs): .*)*(?:\n</\w+>)?\Z")


class _Tokens(Struct):
    input: Count | None = None
    output: Count | None = None
    cached: Count | None = None
    thoughts: Count | None = None
    tool: Count | None = None


class _ToolCall(Struct, rename="camel"):
    name: str = "unknown"
    id: str = ""
    args: Json | None = None
    result: Any = None
    result_display: Any = None
    status: str | None = None
    timestamp: Moment | None = None


class _Message(Struct, rename="camel"):
    type: str
    id: str | None = None
    timestamp: Moment | None = None
    model: str | None = None
    content: Any = None
    tokens: _Tokens | None = None
    tool_calls: list[_ToolCall] | None = None


class GeminiCli(FileReader):
    """Reads a session, or one of its lines. A message is written again, whole, each time that it gains something."""

    name = _SERVICE
    has_other_documents = True

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._runs: dict[str, RecordedRun] = {}
        self._session: str | None = None
        self._messages: dict[Hashable, _Message] = {}
        self._seen: set[Hashable] = set()  # a session that is resumed in a newer version is copied to a new file

    def claims(self, document: Json) -> bool:
        """By the project's hash beside the session's id, or by a reply; and then by the shapes of the next lines."""
        if ("sessionId" in document and "projectHash" in document) or document.get("type") == "gemini":
            return True
        is_line = "$set" in document or "$rewindTo" in document or ("id" in document and "type" in document)
        return is_line and self._session is not None

    def read(self, document: Json, place: Place) -> Records:
        """The tool calls of the session before, if this begins another. What was rewound was paid for, and stays."""
        if "projectHash" in document:
            yield from self.end_list()
            self._session = str(document["sessionId"])
            self._add(document.get("messages") or [])
        elif "$set" in document:  # the history as the model now sees it, with summaries that no call wrote
            self._add(members_of(document["$set"]).get("messages") or [], only_counted=True)
        elif "type" in document:
            self._session = self._session or str(place.path)
            self._add([document])

    def _add(self, documents: Any, *, only_counted: bool = False) -> None:
        for document in documents if isinstance(documents, list) else [documents]:
            message = msgspec.convert(document, _Message, strict=False)
            key = message.id if is_unique(message.id or "") else (message.id or len(self._messages), message.timestamp)
            if message.type not in ("gemini", "user", "info", "error", "warning") and (
                message.model or holds_calls(document)
            ):
                raise ValueError(f"a message of the type {message.type[:40]!r} holds calls, and is not known")
            if not only_counted or (message.tokens and key not in self._messages):
                self._messages[key] = message

    def end_list(self) -> Records:
        """The session's tool calls."""
        session = self._session
        messages = self._messages
        self._session = None
        self._messages = {}
        if session is None:
            return ()
        run = self._runs.setdefault(
            session, RecordedRun(_SERVICE, hex_id(session, 16) or made_up_id(session), _SERVICE, session)
        )
        for key, message in messages.items():
            seen_as = key if isinstance(key, str) else (session, key)
            if seen_as not in self._seen:
                self._seen.add(seen_as)
                run.advance(message.timestamp)
                if message.type == "gemini":
                    _add_reply(run, message)
        return run.answered_spans()

    def end(self) -> Records:
        """The runs and their model calls."""
        return spans_of(self._runs.values())


def _add_reply(run: RecordedRun, message: _Message) -> None:
    reply = run.add_model_call(message.model, _usage(message.tokens or _Tokens())).reply
    logged = message.tool_calls or []
    reply.has_more = bool(logged)
    reply.add_text(texts_of(message.content))
    calls = [run.add_tool_call(AskedCall(one.id, label(one.name), one.args or {})) for one in logged]
    for call, one in zip(calls, logged, strict=True):
        if one.result is not None or one.status == "error":
            run.advance(one.timestamp)
            result, failed = _command_output(_result(one)) if one.name == _SHELL else (_result(one), False)
            run.settle(call, result, failed=failed or one.status == "error")


def _usage(tokens: _Tokens) -> Usage | None:
    if not (tokens.input or tokens.output):  # it writes zeros for what it was not told
        return None
    return GEMINI.read_usage(
        {
            "promptTokenCount": tokens.input,
            "candidatesTokenCount": tokens.output,
            "cachedContentTokenCount": tokens.cached,
            "thoughtsTokenCount": tokens.thoughts,
            "toolUsePromptTokenCount": tokens.tool,
        }
    )


def _command_output(result: Any) -> tuple[Any, bool]:
    """A command's result without its process's id, and whether the command failed, which the status does not say."""
    text = members_of(result).get("output", result)
    if not isinstance(text, str):
        return result, False
    text = _PROCESS.sub("", text)
    code = _EXIT_CODE.search(text)
    return text, code is not None and code[1] != "0"


def _result(call: _ToolCall) -> Any:
    """It may be kept with the results of the calls beside it."""
    results = read_message({"role": "user", "parts": call.result}).results
    own = [result for result in results if result.call_id == call.id] or results
    content = own[0].content if own else call.result or call.result_display
    return members_of(content).get("error") or content if call.status == "error" else content
