"""The second half of a model call: how it ended is read, recorded and charged."""

from typing import Any, Final

from reknit.formats import Usage
from reknit.formats.answers import Answer
from reknit.formats.members import plain
from reknit.guard import outcomes
from reknit.guard.model_calls import costs
from reknit.guard.model_calls.admission import PendingModelCall
from reknit.guard.telemetry.spans import CLIENT_RETRIES, captured, text
from reknit.protocol import names

OUTPUT: Final = "gen_ai.output.messages"
_CALLERS_FAULT: Final = (400, 413, 422)


class ModelCall(PendingModelCall):
    """One request to a model. Sleep its `pauses`, send `request.wire`, then call `end`, `fail` or `settle`."""

    overflow: str | None = None  # the provider's words, if it refused the prompt for its length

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
                self.note_answer(request.format.read_answer(response))
        except Exception as fault:
            self.guard.fault("reading a response", fault)
        self.settle(usage or costs.estimated_usage(request, 0), model)

    def fail(self, error: BaseException, status: int | None = None, details: Any = None, response: Any = None) -> None:
        """Settle a call that failed. It is charged only if it brought a `response`, which the caller could not use.

        `status` and `details` are the HTTP status and the body with which the provider refused it, if it did.
        """
        if self.ended:
            return
        self.note_error(error)
        if self.request.note is not None:  # the model has not heard it
            self.run.note = self.request.note
        if status is not None:
            self._blame(status, details or str(error))
        if response is None:
            self.settle(None, None)
        else:
            self.span.attributes[names.BLAMELESS] = "bad_request"
            self.end(response)

    def note_answer(self, answer: Answer | None) -> None:
        """Stamp the signs of an answer that was read to its end."""
        if answer is not None:
            request = self.request
            body = request.wire.body
            self.guard.signs.stamp_answer(self.span, answer, request.format, body, is_label=self.asks_for_label)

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

    def _blame(self, status: int | None, details: Any) -> None:
        """Mark a failure that is not the model's."""
        request = self.request
        message = request.format.error_message(details)
        if request.format.is_overflow(status, message):
            self.overflow = message
            self.span.attributes[names.BLAMELESS] = "overflow"
        elif status in _CALLERS_FAULT and request.model == request.asked:  # after a switch, it may be the cure's fault
            self.span.attributes[names.BLAMELESS] = "bad_request"

    def settle(self, usage: Usage | None, answered_by: object) -> None:
        """End the call: record its usage, release its reservation and charge its run. None is charged nothing."""
        if self.ended:
            return
        request = self.request
        cost: float | None = 0.0
        if usage is not None:
            if self.reservation is not None and self.span.error is None:
                usage = costs.usage_for_budget(request, usage)
            cost = costs.cost_of(request, usage, answered_by)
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
            if self.today is not None:
                self.today.save()
        self.close()

    def _record(self, usage: Usage | None, cost: float | None, answered_by: object) -> None:
        attributes = self.span.attributes
        if cost is not None:
            attributes[names.COST] = cost
        if isinstance(answered_by, str):
            attributes[names.RESPONSE_MODEL] = text(answered_by)
            self.guard.signs.stamp_switch(self.span, self.request.asked, self.request.model, answered_by)
        if self.overflow is not None and not self.guard.settings.trim_on_overflow:
            self.run.would(self.span, "trim_on_overflow", "the prompt would be trimmed and sent once more")
        if usage is None:
            return
        attributes[names.INPUT_TOKENS] = usage.input
        attributes[names.OUTPUT_TOKENS] = usage.output
        if usage.cache_read:
            attributes[names.CACHE_READ_TOKENS] = usage.cache_read
        if usage.cache_write:
            attributes[names.CACHE_WRITE_TOKENS] = usage.cache_write
        if usage.estimated:
            attributes[names.ESTIMATED] = True

    def _count_overflow(self) -> None:
        run = self.run
        run.overflowed = True
        run.largest_model = self.request.asked
        run.largest_prompt = max(run.largest_prompt or 0, costs.estimated_usage(self.request, 0).input)

    def _charge(self, usage: Usage, cost: float | None) -> None:
        run = self.run
        run.input_tokens += usage.input
        run.output_tokens += usage.output
        if run.largest_prompt is None or usage.input > run.largest_prompt:
            run.largest_prompt = usage.input
            if not run.overflowed:
                run.largest_model = self.request.asked
        for tally in self.tallies():
            tally.tokens += usage.input + usage.output
            tally.usd += cost or 0.0
            tally.priced &= cost is not None
