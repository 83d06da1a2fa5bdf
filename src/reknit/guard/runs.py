"""One run: its sides under each lease, its totals and its latched stop."""

from collections.abc import Iterator, Mapping, MutableSet, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import time_ns
from typing import TYPE_CHECKING, Any, Final

from reknit.guard import state
from reknit.guard.current_frame import CurrentFrame
from reknit.guard.errors import ReknitError
from reknit.guard.limits.budgets import Limit, Tally
from reknit.guard.limits.loops import Loops
from reknit.guard.lost_runs import LostRun, lost
from reknit.guard.outcomes import ACTION, WOULD_EVENT, mark_failed
from reknit.guard.signs.outcome import RunOutcome
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import LiveSpan, attribute, text
from reknit.protocol import names
from reknit.protocol.leases import Lease, Start

if TYPE_CHECKING:
    from reknit.guard.blocks import Block
    from reknit.guard.tool_calls.gate import Interceptor

LINGER_SECONDS: Final = 60.0  # for which the tasks and threads that a run left behind are still taken for its own


class RunState:
    """The guard's record of one run. Users get a `reknit.Run`, which shows a little of it."""

    # Class-level defaults keep a run, which every call outside one also makes, cheap.
    model_calls = 0
    tool_calls = 0
    input_tokens = 0
    output_tokens = 0
    open_calls = 0
    ended_calls = 0
    open_blocks = 0
    jobs = 0  # that it gave to a pool, and that are running
    waits = 0  # for a person
    largest_prompt: int | None = None
    largest_model: str | None = None
    overflowed = False
    has_uncounted_call = False  # one that brought no answer, and may have been billed
    has_limits = False  # a budget, a plan or a key
    withdraws_tools = False  # a proxy cannot keep a tool from running, so it must not offer it
    is_day_charged = False  # in a gateway: the agent's own guard charges its calls to the daily budget
    stop: ReknitError | None = None
    failure: str | None = None
    note: str | None = None  # for the model, with its next call
    guidance: str | None = None  # for the model, with every call after a rollback
    asked_tools: Sequence[str] = ()  # those that its model last asked for, while no tool call has been seen
    loops: Loops | None = None
    ended: float | None = None  # by the guard's clock
    session_tally: Tally | None = None
    opener: int | None = None  # the id of the thread or task that opened it
    lost: LostRun | None = None  # the run, in another process, that this one's work belongs to
    interceptors: Sequence["Interceptor"] = ()
    unreported: Sequence[Lease] = ()  # those whose trials count it only if it calls their targets
    _seen: Sequence[Lease] = ()
    _cures: Sequence[Lease] = ()

    def __init__(
        self,
        guard: GuardState,
        span: LiveSpan,
        name: str | None,
        session: str | None,
        *,
        leases: Sequence[Lease] | None = None,
        attributes: Mapping[str, Any] | None = None,
        left: "Frame | None" = None,
    ) -> None:
        """`leases` replace the supervisor's, with no holdout and no start. `attributes` go on every span.

        `left` is the frame of another run that the code is still in.
        """
        if leases is None and left is not None and left.run.stamps.get(names.FORK_OF):
            # What a fork leaves behind is still a replay, however late: its writes must not get out.
            leases = ()
            attributes = {**(attributes or {}), names.FORK_OF: left.run.stamps[names.FORK_OF]}
            self.interceptors = left.run.interceptors
        if left is not None and name is None:
            left.run.warn_if_outlived()
        self.guard = guard
        self.span = span
        self.name = name
        self.session = session
        self.id = span.id
        self.began = guard.clock()
        self.tally = Tally()
        self.outcome = RunOutcome()
        self.stamps: dict[str, Any] = {names.RUN_ID: self.id}
        self.acted: dict[str, None] = {}
        self.said: MutableSet[str] = set()
        self.failed_calls: dict[object, LiveSpan] = {}  # so that a repeated attempt can link to the one before
        self._sides: dict[str, bool] = {}  # whether it is treated
        self._own_leases = leases
        if name is not None:
            self.stamps[names.RUN_NAME] = name
        if session is not None:
            self.stamps[names.SESSION] = session
        if attributes:
            self.stamps |= {key: attribute(value) for key, value in attributes.items()}
        # The supervisor would miss their spans: it ignores a fork's, and is not sent the others.
        reported = names.FORK_OF not in self.stamps and names.REPORTED_ELSEWHERE not in self.stamps
        with guard.lock:  # so that starts are in the order that runs began
            guard.runs_started += reported
            if reported and name is not None:
                guard.open_runs[self] = None
            held = guard.leases.current() if leases is None and guard.acts else ()
            if held:
                covering = self._take_sides(held, is_starting=True)
                if covering and reported:
                    self._report([lease for lease in covering if lease.reports_at_start(self.id)])
                    self.unreported = [lease for lease in covering if lease.reports_at_target(self.id)]
        span.attributes.update(self.stamps)

    def report_at_target(self, call: Mapping[str, Any]) -> None:
        """Report the run to the trials whose target a call with these attributes has. Hold the guard's lock."""
        if self.withdraws_tools:  # then its side decides whether it calls them
            return
        called = [lease for lease in self.unreported if lease.target == call.get(_key_of_target(lease))]
        self.unreported = [lease for lease in self.unreported if lease not in called]
        self._report(called, at_target=True)

    def _report(self, leases: Sequence[Lease], *, at_target: bool = False) -> None:
        if leases:
            start = Start.under(leases, self.id, self.name, self.session)
            self.guard.starts.append(replace(start, at_target=True) if at_target else start)

    def score(self, name: str, value: float) -> None:
        """Record how good the outcome was, from 0 to 1."""
        emit_score(self.guard, self.stamps, name, value, self.span)

    def fail(self, reason: str) -> None:
        """Count the run as failed, though it raises nothing. The reason is exported."""
        self.failure = text(reason)

    def stop_if_lost(self, left: "Frame | None") -> None:
        """Stop a run that the guard opened by itself, if its work has left a run with limits in another process."""
        self.lost = lost.get()
        if self.lost is None:
            return
        refusal = self.lost.refusal()
        self.guard.warn(str(refusal))
        if self.guard.acts:
            self.stop = refusal

    def binds_calls(self) -> bool:
        """Whether the code that it started is still its own. With limits, that is so for as long as the code runs."""
        if self.ended is None or self.jobs > 0 or self.guard.clock() - self.ended < LINGER_SECONDS:
            return True
        return self.has_limits

    def warn_if_outlived(self) -> None:
        """Say how to mend a worker that is still under the limits of this run, long after it ended."""
        if self.has_limits and self.ended is not None and self.guard.clock() - self.ended >= LINGER_SECONDS:
            self.guard.warn(
                f"a task or thread is making calls long after its run {self.name!r} ended, and that run's limits still"
                " bind it; if it serves other runs, open `with reknit.run(...)` in it for each job"
            )

    def cures(self) -> Sequence[Lease]:
        """The leases that this run is treated with now."""
        if self._own_leases is not None:
            return self._own_leases
        held = self.guard.leases.current() if self.guard.acts else ()
        if held is not self._seen:
            with self.guard.lock:
                self._take_sides(held)
        return self._cures

    def _take_sides(self, held: Sequence[Lease], *, is_starting: bool = False) -> list[Lease]:
        covering = [lease for lease in held if lease.covers(self.name, self.session)]
        if is_starting:
            covering = [self.guard.leases.for_session(lease, self.session) for lease in covering]
        else:  # a cure is urgent, but a rollout does not change a run that is under way
            covering = [lease for lease in covering if not lease.keeps_sides or lease.id in self._sides]
        for lease in covering:
            if lease.id not in self._sides:
                treated = not lease.holds_out(self.id, self.session)
                self._sides[lease.id] = treated
                key = names.TREATED if treated else names.HOLDOUT
                same_side = [id for id, side in self._sides.items() if side is treated]
                self.stamps = {**self.stamps, key: ",".join(same_side)}
        self._cures = [lease for lease in covering if self._sides[lease.id]]
        self._seen = held
        return covering

    def cured(self, span: LiveSpan, cure: str, change: str, lease: Lease | None = None) -> None:
        """Say on a span what the guard changed, under a lease or as the code asked."""
        details = {names.CURE: cure, names.CHANGE: change}
        if lease is not None:
            self.acted[lease.id] = None
            details[names.LEASE] = lease.id
        span.add_event(names.CURED_EVENT, details)

    def would(self, span: LiveSpan, action: str, change: str) -> None:
        """Say on a span, once for each action, what the guard would have done had it been allowed to."""
        if action not in self.said:
            self.said.add(action)
            span.add_event(WOULD_EVENT, {ACTION: action, names.CHANGE: change})

    def latch(self, error: ReknitError) -> ReknitError:
        """Stop the run with this error, and give it back to be raised.

        Frameworks swallow or retry exceptions, so a stop refuses every later call and is raised again at the end.
        """
        error.run_id = self.id
        self.stop = self.stop or error
        return error

    @contextmanager
    def waiting_for_person(self) -> Iterator[None]:
        """Mark a wait for a person. Such a run is not stuck, so it is not reported as open."""
        with self.guard.lock:
            self.waits += 1
        try:
            yield
        finally:
            with self.guard.lock:
                self.waits -= 1

    def count_jobs(self, change: int) -> None:
        """Note that a job has begun or ended."""
        with self.guard.lock:
            self.jobs += change

    def leave(self) -> None:
        """Note that a block has closed. The run waits for any step or stream that outlives the first block."""
        guard = self.guard
        with guard.lock:
            self.open_blocks -= 1
            if self.open_blocks:
                return
            self.ended = guard.clock()
            guard.open_runs.pop(self, None)
            if self.session_tally is not None:
                self.session_tally.seconds += self.ended - self.began
                self.session_tally.runs -= 1
                self.share_session()
            if not self.open_calls:
                self.export()

    def share_session(self) -> None:
        """Have the session's totals sent to the supervisor again. Call it under the lock."""
        if self.session is not None and self.session_tally is not None and self.session_tally.budgeted:
            self.guard.sessions.shared[self.session] = (self.session_tally, self.guard.clock())

    def export(self) -> None:
        """End the run's span with its totals, and emit it."""
        span = self.span
        tally = self.tally
        totals = {
            names.RUN_INPUT_TOKENS: self.input_tokens,
            names.RUN_OUTPUT_TOKENS: self.output_tokens,
            names.RUN_MODEL_CALLS: self.model_calls,
            names.RUN_TOOL_CALLS: self.tool_calls,
            names.RUN_OVERFLOWED: self.overflowed,
            names.RUN_LOOPED: self.loops is not None and self.loops.looped,
            names.RUN_COST: tally.usd if tally.priced else None,
            names.RUN_LARGEST_PROMPT: self.largest_prompt,
            names.RUN_MODEL: self.largest_model,
            names.RUN_STOPPED: self.stop and self.stop.reason,
            names.ACTED: ",".join(self.acted) or None,
        }
        if self.has_uncounted_call:  # what the other calls cost is a lower bound, and may still be a spike
            totals[names.RUN_COST] = totals[names.RUN_COST] or None
            totals[names.ESTIMATED] = True
        if self.session_tally is not None and self.session_tally.priced:
            totals[names.SESSION_COST] = self.session_tally.used("usd")
        span.attributes.update(self.stamps)
        span.attributes.update({key: value for key, value in totals.items() if value is not None})
        if self.failure is not None and span.error is None:
            mark_failed(span, "failed", self.failure)
        span.attributes.update(self.outcome.stamps(span.attributes, failed=span.error is not None))
        span.ended = span.ended or time_ns()  # a proxy learns only later that a run had ended
        self.failed_calls.clear()
        self.guard.emit(span)


@dataclass(slots=True)
class Frame:
    """Where in a run the code is: whose turn it is, and what its calls are charged to."""

    run: RunState
    span: LiveSpan
    agent: str | None
    tallies: tuple[Tally, ...]
    limits: tuple[Limit, ...]
    # Its calls are handed it, and neither read nor set a context variable.
    detached: bool = field(default=False, kw_only=True)
    blocks: tuple["Block", ...] = field(default=(), kw_only=True)  # those around it, outermost first

    def refusal(self) -> ReknitError | None:
        """The error that refuses every further call here, if there is one."""
        if self.run.stop is not None:
            return self.run.stop
        for limit in self.limits:
            if limit.refusal is not None:
                return limit.refusal
        return None


current: Final = CurrentFrame()


def open_frame() -> Frame | None:
    """The frame of the run under way here."""
    frame = current.get() or state.guard.default_frame
    return frame if frame is not None and frame.run.ended is None else None


def emit_score(guard: GuardState, stamps: Mapping[str, Any], name: str, value: float, parent: LiveSpan | None) -> None:
    """Check a score, and emit it as a span with its run's stamps."""
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise ValueError(f"the score {name!r} must be a number from 0 to 1, not {value!r}")
    if guard.on:
        name = text(name)
        own = {names.KIND: names.SCORE, names.SCORE_NAME: name, names.SCORE_VALUE: float(value)}
        span = LiveSpan(f"score {name}", {**stamps, **own}, parent)
        span.ended = span.started
        guard.emit(span)


def _key_of_target(lease: Lease) -> str:
    return names.TOOL if lease.target_kind == "tool" else names.MODEL
