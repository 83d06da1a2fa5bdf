"""One model call, at the level of its wire format: cured, admitted, then settled."""

from collections.abc import Iterator, Sequence
from math import ceil
from time import time_ns
from typing import Any, Final, NamedTuple

from reknit.formats import switching, trimming, wire
from reknit.formats.prices import Price, listed_price
from reknit.formats.wire import Body, Format, Usage
from reknit.guard import outcomes
from reknit.guard.budgets import UNCAPPED_OUTPUT, Limit, Need
from reknit.guard.calls import Call
from reknit.guard.errors import BudgetExceeded
from reknit.guard.reservations import crowded
from reknit.guard.state import Guard
from reknit.guard.telemetry.spans import captured, text
from reknit.protocol import names
from reknit.protocol.leases import Lease

INPUT: Final = "gen_ai.input.messages"
OUTPUT: Final = "gen_ai.output.messages"
WAITED: Final = "reknit.budget.waited"  # seconds before the span began, for other calls to settle
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.2  # seconds
_MARGIN: Final = 4 / 3  # on a prompt's estimate, when reserving for it
_DENSEST: Final = 4.0  # a token for every character
_CALLERS_FAULT: Final = (400, 413, 422)


class Endpoint(NamedTuple):
    format: Format
    provider: str
    url: str


class ModelCall(Call):
    """Raises a ReknitError if it is refused; otherwise sleep its `pauses`, send `body`, and call `end` or `fail`."""

    received: Any = None  # the response, if the client is about to parse it further
    _needed: Need | None = None
    _overflow: str | None = None
    _note: str | None = None  # the run's, which this call carries
    _sized = False  # a trim or a budget relied on the prompt's estimate

    def __init__(self, guard: Guard, endpoint: Endpoint, body: Body, trim_to: int | None = None) -> None:
        self.endpoint = endpoint
        self.body = body
        self.asked = self.model = text(body.get("model") or "unknown")
        own = {
            names.KIND: names.MODEL_CALL,
            names.OPERATION: "chat",
            names.PROVIDER: endpoint.provider,
            names.MODEL: self.asked,
            names.REQUEST_MODEL: self.asked,
        }
        super().__init__(guard, f"chat {self.asked}", own)
        self._is_retry = trim_to is not None
        self.span.activate()
        self.check_latch()
        self.follow(self.asked)
        try:
            self._cure(trim_to)
        except Exception as error:
            guard.fault("changing a request", error)
        self._admitted = self._seek_admission()

    def _seek_admission(self) -> bool:
        limits = self.limits()
        need = None
        if limits and (costly := [one for one in limits if (one.budget.usd, one.budget.tokens) != (None, None)]):
            need = self._needed = self._need_under(costly)
        if self.guard.settings.capture_content:
            self.span.attributes[INPUT] = captured(self.body.get(wire.history_key(self.endpoint.format)))
        return self.admit(limits, need)

    def pauses(self, blocked_thread: int | None) -> Iterator[float]:
        """Seconds to sleep until the call is admitted. Sleeping, unlike a signal, suits threads and any event loop."""
        pause = _FIRST_PAUSE
        began = self.span.started
        while not self._admitted:
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE)
            self.span.started = time_ns()  # the wait is not the model's latency
            self.span.attributes[WAITED] = (self.span.started - began) / 1e9
            self.check_latch()
            if not self._must_wait(blocked_thread):
                self._admitted = self._seek_admission()

    def _must_wait(self, blocked_thread: int | None) -> bool:
        assert self._needed is not None
        with self.guard.lock:
            limits = self.limits()
            need = self._needed
            now = self.guard.clock()
            if (limit := crowded(limits, need, now)) is None or any(one.shortfall(need, now) for one in limits):
                return False
            if any(held.can_settle(now, blocked_thread) for held in list(limit.tally.reservations or ())):
                return True
            why = limit.shortfall(need, now, held=True)
        if why is not None:  # or else the collector has just ended a dropped stream
            why += ". The rest is reserved by calls that cannot end while it waits. Read or close open streams first, "
            self.refuse(BudgetExceeded(why + "and make no blocking call on an event loop."))  # no stop: it is not spent
        return False

    def _cure(self, trim_to: int | None) -> None:
        run = self.run
        for kind in wire.hosted_tools(self.body):
            self.guard.warn(f"{kind} runs at the provider, so no limit, plan or cure reaches its calls")
        for lease in run.cures("trim_context"):
            if self._reaches(lease):
                self._trim(int(lease.params["max_tokens"] / self._density()), lease.cure, lease)
        if trim_to is not None:
            self._trim(trim_to, "trim_on_overflow", None)
        for lease in run.cures("switch_model"):
            if self._reaches(lease) and (model := lease.params["models"].get(self.model)):
                self._switch(model, lease.cure, lease)
        # Notes come last, or a trim would take one for the latest request.
        if run.guidance is not None:
            self.body = wire.with_note(self.endpoint.format, self.body, run.guidance)
        if (note := run.note) is not None:
            run.note = None
            self._note = note
            self.body = wire.with_note(self.endpoint.format, self.body, note)
            run.cured(self.span, "stop_loops", "told the model that it is repeating itself")

    def _density(self) -> float:
        self._sized = True
        return self.guard.density.get(self.model, 1.0)

    def _learn_density(self, usage: Usage) -> None:
        """Tables and code take far more tokens than prose, and only the provider's count shows it."""
        if usage.estimated or usage.input < 200:
            return
        estimate = self.estimate(0).input
        known = self.guard.density
        if estimate < 200 or wire.held_by_provider(self.body) or wire.hosted_tools(self.body):
            return
        seen = min(usage.input / estimate, _DENSEST)
        before = known.get(self.model, 1.0)
        # It moves in steps, and reluctantly downwards, since each move shifts a trim's cut and so empties the cache.
        if not before - 0.5 < seen <= before and (self.model in known or len(known) < 1000):
            known[self.model] = max(ceil(4 * seen) / 4, 1.0)

    def _reaches(self, lease: Lease) -> bool:
        return lease.target_kind != "model" or lease.target == self.asked

    def _trim(self, max_tokens: int, cure: str, lease: Lease | None) -> None:
        if wire.held_by_provider(self.body):
            self.guard.warn("a conversation that the provider holds cannot be trimmed; only the new input is")
        trimmed = trimming.trim(self.endpoint.format, self.body, max_tokens)
        if trimmed is not self.body:
            change = f"prompt of about {wire.prompt_tokens(self.body):,} tokens -> {wire.prompt_tokens(trimmed):,}"
            self.body = trimmed
            self.run.cured(self.span, cure, change, lease)

    def _switch(self, model: str, cure: str, lease: Lease | None) -> None:
        known = self.guard.settings.prices.get(model), self._listed(model)  # a user's price may name no window
        window = next((price.window for price in known if price and price.window), None)
        if why := switching.obstacle(self.body, window):
            self.span.add_event("reknit.not_cured", {names.CURE: cure, names.CHANGE: f"not sent to {model}: {why}"})
        elif model != self.model:
            self.body = switching.switch(self.endpoint.format, self.body, model)
            self.run.cured(self.span, cure, f"model {self.model} -> {model}", lease)
            self.model = self.span.attributes[names.REQUEST_MODEL] = model

    def _need_under(self, limits: Sequence[Limit]) -> Need | None:
        try:
            need = self._need()
            for limit in limits:
                if limit.budget.cheaper and (model := limit.cheaper(need, self.guard.clock())):
                    if self.guard.acts:
                        self._switch(model, "cheaper_model", None)
                        need = self._need()
                    else:
                        self.run.would(self.span, "cheaper_model", f"model {self.model} -> {model}")
        except Exception as error:
            if self.guard.acts and any(limit.lease is None for limit in limits):
                why = f"the call's cost could not be estimated ({type(error).__name__}), so its budget cannot hold"
                self.refuse(self.run.latch(BudgetExceeded(why)))
            return None
        return need

    def _need(self) -> Need:
        if wire.held_by_provider(self.body):
            self.guard.warn("a budget cannot reserve for history that the provider holds; it is charged afterwards")
        prompt = ceil(wire.prompt_tokens(self.body) * max(_MARGIN, self._density()))
        cap = wire.output_cap(self.body)
        output = cap or UNCAPPED_OUTPUT
        price = self._price(self.model)
        least, most = (price.of(Usage(prompt, 1)), price.of(Usage(prompt, output))) if price else (None, None)
        return Need(self.model, prompt + 1, prompt + output, least, most, cap is not None)

    def _price(self, model: str) -> Price | None:
        return self.guard.settings.prices.get(model) or self._listed(model)

    def _listed(self, model: str) -> Price | None:
        return listed_price(model, self.endpoint.provider, self.endpoint.url)

    def end(self, response: Any) -> None:
        """With a whole response, parsed or as JSON."""
        usage = model = None
        try:
            usage = wire.read_usage(self.endpoint.format, wire.field(response, "usage"))
            usage = usage or self.estimate(wire.tokens_in(wire.answer_in(response)))
            model = wire.field(response, "model")
            if self.guard.settings.capture_content:
                self.span.attributes[OUTPUT] = captured(wire.answer_in(response))
            if error := wire.field(response, "error"):
                self.note_error_event(error)
        except Exception as fault:
            self.guard.fault("reading a response", fault)
        self.settle(usage or self.estimate(0), model)

    def fail(self, error: BaseException) -> None:
        """A call that brought no response is charged nothing."""
        if self.ended:
            return
        self.note_error(error)
        if self._note is not None:  # the model has not heard it
            self.run.note = self._note
        status = getattr(error, "status_code", None)
        if status is not None:
            self._blame(status, getattr(error, "body", None) or str(error))
        if self.received is not None:  # paid for, though it does not fit the caller's schema
            self.span.attributes[names.BLAMELESS] = "bad_request"
            self.end(self.received)
        else:
            self.settle(None, None)

    def note_error_event(self, error: Any) -> None:
        """An error inside a response whose status said success."""
        error = wire.plain(error)
        detail = f": {error}" if self.guard.settings.capture_content else ""
        outcomes.mark_failed(self.span, "error_in_response", f"the provider reported an error in its response{detail}")
        self._blame(wire.field(error, "status_code"), error)

    def _blame(self, status: int | None, details: Any) -> None:
        details = wire.field(details, "error") or details
        message = f"{wire.field(details, 'message') or details} {wire.field(details, 'code')}"
        if wire.is_overflow(status, message):
            self._overflow = message
            self.span.attributes[names.BLAMELESS] = "overflow"
        elif status in _CALLERS_FAULT and self.model == self.asked:  # after a switch, the fault may be the cure's
            self.span.attributes[names.BLAMELESS] = "bad_request"

    def size_for_retry(self) -> int | None:
        """After `fail`: the size to trim the request to, if it is to be sent once more."""
        if self._overflow is None or self._is_retry or not (self.guard.acts and self.guard.settings.trim_on_overflow):
            return None
        try:
            size = int(wire.prompt_tokens(self.body) * wire.share_that_fits(self._overflow))
            return None if trimming.trim(self.endpoint.format, self.body, size) is self.body else size
        except Exception as error:
            self.guard.fault("trimming a refused prompt", error)
            return None

    def estimate(self, output: int) -> Usage:
        try:
            return Usage(wire.prompt_tokens(self.body), output, estimated=True)
        except Exception as error:
            self.guard.fault("estimating a prompt", error)
            return Usage(0, output, estimated=True)

    def settle(self, usage: Usage | None, answered_by: object) -> None:
        if self.ended:
            return
        run = self.run
        attributes = self.span.attributes
        if usage is not None and self.reservation is not None:
            usage = self._against_budget(usage)
        cost = 0.0 if usage is None else self._cost(usage, answered_by)
        if cost is not None:
            attributes[names.COST] = cost
        if isinstance(answered_by, str):
            attributes[names.RESPONSE_MODEL] = text(answered_by)
        if usage is not None:
            attributes[names.INPUT_TOKENS] = usage.input
            attributes[names.OUTPUT_TOKENS] = usage.output
            if usage.cache_read:
                attributes[names.CACHE_READ_TOKENS] = usage.cache_read
            if usage.cache_write:
                attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
            if usage.estimated:
                attributes[names.ESTIMATED] = True
            if self._sized:
                self._learn_density(usage)
        if self._overflow is not None and not self.guard.settings.trim_on_overflow:
            run.would(self.span, "trim_on_overflow", "the prompt would be trimmed and sent once more")
        with self.guard.lock:
            if self.reservation is not None:
                self.reservation.release()
            run.model_calls += 1
            if self._overflow is not None:
                run.overflowed = True
                run.largest_model = self.asked
                run.largest_prompt = max(run.largest_prompt or 0, self.estimate(0).input)
            if usage is not None:
                self._charge(usage, cost)
        self.close()

    def _against_budget(self, usage: Usage) -> Usage:
        """Where the provider's count will never be seen, a budget holds only if the call is charged its reservation."""
        blank = not (usage.input or usage.output)  # as servers that count nothing report
        if not (blank or (usage.estimated and self.body.get("background"))) or self.span.error is not None:
            return usage
        self.guard.warn(f"{self.model} gave no count of its tokens, so a budget is charged all that the call reserved")
        return self.estimate(wire.output_cap(self.body) or UNCAPPED_OUTPUT)

    def _cost(self, usage: Usage, answered_by: object) -> float | None:
        try:
            price = self._price(self.model) or (self._price(answered_by) if isinstance(answered_by, str) else None)
            if price is not None:
                return price.of(usage)
            self.guard.warn(f"the price of {self.model} is unknown, so its cost is not measured; see init(prices=...)")
        except Exception as error:
            self.guard.fault("pricing a call", error)
        return None

    def _charge(self, usage: Usage, cost: float | None) -> None:
        run = self.run
        run.input_tokens += usage.input
        run.output_tokens += usage.output
        if run.largest_prompt is None or usage.input > run.largest_prompt:
            run.largest_prompt = usage.input
            run.largest_model = run.largest_model if run.overflowed else self.asked
        for tally in self.frame.tallies:
            tally.tokens += usage.input + usage.output
            tally.usd += cost or 0.0
            tally.priced &= cost is not None
