"""mini-SWE-agent's `.traj.json` files."""

import json
import re
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, made_up_id
from reknit.evidence.files.messages import AskedCall, Message, read_message, texts_of
from reknit.evidence.files.runs import RecordedRun
from reknit.evidence.files.usage import find_usage
from reknit.formats.members import members_of
from reknit.formats.protojson import items
from reknit.formats.turns import ToolResult

_COMMAND: Final = re.compile(r"```(?:bash|mswea_bash_command)[ \t]*\n(.*?)\n```", re.DOTALL)
_EXIT_CODE: Final = re.compile(r"<returncode>(-?\d+)</returncode>")


class _Stats(Struct):
    instance_cost: Amount | None = None
    api_calls: Count | None = None


class _Info(Struct):
    model_stats: _Stats = field(default_factory=_Stats)
    exit_status: str | None = None
    config: Json | None = None


class _Trajectory(Struct):
    messages: list[Json]
    info: _Info = field(default_factory=_Info)
    instance_id: str | None = None


class MiniSweAgent(FileReader):
    """Reads one run. Its one tool is bash, which the model calls as a function or in a block of its text."""

    name = "mini-swe-agent"

    def claims(self, document: Json) -> bool:
        """By the format that it names; before it did, by its commands' results."""
        return str(document.get("trajectory_format")).startswith(self.name) or has_results(document.get("messages"))

    def accepts(self, document: Json) -> bool:
        """Also a file from before it named its format."""
        return "messages" in document

    def read(self, document: Json, place: Place) -> Records:
        """The run's spans."""
        raw = msgspec.convert(document, _Trajectory, strict=False)
        model = members_of((raw.info.config or {}).get("model")).get("model_name")
        run = RecordedRun(self.name, made_up_id(json.dumps(raw.messages)), raw.instance_id or place.file_name)
        for given in raw.messages:
            if given.get("object") == "response":
                _add_response(run, given, model)
            else:
                _add_message(run, read_message(given), model)
        stats = raw.info.model_stats
        run.match_totals(model, stats.api_calls, None, stats.instance_cost)
        if raw.info.exit_status not in (None, "", "Submitted"):
            run.failure = raw.info.exit_status
        return run.spans()


def has_results(messages: Any) -> bool:
    """Whether messages begin as its own do, with the result of a command in a user's message."""
    for message in messages[2:8] if isinstance(messages, list) else ():
        if isinstance(message, dict) and message.get("role") == "user":
            return _EXIT_CODE.match(str(texts_of(message.get("content")))) is not None
    return False


def _add_response(run: RecordedRun, response: Json, model: Any) -> None:
    """With the Responses API, it keeps the whole response as the message."""
    calls = [call for item in items(response.get("output")) for call in read_message(item).calls]
    run.add_message(Message(response, by_agent=True, is_item=False, calls=calls, results=[]), model)


def _add_message(run: RecordedRun, message: Message, model: Any) -> None:
    extra = members_of(message.fields.get("extra"))
    text = str(texts_of(message.fields.get("content")))
    if message.by_agent:
        run.add_message(message._replace(calls=message.calls or _commands(extra, text), is_item=False), model)
        return
    usage, answered_by, cost = find_usage(message.fields)
    if usage or cost:  # a reply that could not be parsed is kept with the complaint about it
        run.add_model_call(answered_by or model, usage, cost)
        return
    printed = _EXIT_CODE.search(text)
    failed = bool(extra.get("returncode", printed and printed[1] != "0"))
    results = message.results or [ToolResult(None, None, text)]
    run.add_message(message._replace(results=[result._replace(failed=failed) for result in results]))


def _commands(extra: Any, text: str) -> list[AskedCall]:
    """Version 1 does not list a reply's actions, and runs its block only if there is just one."""
    blocks = _COMMAND.findall(text) if "actions" not in extra else []
    commands = [members_of(action).get("command") for action in items(extra.get("actions"))]
    return [AskedCall("", "bash", {"command": command}) for command in (blocks if len(blocks) == 1 else commands)]
