"""Runs for agents that have no SDK: when one begins, which calls belong to it, and when it has ended."""

import heapq
import random
from asyncio import CancelledError
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from time import time_ns
from typing import Final

from reknit.formats.answers import Answer
from reknit.gateway.conversations import History, WaitingList
from reknit.gateway.identity import Identity
from reknit.gateway.retries import RetryWaits
from reknit.gateway.tools import AwaitedCalls, SeenTools
from reknit.guard.blocks import Block
from reknit.guard.errors import ReknitError
from reknit.guard.limits.budgets import Limit
from reknit.guard.runs import Frame
from reknit.guard.state import GuardState
from reknit.protocol import names
from reknit.protocol.gateway import scope_name

CLIENT_RUN: Final = "reknit.gateway.client_run"  # on a run's span: the id that its client gave it
MOST_CONVERSATIONS: Final = 50_000
MOST_WAITING_RUNS: Final = 20_000
QUIET_SECONDS: Final = 3.0  # after an answer, in which a run that its client names may go on


@dataclass(slots=True, eq=False)
class FollowedRun:
    """A run as its client sees it. The guard's run is closed when the client is quiet, and another may follow."""

    session: str | None
    is_named: bool
    block: Block | None = None  # while it is open
    first_limit: Limit | None = None  # with the stop, what binds it if its client goes on after it was closed
    stop: ReknitError | None = None
    calls_under_way: int = 0
    waiting: list["Continuation"] = field(default_factory=list)  # its answers whose tools' results have not come
    error: BaseException | None = None  # of its latest call
    awaited_retry: int | None = None  # the count of retries in that call, while it waits for another
    quiet_since: int = 0  # in nanoseconds
    due: float | None = None  # when it is closed, by the guard's clock


@dataclass(slots=True, eq=False)
class Continuation:
    """The point of a conversation from which a later request may go on."""

    session: str | None
    run: FollowedRun | None = None  # if that has not ended here
    awaited: AwaitedCalls | None = None
    failed_request: int | None = None  # the key of a request from here that failed, and may be sent again


@dataclass(slots=True)
class Visit:
    """One request's place in a run. Tell the tracker once how it ended."""

    run: FollowedRun
    frame: Frame
    identity: Identity
    history: History | None
    keys: Sequence[int]  # of the answer that it goes on from
    is_followed: bool  # the gateway passed that answer on
    is_first: bool  # it opened the guard's run


class RunTracker:
    """Puts one service's requests into runs. It does no I/O: call `close_due` now and then.

    Args:
        guard: The service's guard.
        tool_timeout: The seconds for which a run waits for a tool's result.
        shared: A limit on all runs together.
    """

    def __init__(self, guard: GuardState, tool_timeout: float, shared: Limit | None = None) -> None:
        self.tool_timeout = tool_timeout
        self._guard = guard
        self._shared = shared
        self._tools = SeenTools()
        self._retries = RetryWaits()
        self._continuations = WaitingList[Continuation](MOST_CONVERSATIONS)
        self._named: OrderedDict[tuple[str | None, str], FollowedRun] = OrderedDict()
        self._quiet: dict[FollowedRun, None] = {}
        self._deadlines: list[tuple[float, int, FollowedRun]] = []
        self._serial = count()

    def enter(self, identity: Identity, history: History | None) -> Visit:
        """Place a request in its run, and record the tools whose results it brings."""
        keys = _within(identity, history.keys_of_last_answer()) if history else []
        found = self._continuations.take(keys)
        is_followed = found is not None
        if history and found is None and (identity.retries or identity.session):
            found = self._continuations.take(_within(identity, [history.key_of_request()]))
        is_retry = found is not None and found.failed_request is not None
        if history and found and is_retry and found.failed_request != history.key_of_request():
            found.run = None  # the user has said something else
        awaited = found.awaited if found else None
        if found and found.run and found in found.run.waiting:
            found.run.waiting.remove(found)
        if history and found is None and history.last_answer is not None:
            awaited = AwaitedCalls(history.last_answer.awaited_calls(), None, history.undeclared(history.last_answer))

        run = self._run_for(identity, found, is_conversation=history is not None)
        is_first = run.block is None
        frame = self._frame_of(run, identity)
        run.calls_under_way += 1
        run.awaited_retry = None
        self._retries.seen(identity.retries)
        run.due = None
        self._quiet.pop(run, None)
        if history and awaited:
            try:
                self._tools.record(frame, awaited, history.results)
            except Exception as error:
                self._guard.fault("recording a conversation's tools", error)
        return Visit(run, frame, identity, history, keys, is_followed, is_first)

    def answered(self, visit: Visit, answer: Answer | None, *, is_final: bool = False) -> None:
        """End a request that the model answered. With `is_final`, a tool call may be only the answer's form."""
        run = visit.run
        run.error = None
        wait = QUIET_SECONDS if run.is_named else 0.0
        try:
            if visit.history is not None and answer is not None:
                onward = Continuation(run.session)
                self._continuations.add(onward, _within(visit.identity, visit.history.keys_of_next_answer(answer)))
                if calls := answer.awaited_calls():
                    onward.run = run
                    onward.awaited = AwaitedCalls(calls, time_ns(), visit.history.undeclared(answer))
                    wait = QUIET_SECONDS
                    if not (is_final or self._tools.are_final(calls)):
                        run.waiting.append(onward)
        except Exception as error:
            self._guard.fault("following a conversation", error)
        self._leave(run, wait)

    def failed(self, visit: Visit, error: BaseException, retry_after: float | None) -> None:
        """End a request that brought no answer. `retry_after` is None if no client would send it again by itself."""
        run = visit.run
        run.error = error
        identity = visit.identity
        # Without one of these, a retry cannot be told from another user who opens with the same words.
        is_known_again = visit.is_followed or identity.retries is not None or identity.session is not None
        if visit.history is not None and is_known_again:
            key = visit.history.key_of_request()
            keys = visit.keys if visit.is_followed else _within(identity, [key])
            self._continuations.add(Continuation(run.session, run, failed_request=key), keys)
        wait = QUIET_SECONDS if run.is_named else 0.0
        if retry_after is not None and (is_known_again or run.is_named):
            wait = max(wait, self._retries.seconds(identity.retries, retry_after))
            run.awaited_retry = identity.retries
        self._leave(run, wait)

    def close_due(self) -> None:
        """Close the runs that have been quiet for too long."""
        now = self._guard.clock()
        while self._deadlines and self._deadlines[0][0] <= now:
            due, _, run = heapq.heappop(self._deadlines)
            if run.due == due:
                self._retries.gave_up(run.awaited_retry)
                self._close(run)
        if len(self._deadlines) > 4 * len(self._quiet) + 1000:  # most are of runs that have gone on since
            self._deadlines = [entry for entry in self._deadlines if entry[2].due == entry[0]]
            heapq.heapify(self._deadlines)

    def close_all(self) -> None:
        """Close every run that has no call under way."""
        for run in list(self._quiet):
            self._close(run)

    def _run_for(self, identity: Identity, found: Continuation | None, *, is_conversation: bool) -> FollowedRun:
        session = identity.session or (found.session if found else None)
        if session is None and is_conversation:
            session = f"conversation-{random.getrandbits(64):016x}"
        if identity.run is None:
            return found.run if found and found.run else FollowedRun(session, is_named=False)
        name = (identity.session, identity.run)
        run = self._named.pop(name, None)
        # Some clients start a trace for each request, so a trace that is new does not break off a run.
        if run is None and found and found.run and identity.is_run_a_trace:
            run = found.run
        self._named[name] = run = run or FollowedRun(session, is_named=True)
        if len(self._named) > MOST_CONVERSATIONS:
            self._named.popitem(last=False)
        return run

    def _frame_of(self, run: FollowedRun, identity: Identity) -> Frame:
        if run.block is not None and run.block.frame is not None:
            return run.block.frame
        is_session_charged = self._is_own(identity.session_charged)
        run.block = Block(identity.run_name, None if is_session_charged else run.session, guard=self._guard)
        if identity.is_guarded:  # only the gateway's own limits are left to apply
            run.block.leases = ()
            run.block.attributes = {names.REPORTED_ELSEWHERE: True}
        frame = run.block.open_detached(identity.parent)
        if identity.run is not None:
            frame.span.attributes[CLIENT_RUN] = identity.run
        if is_session_charged:
            self._limit_session_unshared(frame, run.session)
        frame.run.is_day_charged = self._is_own(identity.day_charged)
        frame.run.withdraws_tools = True
        frame.run.stop = run.stop
        for limit in (run.first_limit, self._shared):
            if limit is not None:
                frame.tallies += (limit.tally,)
                frame.limits += (replace(limit),)
        return frame

    def _is_own(self, scope: str | None) -> bool:
        return scope is not None and self._guard.scope is not None and scope == scope_name(*self._guard.scope)

    def _limit_session_unshared(self, frame: Frame, session: str | None) -> None:
        """The agent's guard tells the supervisor what the session spends, so this count stays in the gateway."""
        budget = self._guard.settings.session_budget
        if budget is None or session is None:
            return
        tally = self._guard.sessions.tally(f"guarded\n{session}")  # no header holds a line break
        tally.runs += 1
        frame.run.session_tally = tally
        frame.tallies += (tally,)
        frame.limits += (Limit(budget, tally, "the session", frame.run.began),)

    def _leave(self, run: FollowedRun, wait: float) -> None:
        run.calls_under_way -= 1
        if run.calls_under_way:
            return
        run.quiet_since = time_ns()
        if run.waiting:
            wait = self.tool_timeout
        if not wait:
            self._close(run)
            return
        run.due = self._guard.clock() + wait
        self._quiet[run] = None
        heapq.heappush(self._deadlines, (run.due, next(self._serial), run))
        if len(self._quiet) > MOST_WAITING_RUNS:
            self._close(next(iter(self._quiet)))

    def _close(self, run: FollowedRun) -> None:
        block = run.block
        assert block is not None and block.frame is not None
        state = block.frame.run
        error = run.error
        unanswered = [call for one in run.waiting if one.awaited for call in one.awaited.calls]
        if self._tools.were_abandoned(unanswered) and error is None:
            error = CancelledError()
        if run.first_limit is None and (budget := self._guard.settings.budget):
            run.first_limit = Limit(budget, state.tally, "the run", state.began)
        run.stop = state.stop
        run.block = None
        run.error = None
        run.due = None
        run.waiting.clear()
        self._quiet.pop(run, None)
        state.span.ended = run.quiet_since  # the wait for more was no part of it
        with suppress(ReknitError):  # its stop, which the client has been sent
            block.close(error)


def _within(identity: Identity, keys: Sequence[int]) -> Sequence[int]:
    """Keys that no other session's request has."""
    return keys if identity.session is None else [hash((identity.session, key)) for key in keys]
