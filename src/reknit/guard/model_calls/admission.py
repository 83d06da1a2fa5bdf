"""The first half of a model call: its request is cured, and it waits for room in its budgets."""

from collections.abc import Iterator, Sequence
from time import time_ns
from typing import Final

from reknit.formats import WireRequest
from reknit.formats.base import EMBEDDING
from reknit.guard.calls import Call
from reknit.guard.errors import BudgetExceeded
from reknit.guard.limits.allowance import allowance
from reknit.guard.limits.budgets import Limit, Need
from reknit.guard.model_calls.attempt import Attempt
from reknit.guard.model_calls.costs import need_of
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.failover import Failover
from reknit.guard.model_calls.request import OutgoingRequest
from reknit.guard.plans.unguarded_tools import unguarded_step
from reknit.guard.runs import Frame
from reknit.guard.signs.answers import asks_for_label
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import LiveSpan, captured, text
from reknit.protocol import names

INPUT: Final = "gen_ai.input.messages"
WAITED: Final = "reknit.budget.waited"  # seconds before the span began, for other calls to settle
CAP: Final = "reknit.budget.output_cap"  # the tokens to which a budget held an answer
_FIRST_PAUSE_SECONDS: Final = 0.005
_LONGEST_PAUSE_SECONDS: Final = 0.2


class PendingModelCall(Call):
    """A model call up to the moment when it is sent. Making one raises a ReknitError if it is refused.

    With no `frame`, it joins the run of the current context. With a detached one, it neither reads nor changes
    the context, so calls of many runs can share a thread.
    """

    costs_money = True
    bounded = False  # a declared budget in dollars or tokens is enforced on it
    _need: Need | None = None

    def __init__(
        self,
        guard: GuardState,
        endpoint: Endpoint,
        wire: WireRequest,
        frame: Frame | None,
        attempt: Attempt,
        failover: Failover | None = None,
    ) -> None:
        asked = text(endpoint.format.model(wire) or "unknown")
        attributes = {
            names.KIND: names.MODEL_CALL,
            names.OPERATION: endpoint.format.operation,
            names.PROVIDER: endpoint.provider,
            names.MODEL: asked,
            names.REQUEST_MODEL: asked,
        }
        super().__init__(guard, f"{endpoint.format.operation} {asked}", attributes, frame)
        self.request = OutgoingRequest(endpoint, wire, attempt, asked, self.run, self.span)
        self._failover = failover
        if failover is not None:
            self.request.find_destination = failover.destination
        self.embeds = endpoint.format.operation == EMBEDDING
        self.takes_step = not self.embeds  # indexing a thousand passages is no loop
        self.activate()
        if self.run.asked_tools and not self.run.tool_calls:
            self._stop_if_tool_is_unguarded()
        self.check_latch()
        self.follow(asked)
        try:
            if not self.embeds:
                self.request.apply_cures()
                guard.signs.stamp_prompt(self.span, endpoint.format, wire.body, self.request.wire.body)
            cap = None if self.embeds else endpoint.format.output_cap(wire.body)
            self.asks_for_label = self.embeds or asks_for_label(cap)
            if cap is not None and cap < 2**63:  # a span holds no larger number
                self.span.attributes[names.MAX_TOKENS] = cap
        except Exception as error:
            guard.fault("changing a request", error)
        if failover is not None:
            try:
                failover.route(self.request)
            except Exception as error:
                guard.fault("choosing a provider", error)
        self._admitted = self._seek_admission()

    def _stop_if_tool_is_unguarded(self) -> None:
        format = self.request.format
        try:
            error = unguarded_step(self.frame, self.run.asked_tools)
            if error is None or "result" not in map(format.speaker, format.messages(self.request.wire.body)[-2:]):
                return
        except Exception as fault:
            self.guard.fault("looking for a tool's result", fault)
            return
        self.guard.warn(str(error))
        if self.guard.acts:
            self.run.latch(error)

    def emit(self, span: LiveSpan) -> None:
        """Hand over its ended span, by way of any failover."""
        if self._failover is None:
            self.guard.emit(span)
        else:
            self._failover.emit(span, is_run=span is self.run.span)

    def pauses(self, blocked_thread: int | None) -> Iterator[float]:
        """Seconds to sleep until the call is admitted. Raises a ReknitError if it never can be.

        Sleeping, unlike a signal, suits threads and any event loop. `blocked_thread` is the id of the thread that
        the sleep holds up, or None in a coroutine.
        """
        pause = _FIRST_PAUSE_SECONDS
        began = self.span.started
        while not self._admitted:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self.span.started = time_ns()  # the wait is not the model's latency
            self.span.attributes[WAITED] = (self.span.started - began) / 1e9
            self.check_latch()
            if not self._must_wait(blocked_thread):
                self._admitted = self._seek_admission()

    def _seek_admission(self) -> bool:
        limits = self.limits()
        costly = []
        is_declared = False
        for limit in limits:
            if limit.budget.usd is not None or limit.budget.tokens is not None:
                costly.append(limit)
                is_declared |= limit.lease is None
        self.bounded = is_declared and self.guard.acts
        self._need = self._need_under(costly) if costly else None
        if self.guard.settings.capture_content:
            self.span.attributes[INPUT] = captured(self.request.format.history(self.request.wire.body))
        if not self.admit(limits, self._need):
            return False
        if self.bounded and self.reservation is not None:
            self._hold_to(self.reservation.need)
        return True

    def _hold_to(self, reserved: Need) -> None:
        """Change the request so that it cannot cost more than it has reserved, and so that its cost will be known."""
        request = self.request
        request.ask_for_usage()
        tokens = reserved.most_tokens - reserved.prompt_tokens
        if reserved.answer is not None and tokens < reserved.answer.most:
            request.cap_output(tokens)
            self.span.attributes[CAP] = tokens

    def _need_under(self, limits: Sequence[Limit]) -> Need | None:
        """What to reserve, once any budget that is running low has switched the call to its cheaper model."""
        request = self.request
        # A cheaper model is one of the caller's own provider.
        may_switch = request.attempt.cured and request.provider is None and request.failover is None
        try:
            need = need_of(request, self.run, bounded=self.bounded)
            for limit in limits:
                model = limit.cheaper(need, self.guard.clock()) if limit.budget.cheaper and may_switch else None
                if model and self.guard.acts:
                    request.switch(model, None)
                    need = need_of(request, self.run, bounded=self.bounded)
                elif model:
                    self.run.would(self.span, "cheaper_model", f"model {request.model} -> {model}")
        except Exception as error:
            if self.bounded:
                why = f"the call's cost could not be estimated ({type(error).__name__}), so its budget cannot hold"
                self.refuse(self.run.latch(BudgetExceeded(why)))
            return None
        return need

    def _must_wait(self, blocked_thread: int | None) -> bool:
        need = self._need
        assert need is not None
        with self.guard.lock:
            limits = self.limits()
            if self.today is not None:
                self.today.save()  # which also reads what other processes hold
            now = self.guard.clock()
            if any(one.shortfall(need, now) for one in limits):
                return False
            limit = allowance(need, limits, now)
            if not isinstance(limit, Limit):
                return False
            if limit.tally.can_settle(now, blocked_thread):
                return True
            why = limit.shortfall(need, now, held=True) or f"{limit.owner} has too little free for the call's answer"
            is_blocked = limit.tally.calls_in_flight()  # unless the collector has just ended a dropped stream
        if is_blocked:
            why += ". The rest is reserved by calls that cannot end while it waits. Read or close open streams first, "
            self.refuse(BudgetExceeded(why + "and make no blocking call on an event loop."))  # no stop: it is not spent
        return False
