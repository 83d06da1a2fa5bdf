"""Keep a fork from doing again what the run did through its writing tools."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, Final

import msgspec
from langchain_core.messages import AIMessage, ToolMessage

from reknit.guard.errors import ReknitError
from reknit.guard.plans.files import recorded_writes
from reknit.guard.runs import RunState
from reknit.guard.tool_calls.gate import Interceptor, ToolCall
from reknit.integrations.langgraph.journal import thread_writes
from reknit.rewind.fork.thread_patches import is_other_work
from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.visits import ThreadTurn
from reknit.rewind.records import ForkWrite
from reknit.rewind.values import AMPLE, plain

UNGUARDED_WRITES_NOTE: Final = (
    "Reknit holds back only tools: LangChain's, and functions marked @reknit.tool. Whatever a node does by itself "
    "(HTTP, SQL, files, subprocesses) and tools that a provider hosts happen again in a fork."
)

Key = tuple[str, bytes]
Recorded = Mapping[Key, list[tuple[str | None, Any]]]  # each result in order, with the task that got it if known


class WriteRefused(ReknitError):
    """A write that a fork may neither make nor answer from the record."""

    reason = "fork"


def _key(tool: str, arguments: Any) -> Key:
    return tool, msgspec.json.encode(plain(arguments), order="sorted")


def recorded_calls(history: History, turn: ThreadTurn) -> Recorded:
    """The results of a turn's tool calls: from its messages, and its journal, which knows calls made by code."""
    in_messages: defaultdict[Key, list[tuple[str | None, Any]]] = defaultdict(list)
    asked: dict[str | None, Key] = {}
    earlier_turns = _messages(turn.points[0].state.values())
    answered = {one.tool_call_id for one in earlier_turns if isinstance(one, ToolMessage)}
    # A subgraph's own steps come first, since its node writes all their messages again.
    for visit in sorted(turn.visits, key=lambda visit: bool(visit.inner)):
        for message in _messages(value for _, value in visit.writes):
            if isinstance(message, AIMessage):
                for call in message.tool_calls:
                    key = _key(call["name"], call["args"])
                    if not visit.inner and asked.get(call["id"], key) != key:
                        answered.discard(call["id"] or "")  # some providers number each reply's calls from 0
                    asked[call["id"]] = key
            elif isinstance(message, ToolMessage) and message.tool_call_id not in answered:
                answered.add(message.tool_call_id)
                result = message.content if message.artifact is None else (message.content, message.artifact)
                if message.tool_call_id in asked:
                    in_messages[asked[message.tool_call_id]].append((visit.task, result))
    in_journal: defaultdict[Key, list[tuple[str | None, Any]]] = defaultdict(list)
    journal = [write for run in history.runs_of(turn) for write in recorded_writes(run.id)]
    for write in (*journal, *thread_writes(history.saver, history.target.thread)):
        if write.recorded and write.state not in ("begun", "failed", "unknown"):
            in_journal[_key(write.tool, write.arguments)].append((None, write.result))
    return {**in_journal, **in_messages}


def _messages(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list) else [value]


class WriteInterceptor(Interceptor):
    """Answers a writing tool from the record, lets it run if it is allowed by name, and otherwise stops the fork."""

    def __init__(self, recorded: Recorded, kept: Collection[str], allow: Collection[str]) -> None:
        self.seen: list[ForkWrite] = []
        self.allow = allow
        self._lock = threading.Lock()
        # Results from before the fork point are spent, but the last one stands for any further repeat.
        self._results = {
            key: [result for task, result in calls if task not in kept] or [calls[-1][1]]
            for key, calls in recorded.items()
        }

    def note(self, call: ToolCall, handling: Any) -> None:
        """Record how a writing call was handled."""
        self.seen.append(ForkWrite(tool=call.name, arguments=plain(call.arguments, AMPLE), handling=handling))

    def before(self, call: ToolCall) -> None:
        """Let a call run, give it its recorded result, or stop the fork."""
        if call.options.read_only:
            return
        with self._lock:
            results = self._results.get(_key(call.name, call.arguments))
            handling: Any = "replayed" if results else "refused"
            if call.name in self.allow:
                handling = "ran"
            self.note(call, handling)
            if handling == "replayed" and results:
                call.answer(deepcopy(results.pop(0) if len(results) > 1 else results[0]))
        if handling == "refused":
            others = any(tool == call.name for tool, _ in self._results)
            raise call.run.latch(
                WriteRefused(
                    f"the writing tool {call.name} was not run, as the run has no recorded call of it"
                    f"{' with these arguments' if others else ''}. Allow it by name (--allow {call.name}) to let it "
                    "run, or mark it read_only if it changes nothing"
                )
            )


class RunlessWriteBlocker(Interceptor):
    """Refuses writing calls outside any run while a fork shares the process, as they may be its work."""

    def __init__(self, fork: RunState, writes: WriteInterceptor) -> None:
        self._fork = fork
        self._writes = writes

    def before(self, call: ToolCall) -> None:
        """Refuse a writing call and stop the fork, unless the call is allowed or is other work."""
        if call.options.read_only or call.name in self._writes.allow or is_other_work():
            return
        # Nor does it get a recorded result, which would be a lie if the call is production's.
        self._writes.note(call, "refused")
        message = (
            f"the writing tool {call.name} was not run: the thread {threading.current_thread().name!r} called it "
            "outside any run while a fork was under way, so it may be the fork's work. If it is, fork in a subprocess "
            "(Rewind.isolated); if not, make the call inside reknit.run"
        )
        self._fork.latch(WriteRefused(message))
        raise WriteRefused(message)
