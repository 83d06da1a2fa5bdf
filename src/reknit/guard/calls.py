"""What a tool call and a model call share: a place in a run, a span, and admission under the run's limits."""

from collections.abc import Sequence
from copy import copy
from time import time_ns
from typing import TYPE_CHECKING, Any, NoReturn

from reknit.cures import cure_named
from reknit.guard import outcomes
from reknit.guard.errors import BudgetExceeded, ReknitError
from reknit.guard.limits.allowance import allowance
from reknit.guard.limits.budgets import Budget, Limit, Need, Reservation, Tally
from reknit.guard.open_calls import FIRST_REPORT
from reknit.guard.runs import Frame, RunState, current
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import ATTEMPT, LiveSpan
from reknit.protocol import names, signs

if TYPE_CHECKING:
    from reknit.guard.limits.daily import DailyTally, DayView


class Call:
    """A call inside a run: the one of `frame`, or else the one under way, or else a run of its own."""

    ended = False
    takes_step = True
    asks_for_label = False  # it is a model call with a cap of a few tokens
    reservation: Reservation | None = None
    costs_money = False
    today: "DailyTally | DayView | None" = None  # if a daily budget binds the call
    _identity: object = None

    def __init__(self, guard: GuardState, name: str, attributes: dict[str, Any], frame: Frame | None = None) -> None:
        self.guard = guard
        span = LiveSpan(name, attributes, frame.span if frame is not None and frame.detached else None)
        self.span = span
        frame = frame or current.get() or guard.default_frame
        with guard.lock:
            if frame is None or frame.run.ended is not None or frame.run.guard is not guard:
                frame = self._own_run(frame)
            elif span.parent_id is None:  # the frame was handed to another thread, but not OpenTelemetry's context
                span.join_trace(frame.span)
            frame.run.open_calls += 1
            self.run = frame.run
            guard.open_calls[self] = FIRST_REPORT
            if frame.run.unreported:
                frame.run.report_at_target(attributes)
        self.frame = frame
        self._calls_before = frame.run.ended_calls
        attributes.update(frame.run.stamps)
        if frame.agent is not None:
            attributes[names.AGENT] = frame.agent

    def _own_run(self, left: Frame | None) -> Frame:
        """A call outside any run is a run of its own."""
        guard = self.guard
        run = RunState(guard, self.span, None, None, left=left)
        if left is None:
            run.interceptors = guard.runless_interceptors
        frame = Frame(run, self.span, None, (run.tally,), ())
        frame.detached = left is not None and left.detached
        if left is not None and guard.inherits_from(left.run.guard) and left.run.binds_calls():
            # A task that outlives its run, as the siblings of a failed `gather` do, is still held to its limits.
            frame.tallies = (run.tally, *left.tallies)
            frame.limits = left.limits
            run.stop = left.run.stop
            return frame
        run.stop_if_lost(left)
        if guard.settings.budget:
            frame.limits = (Limit(guard.settings.budget, run.tally, "the run", run.began),)
            frame.tallies += (guard.outside_runs,)
            _warn_if_passed_outside_runs(guard, guard.settings.budget)
        return frame

    def activate(self) -> None:
        """Make the call's span the current one, so that the application's own spans nest under it."""
        if not self.frame.detached:
            self.span.activate()

    def limits(self) -> Sequence[Limit]:
        """The frame's limits, the daily budget, and the limits that cures add."""
        run = self.run
        limits = self.frame.limits
        daily = self.guard.settings.daily_budget
        if daily is not None and (self.costs_money or daily.steps is not None):
            today = self.guard.daily_tally()
            self.today = today.view if run.is_day_charged else today
            limits += (Limit(daily, self.today, "the service, for today,", run.began),)
        for lease in run.cures():
            try:
                added = cure_named(lease.cure).run_limits(lease)
                if added is not None:
                    budget = Budget(steps=added.steps, usd=added.usd)
                    limits += (Limit(budget, run.tally, f"the run, under {lease.cure},", run.began, lease),)
            except ValueError as error:
                self.guard.fault(f"applying {lease.cure}", error)
        return limits

    def tallies(self) -> tuple[Tally, ...]:
        """All that the call is charged to."""
        return self.frame.tallies if self.today is None else (*self.frame.tallies, self.today)

    def check_latch(self) -> None:
        """Refuse the call if its run or its block has been stopped."""
        if (stop := self.frame.refusal()) is not None:
            self.refuse(copy(stop))

    def admit(self, limits: Sequence[Limit], need: Need | None = None) -> bool:
        """Take a step, or refuse the call. False if it fits only once other calls have settled."""
        with self.guard.lock:
            if self.today is None:
                outcome = self._take_step(limits, need)
            else:
                with self.today.synced():
                    outcome = self._take_step(limits, need)
        if isinstance(outcome, BudgetExceeded):
            self.refuse(outcome)
        return outcome

    def _take_step(self, limits: Sequence[Limit], need: Need | None) -> bool | BudgetExceeded:
        now = self.guard.clock()
        for limit in limits:
            why = limit.shortfall(need, now)
            if why and (refusal := self.over(limit, why)) is not None:
                return refusal
        tallies = self.tallies()
        if need is not None:
            granted = allowance(need, limits, now) if self.guard.acts else need
            if isinstance(granted, Limit):
                return False
            self.reservation = Reservation(granted, tallies, now)
        for tally in tallies:
            tally.steps += self.takes_step
        return True

    def over(self, limit: Limit, why: str) -> BudgetExceeded | None:
        """Stop what a limit binds, and give the error. A guard that only observes notes it, and gives None."""
        if not self.guard.acts:
            self.run.would(self.span, "stop", why)
            return None
        error = BudgetExceeded(why)
        error.run_id = self.run.id
        if limit.lease is not None:
            self.run.cured(self.span, limit.lease.cure, f"stopped: {why}", limit.lease)
        if limit.inner:
            limit.refusal = error
        else:
            self.run.latch(error)
        return error

    def refuse(self, error: ReknitError) -> NoReturn:
        """End the call with this error, and raise it."""
        error.run_id = error.run_id or self.run.id
        self.fail(error)
        raise error

    def follow(self, identity: object) -> None:
        """Link to the attempt before, if this call repeats one that failed."""
        self._identity = identity
        failed_calls = self.run.failed_calls
        before = failed_calls.pop(identity, None) if failed_calls else None
        if before is not None:
            self.span.add_link(before.get_span_context())
            self.span.attributes[ATTEMPT] = before.attributes.get(ATTEMPT, 1) + 1

    def fail(self, error: BaseException) -> None:
        """End the call with an exception."""
        raise NotImplementedError

    def note_error(self, error: BaseException) -> None:
        """Record an exception on the span. The guard's own refusal counts against no tool or model."""
        outcomes.record(self.span, error, content=self.guard.settings.capture_content)
        if isinstance(error, ReknitError) and self.span.attributes.get(names.SHORT_CIRCUIT) != names.REFUSED:
            self.span.attributes[names.BLAMELESS] = "guard"

    def _add_to_outcome(self) -> None:
        """Tell the run how the call ended. Calls are ordered by counting them, since a clock can stand still."""
        run = self.run
        attributes = self.span.attributes
        failed = self.span.error is not None
        if attributes.get(names.BLAMELESS) == "cancelled":
            attributes.setdefault(signs.ENDING, signs.CANCELLED)
        with self.guard.lock:
            ended = run.ended_calls + 0.5  # after each call that has begun, and before the next
            run.ended_calls += 1
            run.outcome.add(attributes, self._calls_before, ended, failed=failed, is_label=self.asks_for_label)
        if self.span is run.span:
            attributes.update(run.outcome.stamps({}, failed=False))

    def emit(self, span: LiveSpan) -> None:
        """Hand over its ended span."""
        self.guard.emit(span)

    def close(self) -> None:
        """End and emit the span, and the run's too if it waited only for this call."""
        self.ended = True
        span = self.span
        run = self.run
        guard = self.guard
        span.deactivate()
        span.attributes.update(run.stamps)
        alone = span is run.span
        if alone and run.acted:
            span.attributes[names.ACTED] = ",".join(run.acted)
        if span.error is not None and not alone and self._identity is not None:
            if len(run.failed_calls) > 256:
                run.failed_calls.clear()
            run.failed_calls[self._identity] = span
        self._add_to_outcome()
        span.ended = time_ns()
        self.emit(span)
        with guard.lock:
            run.open_calls -= 1
            guard.open_calls.pop(self, None)
            run.share_session()
            if run.ended is not None and not run.open_calls:
                run.export()


def _warn_if_passed_outside_runs(guard: GuardState, budget: Budget) -> None:
    for what in ("usd", "tokens", "steps"):
        most = getattr(budget, what)
        if most is not None and guard.outside_runs.used(what) > most:
            guard.warn(
                "calls outside any run have together passed the budget, which holds for each of them alone;"
                " put the agent's work inside `with reknit.run(...)`, or set a daily_budget"
            )
