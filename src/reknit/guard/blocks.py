"""`reknit.run`: the block that opens a run or, inside one, a step."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import Token
from copy import copy
from dataclasses import dataclass, replace
from time import time_ns
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from uuid import UUID

from reknit.guard import outcomes, state
from reknit.guard.budgets import Budget, Limit, Tally
from reknit.guard.gate import Interceptor
from reknit.guard.generators import bracket_async_generator, bracket_generator
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.runs import Frame, Run, current, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import names
from reknit.protocol.leases import Lease

if TYPE_CHECKING:
    from reknit.guard.plans.runner import PlanRunner

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True)
class Block:
    """Adapters use it too: as a context manager, or by `open` and `close` where a framework gives two callbacks."""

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

    frame: Frame | None = None
    _course: "PlanRunner | None" = None
    _outer: Frame | None = None
    _token: Token[Frame | None] | None = None

    def open(self) -> Run:
        if self._token is not None:
            raise RuntimeError("this reknit.run(...) is already open; call reknit.run again, or use it as a decorator")
        if state.guard is state.IDLE and (
            self._budget(None) or self.session_budget or self.plan or self.key is not None
        ):
            state.start_unconnected()
        guard = state.guard
        if callable(self.key):
            raise TypeError("a key can be a function only where reknit.run decorates one; here, give the key itself")
        with guard.lock:
            outer = open_frame()
            if outer is None or outer.run.guard is not guard or self.leases is not None:
                self.frame = self._new_run(guard, None)
            elif self.session in (None, outer.run.session) or names.FORK_OF in outer.run.stamps:
                self.frame = self._new_step(outer)
            else:
                self.frame = self._new_run(guard, outer)
            self.frame.run.open_blocks += 1
        if guard.on and (self.plan is not None or self.key is not None):
            from reknit.guard.plans.runner import PlanRunner  # late: it keeps `import reknit` light

            self._course = PlanRunner(self.frame, self.plan, self.key)
            self.frame.limits += (self._course.attempt(),)
        self.resume()
        return self.frame.run

    def close(self, error: BaseException | None = None) -> None:
        """Raises the run's stop, if something between the refused call and here swallowed or replaced it."""
        assert self.frame is not None
        self.suspend()
        frame = self.frame
        run = self.frame.run
        span = self.frame.span
        stop = frame.refusal() if error is None or isinstance(error, Exception) else None
        if (failure := stop or error) is not None:  # an exception with a length can be false
            outcomes.record(span, failure, content=run.guard.settings.capture_content)
        if self._course is not None:
            self._course.finish(failed=failure is not None)
        if span is not run.span:
            span.attributes.update(run.stamps)
            span.ended = time_ns()
            run.guard.emit(span)
        run.leave()
        if stop is not None and type(error) is not type(stop):
            raise copy(stop) from error

    def resume(self) -> None:
        assert self.frame is not None
        self._outer, self._token = current.get(), current.set(self.frame)
        if self.frame.run.guard.on:
            self.frame.span.activate()

    def suspend(self) -> None:
        if self._token is not None and self.frame is not None:
            self._token = None
            self.frame.span.deactivate()
            if current.get() is self.frame:  # not so for a generator closed by another task
                current.set(self._outer)

    def _budget(self, default: Budget | None) -> Budget | None:
        budget = self.budget or default
        return budget if self.budget_usd is None else replace(budget or Budget(), usd=self.budget_usd)

    def _new_run(self, guard: state.Guard, outer: Frame | None) -> Frame:
        agent = self.agent or self.name
        own = {names.KIND: names.RUN, names.OPERATION: "invoke_agent", names.AGENT: agent}
        span = LiveSpan(self.name, own)
        left = current.get() or guard.adopter
        run = Run(guard, span, self.name, self.session, leases=self.leases, attributes=self.attributes, left=left)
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
            frame.tallies += (tally := Tally(),)
            frame.limits += (Limit(budget, tally, f"the step {self.name!r}", run.guard.clock(), inner=True),)
        self._limit_session(frame, self.session_budget)
        return frame

    def _limit_session(self, frame: Frame, budget: Budget | None) -> None:
        run = frame.run
        if budget and run.session is not None and run.session_tally is not None:
            frame.limits += (Limit(budget, run.session_tally, "the session", run.began),)
            run.session_tally.budgeted = True
            run.share_session()

    def _unheard(self) -> Callable[[], None] | None:
        """A wait for what other processes have spent of the session's budget."""
        assert self.frame is not None
        run = self.frame.run
        if run.guard.hear_of and run.session_tally and run.session in run.guard.sessions.shared:
            return functools.partial(run.guard.hear_of, run.session_tally) if self.frame.span is run.span else None
        return None

    def __enter__(self) -> Run:
        run = self.open()
        try:
            if wait := self._unheard():
                wait()
            if self._course is not None:
                self._course.begin()
        except BaseException as error:
            self.close(error)
            raise
        return run

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    async def __aenter__(self) -> Run:
        run = self.open()
        try:
            if wait := self._unheard():
                from anyio import to_thread  # late: few runs need it

                await to_thread.run_sync(wait)
            if self._course is not None:
                await self._course.begin_async()
        except BaseException as error:
            self.close(error)
            raise
        return run

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def fresh(self) -> Self:
        return replace(self, frame=None, _course=None, _outer=None, _token=None)

    def _for_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self:
        block = self.fresh()
        if callable(self.key):
            block.key = _checked_key(self.key(*args, **kwargs))
        return block

    def _try_again(self) -> bool:
        """After the function has ended: whether a rollback is due. Only a new frame may then make calls."""
        if self._course is None or not self._course.rollback_due:
            return False
        assert self.frame is not None
        self.suspend()
        self.frame = replace(self.frame, limits=(*self.frame.limits[:-1], self._course.attempt()))
        self.resume()
        return True

    def __call__(self, function: F) -> F:
        """Each call of the function is a run. After a rollback, the function is called again within it."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with (block := self._for_call(args, kwargs)):
                if (course := block._course) is None:
                    return function(*args, **kwargs)
                course.case.callable_again = True
                while True:
                    try:
                        result = function(*args, **kwargs)
                    except Exception:
                        if not block._try_again():
                            raise
                    else:
                        if not block._try_again():  # a framework may have swallowed the refusal
                            return result
                    course.roll_back()

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            async with (block := self._for_call(args, kwargs)):
                if (course := block._course) is None:
                    return await function(*args, **kwargs)
                course.case.callable_again = True
                while True:
                    try:
                        result = await function(*args, **kwargs)
                    except Exception:
                        if not block._try_again():
                            raise
                    else:
                        if not block._try_again():
                            return result
                    await course.roll_back_async()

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


def run(
    name: str,
    *,
    session: object = None,
    budget_usd: float | None = None,
    budget: Budget | None = None,
    session_budget: Budget | None = None,
    plan: PlanSpec | None = None,
    key: str | int | UUID | Callable[..., str | int | UUID] | None = None,
) -> Block:
    """One piece of work, from request to answer: use it with `with`, with `async with` or as a decorator.

    Inside another run it is a step of that run, which names the agent and may have a budget of its own.

    plan: the writes that it may make. Only a decorated function, or a LangGraph thread, can be rolled back.
    key: names the piece of work, so that a run which takes it up after a crash repeats none of its writes.
    """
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
    session_id = None if session is None else text(session) or None
    if session_budget is not None and session_id is None and not ((outer := open_frame()) and outer.run.session):
        raise ValueError("a session_budget needs a session")
    return Block(text(name), session_id, budget, budget_usd, session_budget, plan=plan, key=key)


def _checked_key(key: object) -> object:
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
        raise TypeError(f"a key is text, a whole number or a UUID that names one piece of work, not {key!r}")
    return key
