"""The block that opens a run or, inside one, a step."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from time import time_ns
from types import FrameType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from uuid import UUID

from opentelemetry import trace

from reknit.common.coroutines import Steps, run_steps, run_steps_async
from reknit.common.returns import on_return
from reknit.guard import handle, outcomes, state
from reknit.guard.active import active_guard
from reknit.guard.current_frame import StackScope, generator_around, task_or_thread, tie_to_frame
from reknit.guard.generators import bracket_async_generator, bracket_generator
from reknit.guard.late_results import keep_in_run
from reknit.guard.limits.budgets import Budget, Limit, Tally
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.runs import Frame, RunState, current, open_frame
from reknit.guard.telemetry.current_span import CurrentSpan
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.guard.tool_calls.gate import Interceptor
from reknit.protocol import names
from reknit.protocol.leases import Lease
from reknit.protocol.sampling import id_in_session

if TYPE_CHECKING:
    from reknit.guard.plans.runner import PlanRunner

F = TypeVar("F", bound=Callable[..., Any])
B = TypeVar("B", bound="Block")
Key = str | int | UUID | Callable[..., str | int | UUID]


@dataclass(slots=True)
class Block:
    """A run or a step, as `reknit.run` describes it: a context manager, sync or async, and a decorator.

    Where a framework gives two callbacks, use `open` and `close`. A proxy uses `open_detached` and `close`.
    """

    name: str
    session: str | None = None
    budget: Budget | None = None
    budget_usd: float | None = None
    session_budget: Budget | None = None
    agent: str | None = None  # who makes the calls inside; by default the block's name
    interceptors: Sequence[Interceptor] = ()
    leases: Sequence[Lease] | None = None  # in place of the supervisor's; it then always opens a run
    attributes: Mapping[str, Any] | None = None  # on every span of the run
    plan: PlanSpec | None = None
    key: object = None  # names the piece of work across processes; a decorator's is a function of the arguments
    guard: state.GuardState | Callable[[], state.GuardState] | None = None  # by default, the active one

    explicit: bool = False  # the application opened it, rather than an integration

    frame: Frame | None = None
    holds: int = 0  # streamed results that were made inside it, and have not ended
    _exited: bool = False  # and only those keep it open
    _plan_runner: "PlanRunner | None" = None
    _outer: Frame | None = None
    _is_current: bool = False
    _generator: FrameType | None = None  # the one whose `with` statement opened it
    _scope: StackScope | None = None

    def find_guard(self) -> state.GuardState:
        """The guard that the block opens on."""
        if callable(self.guard):
            return self.guard()
        return self.guard or active_guard()

    def open(self) -> RunState:
        """Open the run or the step, and make it the one under way."""
        if self._is_current or self.holds:
            raise RuntimeError("this reknit.run(...) is already open; call reknit.run again, or use it as a decorator")
        guard = self.find_guard()
        if callable(self.key):
            raise TypeError("a key can be a function only where reknit.run decorates one; here, give the key itself")
        with guard.lock:
            outer = open_frame()
            left = current.get() or guard.default_frame
            if outer is None or outer.run.guard is not guard or self.leases is not None:
                frame = self._new_run(guard, left=left, outer=self._left_behind_by(left, guard))
            elif self.session in (None, outer.run.session) or names.FORK_OF in outer.run.stamps:
                frame = self._new_step(outer)
            else:
                frame = self._new_run(guard, left=left, outer=outer)
            frame.run.open_blocks += 1
        frame.blocks = (*outer.blocks, self) if outer is not None and frame.run is outer.run else (self,)
        if frame.span is frame.run.span:
            frame.run.opener = id(task_or_thread())
            if not self.explicit and outer is None:
                frame.run.stop_if_lost(left)
        self.frame = frame
        if guard.on and (self.plan is not None or self.key is not None):
            from reknit.guard.plans.runner import PlanRunner  # late: it keeps `import reknit` light

            self._plan_runner = PlanRunner(frame, self.plan, self.key)
            frame.limits += (self._plan_runner.attempt(),)
        if frame.limits:
            frame.run.has_limits = True
        self.resume()
        return frame.run

    def open_detached(self, parent: trace.Span = trace.INVALID_SPAN) -> Frame:
        """Open a run on `guard` that no context variable knows of. Hand the frame to each of its calls.

        It starts a trace, unless it is given a `parent`. Drive `prepare` before its first call.
        """
        if self.guard is None or self.plan is not None or self.key is not None:
            raise TypeError("a detached run needs a guard, and takes no plan or key")
        guard = self.find_guard()
        with guard.lock:
            frame = self._new_run(guard, parent=parent)
            frame.run.open_blocks += 1
        frame.detached = True
        self.frame = frame
        return frame

    def prepare(self) -> Steps[None]:
        """Once it is open, learn what other processes did and spent. If that fails, the block is closed."""
        assert self.frame is not None
        run = self.frame.run
        guard = run.guard
        try:
            shares_budget = self.frame.span is run.span and run.session in guard.sessions.shared
            if shares_budget and guard.fetch_spend and run.session_tally:
                yield functools.partial(guard.fetch_spend, run.session_tally)
            if self._plan_runner is not None:
                yield from self._plan_runner.begin()
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None = None) -> None:
        """End the block. Raises the run's stop, if something since the refused call swallowed or replaced it."""
        assert self.frame is not None
        self.suspend()
        frame = self.frame
        run = self.frame.run
        span = self.frame.span
        stop = frame.refusal() if error is None or isinstance(error, Exception) else None
        if self.holds:
            with run.guard.lock:
                self._exited = bool(self.holds) and error is None and stop is None
                if self._exited:
                    return
        self.holds = 0
        frame.blocks = ()
        if (failure := stop or error) is not None:  # an exception with a length can be false
            outcomes.record(span, failure, content=run.guard.settings.capture_content)
        if self._plan_runner is not None:
            self._plan_runner.finish(failed=failure is not None)
        if span is not run.span:
            span.attributes.update(run.stamps)
            span.ended = time_ns()
            run.guard.emit(span)
        run.leave()
        if stop is not None and type(error) is not type(stop):
            raise copy(stop) from error

    def release(self, error: BaseException | None) -> None:
        """Note the end of a streamed result that held it open, and close it if it waited only for that."""
        assert self.frame is not None
        with self.frame.run.guard.lock:
            due = self._exited and self.holds == 1
            self.holds = max(self.holds - 1, 0)
        if due:
            self._exited = False
            self.close(error)

    def resume(self) -> None:
        """Make the open block the one under way."""
        assert self.frame is not None
        self._is_current = True
        is_traced = self.frame.run.guard.on
        if self._generator is not None:
            span = CurrentSpan(self.frame.span) if is_traced else trace.get_current_span()
            self._scope = StackScope(self._generator, self.frame, span)
            current.get()  # now, so that a context which is copied next has the frame
            return
        self._outer = current.get()
        current.set(self.frame)
        if is_traced:
            self.frame.span.activate()

    def suspend(self) -> None:
        """Put back the frame that was under way before, without closing the block."""
        if not self._is_current or self.frame is None:
            return
        self._is_current = False
        if self._scope is not None:
            self._scope.close()
            self._scope = None
            self._generator = None
            return
        self.frame.span.deactivate()
        if current.get() is self.frame:  # not so for a generator closed by another task
            current.set(self._outer)

    def _left_behind_by(self, left: Frame | None, guard: state.GuardState) -> Frame | None:
        """The run whose limits still bind this one: an ended one whose task invokes a framework, or an old guard's."""
        if self.leases is not None or left is None or not guard.inherits_from(left.run.guard):
            return None
        if self.explicit and left.run.ended is not None:
            return None
        left.run.warn_if_outlived()
        return left if left.run.binds_calls() else None

    def _budget(self, default: Budget | None) -> Budget | None:
        budget = self.budget or default
        return budget if self.budget_usd is None else replace(budget or Budget(), usd=self.budget_usd)

    def _new_run(
        self,
        guard: state.GuardState,
        *,
        left: Frame | None = None,
        outer: Frame | None = None,
        parent: trace.Span | None = None,
    ) -> Frame:
        agent = self.agent or self.name
        own = {names.KIND: names.RUN, names.OPERATION: "invoke_agent", names.AGENT: agent}
        span = LiveSpan(self.name, own, parent)
        if self.session is not None:
            span.span_id = id_in_session(span.span_id, self.session)
        run = RunState(guard, span, self.name, self.session, leases=self.leases, attributes=self.attributes, left=left)
        run.interceptors = [*self.interceptors, *run.interceptors]
        frame = Frame(run, run.span, agent, (run.tally,), ())
        if outer is not None:  # another session's run inside a run still spends the outer one's money
            frame.tallies = (run.tally, *outer.tallies)
            frame.limits = outer.limits
        if budget := self._budget(guard.settings.budget):
            frame.limits += (Limit(budget, run.tally, "the run", run.began),)
        if self.session is not None:
            run.session_tally = guard.sessions.tally(self.session)
            run.session_tally.runs += 1
            frame.tallies += (run.session_tally,)
            self._limit_session(frame, self.session_budget or guard.settings.session_budget)
        return frame

    def _new_step(self, outer: Frame) -> Frame:
        run = outer.run
        agent = self.agent or self.name
        span = LiveSpan(self.name, {**run.stamps, names.KIND: names.STEP, names.AGENT: agent})
        frame = Frame(run, span, agent, outer.tallies, outer.limits)
        run.interceptors = [*run.interceptors, *self.interceptors]
        if budget := self._budget(None):
            tally = Tally()
            frame.tallies += (tally,)
            frame.limits += (Limit(budget, tally, f"the step {self.name!r}", run.guard.clock(), inner=True),)
        self._limit_session(frame, self.session_budget)
        return frame

    def _limit_session(self, frame: Frame, budget: Budget | None) -> None:
        run = frame.run
        if budget and run.session is not None and run.session_tally is not None:
            frame.limits += (Limit(budget, run.session_tally, "the session", run.began),)
            run.session_tally.budgeted = True
            run.share_session()

    def _needs_preparing(self, run: RunState) -> bool:
        """Most blocks do not, and are spared the cost of a generator."""
        return self._plan_runner is not None or run.session in run.guard.sessions.shared

    def __enter__(self) -> handle.Run:
        self._generator = generator_around(sys._getframe(1))
        run = self.open()
        if self._needs_preparing(run):
            run_steps(self.prepare())
        return handle.Run(run)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)
        if error is None and self.explicit:
            self._bind_result(sys._getframe(1))

    async def __aenter__(self) -> handle.Run:
        self._generator = generator_around(sys._getframe(1))
        run = self.open()
        if self._needs_preparing(run):
            await run_steps_async(self.prepare())
        return handle.Run(run)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)
        if error is None and self.explicit:
            self._bind_result(sys._getframe(1))

    def _bind_result(self, caller: FrameType) -> None:
        """Keep a generator or a coroutine that is returned from inside the block under the block's limits."""
        frame = self.frame
        assert frame is not None
        if frame.limits and frame.run.guard.on and caller.f_globals is not globals():  # a decorator has its own way
            on_return(caller, functools.partial(tie_to_frame, frame, CurrentSpan(frame.span)))

    def _keep(self, result: object) -> Any:
        """Keep what a decorated function returns in the run or, if it only holds a generator, under its limits."""
        kept = keep_in_run(result)
        frame = self.frame
        assert frame is not None
        if kept is result and frame.limits and frame.run.guard.on:
            tie_to_frame(frame, CurrentSpan(frame.span), result)
        return kept

    def fresh(self) -> Self:
        """A copy that has not been opened."""
        return replace(self, frame=None, holds=0, _plan_runner=None, _outer=None, _is_current=False, _scope=None)

    def _for_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        block = self.fresh()
        if callable(self.key):
            block.key = _checked_key(self.key(*args, **kwargs))
        return block

    def _try_again(self) -> bool:
        """After the function has ended: whether a rollback is due. Only a new frame may then make calls."""
        if self._plan_runner is None or not self._plan_runner.rollback_due:
            return False
        assert self.frame is not None
        self.suspend()
        self.frame = replace(self.frame, limits=(*self.frame.limits[:-1], self._plan_runner.attempt()))
        self.resume()
        return True

    def __call__(self, function: F) -> F:
        """Each call of the function is a run. After a rollback, the function is called again within it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            block = self._for_call(args, kwargs)
            with block:
                while True:
                    with _Attempt(block) as attempt:
                        result = function(*args, **kwargs)
                    if attempt.rollback is None:
                        return block._keep(result)
                    run_steps(attempt.rollback)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            block = self._for_call(args, kwargs)
            async with block:
                while True:
                    with _Attempt(block) as attempt:
                        result = await function(*args, **kwargs)
                    if attempt.rollback is None:
                        return block._keep(result)
                    await run_steps_async(attempt.rollback)

        if self.key is not None and not callable(self.key):
            raise TypeError("every call would share this key; give a function, as in key=lambda order: order.id")
        if self.key is not None and (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)):
            raise TypeError("to give a generator's run a key, open the run inside it")
        wrapper: Callable[..., Any] = call_async if inspect.iscoroutinefunction(function) else call
        if inspect.isgeneratorfunction(function):
            wrapper = bracket_generator(self.fresh, function)
        elif inspect.isasyncgenfunction(function):
            wrapper = bracket_async_generator(self.fresh, function)
        return cast(F, functools.wraps(function)(wrapper))


class _Attempt:
    """One call of a decorated function. If a rollback is due, it swallows the exception and gives the rollback."""

    rollback: Steps[None] | None = None

    def __init__(self, block: Block) -> None:
        self._block = block

    def __enter__(self) -> Self:
        if self._block._plan_runner is not None:
            self._block._plan_runner.plan_state.callable_again = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        runner = self._block._plan_runner
        # It can be due without an exception too, since a framework may have swallowed the refusal.
        if runner is not None and isinstance(error, Exception | None) and self._block._try_again():
            self.rollback = runner.roll_back()
        return self.rollback is not None


def checked_block(
    kind: type[B],
    name: str,
    session: object,
    budget_usd: float | None,
    budget: Budget | None,
    session_budget: Budget | None,
    plan: PlanSpec | None,
    key: Key | None,
) -> B:
    """A block from the arguments of `reknit.run`, which are refused here, where they are written, if they are bad."""
    if not isinstance(name, str) or not name:
        raise TypeError('reknit.run needs a name, as in `with reknit.run("answer"):` or `@reknit.run("answer")`')
    if not isinstance(budget, Budget | None) or not isinstance(session_budget, Budget | None):
        raise TypeError("a budget is a reknit.Budget, such as reknit.Budget(usd=0.50, steps=40)")
    if not isinstance(plan, PlanSpec | None):
        raise TypeError("a plan is a reknit.Plan; read one from a file with reknit.Plan.load(path)")
    if key is not None and not callable(key):
        _checked_key(key)
    if budget_usd is not None:
        Budget(usd=budget_usd)  # refuses a bad amount where it is written
    if callable(session):
        raise TypeError("a session is its id; to take it from an argument, open the run inside the function")
    session_id = None if session is None else text(session)
    if session_budget is not None and not session_id:
        outer = open_frame()
        if outer is None or not outer.run.session:
            raise ValueError("a session_budget needs a session")
    return kind(text(name), session_id or None, budget, budget_usd, session_budget, plan=plan, key=key, explicit=True)


def _checked_key(key: object) -> object:
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
        raise TypeError(f"a key is text, a whole number or a UUID that names one piece of work, not {key!r}")
    return key
