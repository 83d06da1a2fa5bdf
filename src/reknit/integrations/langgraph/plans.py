"""A graph that runs under a plan pauses by its own interrupts, and rolls back through its own checkpointer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial, wraps
from hashlib import blake2b
from types import ModuleType
from typing import Any, Final

from reknit.common.coroutines import in_thread
from reknit.common.time import rfc3339
from reknit.guard.active import active_guard
from reknit.guard.plans import approvals, attempts, entries, rollback, runner
from reknit.guard.plans.entries import CheckpointSaved, Write
from reknit.guard.plans.journal import Journal
from reknit.guard.runs import open_frame
from reknit.guard.telemetry.spans import LiveSpan
from reknit.integrations.langgraph import PATCH
from reknit.integrations.langgraph.journal import MethodCaller, ThreadStore
from reknit.protocol import plan_names
from reknit.protocol.approvals import Question, State

_DECISIONS: Final[dict[str, State]] = {
    **dict.fromkeys(("approve", "approved", "yes", "true"), "approved"),
    **dict.fromkeys(("reject", "rejected", "no", "false"), "rejected"),
}


def patch(module: ModuleType) -> None:
    """Patch `langgraph.pregel.main`."""
    graph = module.Pregel
    graph.stream = _planned(graph.stream, _PlannedThread.stream)
    graph.astream = _planned(graph.astream, _PlannedThread.astream)


def _planned(stream: Callable[..., Any], follow: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(stream)
    def planned(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        thread = _thread(self, config) if PATCH.enabled else None
        if thread is None:
            return stream(self, input, config, **options)
        return follow(thread, partial(stream, self, **_durably(options)), input)

    return planned


def _durably(options: dict[str, Any]) -> dict[str, Any]:
    """A write is known again by its task, whose id comes from a checkpoint that must outlive a crash.

    It also keeps checkpoints fit to go back to: one saved in the background can list a join's branch too early.
    """
    return {**options, "durability": "sync"}


def _task() -> Mapping[str, Any]:
    """The configuration of the node under way, if there is one."""
    from langgraph.config import get_config

    with suppress(RuntimeError):
        configured = get_config().get("configurable") or {}
        if "checkpoint_map" in configured:
            return configured
    return {}


def _thread(graph: Any, config: Any) -> "_PlannedThread | None":
    attempt = attempts.attempt_in(open_frame())
    if attempt is None or not attempt.plan_state.live or attempt.plan_state.plan is None or _task():
        return None
    from langgraph._internal._config import ensure_config

    plan_state = attempt.plan_state
    config = ensure_config(graph.config, config)
    thread = config["configurable"].get("thread_id")
    if thread is None or graph.checkpointer in (None, True, False):
        return None
    with plan_state.lock:
        if plan_state.host is None and (plan_state.journal.empty or plan_state.thread == str(thread)):
            plan_state.thread = str(thread)
            plan_state.callable_again = False
            return _PlannedThread(graph, config, attempt)
    active_guard().warn(
        "a plan lives with a LangGraph thread only if its run has no key, one thread, and no write before the graph"
    )
    return None


class _PlannedThread:
    """One invocation of a graph on a thread whose checkpointer keeps the plan's journal."""

    def __init__(self, graph: Any, config: Any, attempt: attempts.PlanAttempt) -> None:
        self._graph = graph
        self._config = config
        self._attempt = attempt
        self._plan_state = attempt.plan_state
        self._call = MethodCaller(None)
        self._target: Any = None

    def stream(self, start: Callable[..., Iterator[Any]], input: Any) -> Iterator[Any]:
        try:
            input = self._enter(input)
            while True:
                try:
                    yield from start(input, self._config)
                except Exception:
                    if not self._plan_state.rollback_due:
                        raise
                if not self._plan_state.rollback_due:
                    return
                input = self._roll_back()
        finally:
            self._leave()

    async def astream(self, start: Callable[..., Any], input: Any) -> AsyncIterator[Any]:
        self._call = MethodCaller(asyncio.get_running_loop())
        try:
            input = await in_thread(partial(self._enter, input))
            while True:
                try:
                    async with aclosing(start(input, self._config)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                except Exception:
                    if not self._plan_state.rollback_due:
                        raise
                if not self._plan_state.rollback_due:
                    return
                input = await in_thread(self._roll_back)
        finally:
            await in_thread(self._leave)

    def _enter(self, input: Any) -> Any:
        from langgraph.types import Command

        plan_state = self._plan_state
        resuming = input is None or isinstance(input, Command)
        assert plan_state.plan is not None and plan_state.thread is not None
        terms = ascii((plan_state.plan.goal, plan_state.plan.steps, plan_state.plan.totals))
        plan = blake2b(terms.encode(), digest_size=8).hexdigest()
        plan_state.host = self
        with plan_state.recording():
            plan_state.take_up(
                ThreadStore(self._graph.checkpointer, plan_state.thread, self._call, plan, resuming=resuming)
            )
        runner.take_up(plan_state)
        if not resuming:
            for asked in approvals.open_questions(plan_state):
                approvals.answer_here(plan_state, asked, "withdrawn")
            plan_state.note(entries.NewTurn())
            plan_state.guide()
        return self._without_answers(input) if isinstance(input, Command) else input

    def _without_answers(self, command: Any) -> Any:
        """Take our answers out, so that none is mistaken for the answer to one of the graph's own interrupts."""
        waiting = {asked.question.id: asked for asked in approvals.open_questions(self._plan_state)}
        given = command.resume
        rest = None
        if isinstance(given, Mapping) and not waiting.keys().isdisjoint(given):
            answers = {id: given[id] for id in waiting if id in given}
            rest = {id: value for id, value in given.items() if id not in waiting} or None
        elif waiting and _decision(given):
            ours = {asked.question.id for asked in self._plan_state.journal.questions.values()}
            if len(waiting) > 1 or any(one.id not in ours for one in self._state(None).interrupts):
                raise ValueError("several questions wait; answer with Command(resume={interrupt.id: True})")
            answers = dict.fromkeys(waiting, given)
        else:
            return command
        for id, answer in answers.items():
            decision = _decision(answer)
            if decision is None:
                raise ValueError(f"answer an approval with True or False, not {answer!r}")
            approvals.answer_here(self._plan_state, waiting[id], decision)
        return replace(command, resume=rest) if rest or command.update or command.goto else None

    def _roll_back(self) -> Any:
        """Gives the input with which the graph goes on."""
        self._attempt.refusal = None  # the graph has ended its tasks
        rollback.roll_back(self._plan_state)
        return None

    def _leave(self) -> None:
        plan_state = self._plan_state
        plan_state.host = None
        plan_state.paused = any(asked.question.kind == "call" for asked in approvals.open_questions(plan_state))
        if plan_state.journal.rollbacks and not (plan_state.paused or plan_state.journal.unresolved):
            plan_state.paused = bool(self._state(None).tasks)  # it has not recovered until the graph has ended
        if plan_state.journal.store is not None:
            plan_state.note(entries.ProcessLeft())

    def whereabouts(self) -> tuple[str, str]:
        task = _task()
        return (task["checkpoint_ns"], task["checkpoint_map"][""]) if task else ("", "")

    def pause(self, question: Question) -> None:
        """Interrupt the graph, but only where the plan asks: an application under a cure expects no interrupt."""
        from langgraph.errors import GraphInterrupt
        from langgraph.types import Interrupt

        if self._plan_state.plan is not None and self._plan_state.plan.ask and _task():
            deadline = next(
                one.deadline for one in approvals.open_questions(self._plan_state) if one.question is question
            )
            shown = {name: getattr(question, name) for name in ("tool", "arguments", "explanation", "score")}
            value = {"reknit_approval": question.id, **shown, "expires_at": rfc3339(deadline)}
            raise GraphInterrupt((Interrupt(value=value, id=question.id),))

    def writes_to_undo(self, journal: Journal) -> list[Write]:
        """Back to before the step that decided on the call: the one before it, or else the model's turn."""
        assert journal.rolling_back is not None
        places = set()
        snapshot = self._state(None)
        origin = journal.rolling_back.place or _id(snapshot)
        while snapshot is not None and _id(snapshot) > origin:  # ids rise with time
            places.add(_id(snapshot))
            snapshot = self._parent(snapshot)
        target = self._state(origin)
        places.add(origin)
        # Never into an earlier turn, nor further than the last rollback went.
        while _source(target) not in ("input", "fork"):
            parent = self._parent(target)
            if parent is None or _source(parent) == "input":
                break
            target = parent
            places.add(_id(target))
            if not _holds_tool_calls(target.values):
                break
        self._target = target
        return [call for call in journal.calls if call.began.place in places]

    def restore(self) -> CheckpointSaved:
        """A copy becomes the thread's head, so that a crash from here on resumes on the right side."""
        plan_state = self._plan_state
        span = LiveSpan(plan_names.CHECKPOINT_CREATED, {})
        self._call(self._graph, "update_state", self._target.config, None, "__copy__")
        self._config = self._at(None)
        label = f"before {', '.join(dict.fromkeys(self._target.next)) or 'the end'}"
        saved = CheckpointSaved(
            _id(self._target), plan_state.run.id, label, entries.NULL, plan_state.journal.step, True, 0
        )
        plan_state.emit_checkpoint(span, saved)
        return saved

    def _at(self, checkpoint: str | None) -> dict[str, Any]:
        configured = {key: value for key, value in self._config["configurable"].items() if key != "checkpoint_id"}
        configured["checkpoint_ns"] = ""
        if checkpoint:
            configured["checkpoint_id"] = checkpoint
        return {**self._config, "configurable": configured}

    def _state(self, checkpoint: str | None) -> Any:
        return self._call(self._graph, "get_state", self._at(checkpoint))

    def _parent(self, snapshot: Any) -> Any:
        return snapshot.parent_config and self._state(snapshot.parent_config["configurable"]["checkpoint_id"])


def _id(snapshot: Any) -> str:
    return str(snapshot.config["configurable"]["checkpoint_id"])


def _source(snapshot: Any) -> str:
    return str(snapshot.metadata.get("source"))


def _holds_tool_calls(values: Any) -> bool:
    messages = values.get("messages") if isinstance(values, Mapping) else None
    return isinstance(messages, list) and bool(messages) and bool(getattr(messages[-1], "tool_calls", None))


def _decision(answer: object) -> State | None:
    return _DECISIONS.get(str(answer).strip().lower()) if isinstance(answer, bool | str) else None
