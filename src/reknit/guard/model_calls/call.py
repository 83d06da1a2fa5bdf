"""The second half of a model call: how it ended is read, recorded and charged."""

from typing import Any, Final

from reknit.formats import Usage
from reknit.formats.answers import Answer
from reknit.formats.members import plain
from reknit.guard import outcomes
from reknit.guard.errors import BudgetExceeded
from reknit.guard.limits.budgets import Need
from reknit.guard.model_calls import costs, refusals
from reknit.guard.model_calls.admission import PendingModelCall
from reknit.guard.model_calls.unanswered import may_be_billed
from reknit.guard.telemetry.spans import CLIENT_RETRIES, captured, text
from reknit.protocol import names, signs

OUTPUT: Final = "gen_ai.output.messages"
ASSUMED_USD: Final = "reknit.budget.assumed_usd"  # charged to budgets beyond the cost, as no usage came
_NEARLY: Final = 0.9  # of the guard's cap; an answer that stops well short of it has met another limit


class ModelCall(PendingModelCall):
    """One request to a model. Sleep its `pauses`, send `request.wire`, then call `end`, `fail` or `settle`."""

    answer: Answer | None = None  # once it has been read to its end
    overflow: str | None = None  # the provider's words, if it refused the prompt for its length
    refusal = ""  # its words, if it refused the request with an error status
    guards_fault: refusals.GuardsFault | None = None  # what it refused, if that is something that the guard added
    cures_refused = False  # the user's own request might have been taken
    cut: BudgetExceeded | None = None  # for the caller, if the guard's own cap cut the answer short
    _cost_without_usage: float | None = 0.0  # unknown if the provider may have billed a call that it did not answer

    def end(self, response: Any) -> None:
        """Settle the call with its whole response: JSON, or the objects that a client parsed that into."""
        request = self.request
        usage = None
        model = None
        try:
            read = request.format.read_response(response)
            usage = read.usage or costs.estimated_usage(request, request.format.tokens_in(read.answer))
            model = read.model
            if self.guard.settings.capture_content:
                self.span.attributes[OUTPUT] = captured(read.answer)
            if read.error:
                self.note_error_in_response(read.error)
            else:
                self.note_answer(request.format.read_answer(response), read.usage)
        except Exception as fault:
            self.guard.fault("reading a response", fault)
        self.settle(usage or costs.estimated_usage(request, 0), model)

    def fail(self, error: BaseException, status: int | None = None, details: Any = None, response: Any = None) -> None:
        """Settle a call that failed. It may have brought a `response`, which the caller could not use.

        `status` and `details` are the HTTP status and the body with which the provider refused it, if it did.
        """
        if self.ended:
            return
        self.note_error(error)
        if self.request.note is not None:  # the model has not heard it
            self.run.note = self.request.note
        if status is not None:
            self.refusal = self._blame(status, details or str(error))
        if response is not None:
            self.span.attributes[names.BLAMELESS] = "bad_request"
            self.end(response)
        elif self.is_charged_unanswered(error, status):
            self.settle(costs.estimated_usage(self.request, 0), None)
        else:
            self._cost_without_usage = None if may_be_billed(error, status) else 0.0
            self.settle(None, None)

    def is_charged_unanswered(self, error: BaseException | None, status: int | None) -> bool:
        """Whether a try that ended in this way is charged its reservation, since the provider may bill for it."""
        return self.bounded and self.reservation is not None and may_be_billed(error, status)

    def note_answer(self, answer: Answer | None, usage: Usage | None) -> None:
        """Stamp the signs of an answer that was read to its end, or fail the call if the guard's cap cut it."""
        if answer is None:
            return
        request = self.request
        if self._was_cut(answer, usage):
            self._note_cut()
            return
        self.answer = answer
        if answer.filled_window:
            self.overflow = "the answer filled the context window"
        self.guard.signs.stamp_answer(
            self.span, answer, request.format, request.wire.body, is_label=self.asks_for_label
        )
        if answer.calls and not self.run.tool_calls and self.span.attributes[signs.ANSWER] == signs.OK:
            self.run.asked_tools = [call.name for call in answer.calls.values()]

    def _was_cut(self, answer: Answer, usage: Usage | None) -> bool:
        request = self.request
        if request.cap is None or answer.filled_window:
            return False
        output = None if usage is None or usage.estimated or not usage.output else usage.output
        if answer.finish == signs.LENGTH or answer.another_choice_cut:
            return output is None or output >= _NEARLY * request.cap / request.format.answer_count(request.wire.body)
        return answer.finish == signs.TOOL_CALLS and output == request.cap  # some servers say so of a call cut in two

    def _note_cut(self) -> None:
        assert self.reservation is not None
        self.request.was_cut = True
        why = f"the answer was cut short at {self.request.cap:,} tokens, "
        if (limit := self.reservation.need.exhausts) is not None:
            self.cut = self.over(limit, f"{why}which is all that {limit.owner} had left")
        else:
            self.cut = BudgetExceeded(f"{why}its share of the budget; raise the budget, or give the call its own cap")
            self.cut.run_id = self.run.id
        assert self.cut is not None
        self.note_error(self.cut)

    def note_client_retry(self) -> None:
        """Count one more time that the driver's client has sent this call again by itself."""
        attributes = self.span.attributes
        attributes[CLIENT_RETRIES] = attributes.get(CLIENT_RETRIES, 0) + 1

    def note_error_in_response(self, error: Any) -> None:
        """Record an error inside a response whose status said success."""
        error = plain(error)
        detail = f": {error}" if self.guard.settings.capture_content else ""
        outcomes.mark_failed(self.span, "error_in_response", f"the provider reported an error in its response{detail}")
        self._blame(self.request.format.error_status(error), error)

    def _blame(self, status: int | None, details: Any) -> str:
        """Mark a failure that is not the model's, and give the provider's words."""
        request = self.request
        attributes = self.span.attributes
        if status is not None:
            attributes[names.HTTP_STATUS] = status
        message = request.format.error_message(details)
        if blame := refusals.guards_fault(request, status, message):
            attributes[names.BLAMELESS] = "guard"
            self.guards_fault = blame
        elif request.format.is_overflow(status, message):
            self.overflow = message
            attributes[names.BLAMELESS] = "overflow"
        elif request.format.is_callers_fault(status, message) and not request.is_switched_by_lease:
            attributes[names.BLAMELESS] = "bad_request"
        if self.guards_fault is None and refusals.may_be_cures_fault(request, status, message):
            self.cures_refused = True
            if ids := [lease.id for lease in request.cures if lease is not None]:
                attributes[names.REFUSED_LEASES] = ",".join(dict.fromkeys(ids))
        return message

    def settle(self, usage: Usage | None, answered_by: object) -> None:
        """End the call: record its usage, release its reservation and charge its run. None is charged nothing.

        Where the usage is only an estimate, a budget is charged all that the call reserved.
        """
        if self.ended:
            return
        request = self.request
        model = answered_by if isinstance(answered_by, str) else None
        cost = self._cost_without_usage
        if usage is not None:
            if self.reservation is not None:
                usage = self._learn(usage, model)
            cost = costs.cost_of(request, usage, model)
            if request.relied_on_estimate:
                costs.learn_density(request, usage)
        self._record(usage, cost, answered_by)
        with self.guard.lock:
            if self.reservation is not None:
                self.reservation.release()
            self.run.model_calls += 1
            if self.overflow is not None:
                self._count_overflow()
            if usage is not None:
                self._charge(usage, cost)
            elif cost is None:
                self.run.has_uncounted_call = True
            if self.today is not None:
                self.today.save()
        self.close()

    def _learn(self, usage: Usage, answered_by: str | None) -> Usage:
        """Learn from a call under a budget, and give its usage: an estimate, if the provider counts nothing."""
        request = self.request
        if not (usage.input or usage.output):
            usage = costs.estimated_usage(request, 0)
        if self.span.error is None and names.BLAMELESS not in self.span.attributes:
            request.facts().gives_usage = not usage.estimated
            if usage.estimated and self.bounded:
                self.guard.warn(
                    f"{request.model} gave no count of its tokens, so a budget is charged all that the call reserved"
                )
        costs.learn_model(request, self.run, usage, answered_by)
        return usage

    def return_step(self) -> None:
        """Take the call out of the count of steps, as the same request is to be sent again."""
        with self.guard.lock:
            for tally in self.tallies():
                tally.steps -= self.takes_step

    def _record(self, usage: Usage | None, cost: float | None, answered_by: object) -> None:
        attributes = self.span.attributes
        if cost is not None:
            attributes[names.COST] = cost
        if isinstance(answered_by, str):
            attributes[names.RESPONSE_MODEL] = text(answered_by)
            self._stamp_switch(answered_by)
        if self.overflow is not None and not self.guard.settings.trim_on_overflow:
            self.run.would(self.span, "trim_on_overflow", "the prompt would be trimmed and sent once more")
        if usage is None:
            return
        if self.request.usual_price is not None:
            attributes[names.USUAL_COST] = self.request.usual_price.of(usage)
        attributes[names.INPUT_TOKENS] = usage.input
        attributes[names.OUTPUT_TOKENS] = usage.output
        if usage.cache_read:
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read
        if usage.cache_write:
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
        if usage.estimated:
            attributes[names.ESTIMATED] = True

    def _stamp_switch(self, answered_by: str) -> None:
        request = self.request
        if request.failover is not None:
            return
        if request.provider is None:
            self.guard.signs.stamp_switch(self.span, request.asked, request.model, answered_by)
        else:  # whatever it calls itself, it answered from another address
            self.span.attributes[signs.SWITCH] = signs.FOLLOWED

    def _count_overflow(self) -> None:
        run = self.run
        run.overflowed = True
        run.largest_model = self.request.asked
        run.largest_prompt = max(run.largest_prompt or 0, costs.estimated_usage(self.request, 0).input)

    def _charge(self, usage: Usage, cost: float | None) -> None:
        run = self.run
        run.input_tokens += usage.input
        run.output_tokens += usage.output
        prompt = max(part.usage.input for part in usage.parts) if usage.parts else usage.input
        if not self.embeds and (run.largest_prompt is None or prompt > run.largest_prompt):
            run.largest_prompt = prompt
            if not run.overflowed:
                run.largest_model = self.request.asked
        for tally in self.tallies():
            tally.tokens += usage.input + usage.output
            tally.usd += cost or 0.0
            tally.priced &= cost is not None
        if usage.estimated and self.bounded and self.reservation is not None:
            self._charge_reservation(self.reservation.need, usage, cost)

    def _charge_reservation(self, reserved: Need, estimate: Usage, cost: float | None) -> None:
        """A model that has never counted a prompt is taken to count this one as densely as any does."""
        most_usd = (reserved.most_usd or 0.0) + reserved.doubt * (reserved.prompt_usd or 0.0)
        most_tokens = reserved.most_tokens + int(reserved.doubt * reserved.prompt_tokens)
        usd = max(most_usd - (cost or 0.0), 0.0)
        tokens = max(most_tokens - estimate.input - estimate.output, 0)
        self.span.attributes[ASSUMED_USD] = usd
        for tally in self.tallies():
            tally.assumed_usd += usd
            tally.assumed_tokens += tokens
