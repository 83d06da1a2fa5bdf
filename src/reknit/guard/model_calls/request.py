"""A model call's request on its way out, and the changes that cures make to it."""

from reknit.cures import cure_named
from reknit.formats import WireRequest
from reknit.formats.prices import Price, listed_price
from reknit.formats.trimming import trim
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.runs import RunState
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names
from reknit.protocol.leases import Lease


class OutgoingRequest:
    """The request of one model call. It records each change on the call's span, and is a cure's `ModelRequest`."""

    note: str | None = None  # the run's note to the model, if this request carries it
    relied_on_estimate = False  # a trim or a budget did, so the provider's count is worth learning from

    def __init__(self, endpoint: Endpoint, wire: WireRequest, asked: str, run: RunState, span: LiveSpan) -> None:
        self.endpoint = endpoint
        self.format = endpoint.format
        self.wire = wire  # what is to be sent; the caller's own object until something changes
        self.asked = asked
        self.model = asked
        self.guard = run.guard
        self._run = run
        self._span = span

    def apply_cures(self, trim_to: int | None) -> None:
        """Make the changes that the run's leases call for. A retry after an overflow is also cut to `trim_to`."""
        for kind in self.format.hosted_tools(self.wire.body):
            self.guard.warn(f"{kind} runs at the provider, so no limit, plan or cure reaches its calls")
        leases = [lease for lease in self._run.cures() if lease.target_kind != "model" or lease.target == self.asked]
        for lease in leases:
            cure_named(lease.cure).change_prompt(self, lease)
        if trim_to is not None:
            self._trim_estimate(trim_to, "trim_on_overflow", None)
        for lease in leases:
            cure_named(lease.cure).route_request(self, lease)
        self._add_notes()  # last, or a trim would take one for the latest request

    def _add_notes(self) -> None:
        run = self._run
        if run.guidance is not None:
            self._add_note(run.guidance)
        note = run.note
        if note is not None:
            run.note = None
            self.note = note
            self._add_note(note)
            run.cured(self._span, "stop_loops", "told the model that it is repeating itself")

    def _add_note(self, note: str) -> None:
        self.wire = WireRequest(self.wire.path, self.format.with_note(self.wire.body, note))

    def prompt_tokens(self) -> int:
        """The prompt's estimated size."""
        return self.format.prompt_tokens(self.wire.body)

    def density(self) -> float:
        """How many of the model's tokens one estimated token has been seen to take."""
        self.relied_on_estimate = True
        return self.guard.density.get(self.model, 1.0)

    def trim(self, max_tokens: int, lease: Lease) -> None:
        """Cut the prompt down to about so many of the model's tokens."""
        self._trim_estimate(int(max_tokens / self.density()), lease.cure, lease)

    def _trim_estimate(self, max_tokens: int, cure: str, lease: Lease | None) -> None:
        body = self.wire.body
        if self.format.held_by_provider(body):
            self.guard.warn("a conversation that the provider holds cannot be trimmed; only the new input is")
        trimmed = trim(self.format, body, max_tokens)
        if trimmed is body:
            return
        before = self.prompt_tokens()
        self.wire = WireRequest(self.wire.path, trimmed)
        self._run.cured(self._span, cure, f"prompt of about {before:,} tokens -> {self.prompt_tokens():,}", lease)

    def switch(self, model: str, lease: Lease | None) -> None:
        """Address the request to another model, if that can take it. Without a lease, a budget has asked for it."""
        cure = "cheaper_model" if lease is None else lease.cure
        if why := self.format.switch_obstacle(self.wire.body, self._window(model)):
            details = {names.CURE: cure, names.CHANGE: f"not sent to {model}: {why}"}
            self._span.add_event("reknit.not_cured", details)
        elif model != self.model:
            self.wire = self.format.switch(self.wire, model)
            self._run.cured(self._span, cure, f"model {self.model} -> {model}", lease)
            self.model = model
            self._span.attributes[names.REQUEST_MODEL] = model

    def price(self, model: str) -> Price | None:
        """A model's price at this endpoint: the user's, or else the listed one."""
        return self.guard.settings.prices.get(model) or self._listed_price(model)

    def _listed_price(self, model: str) -> Price | None:
        return listed_price(model, self.endpoint.provider, self.endpoint.url)

    def _window(self, model: str) -> int | None:
        for price in (self.guard.settings.prices.get(model), self._listed_price(model)):
            if price and price.window:  # a user's price may name none
                return price.window
        return None
