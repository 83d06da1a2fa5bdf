"""A model call's request on its way out, and the changes that cures and budgets make to it."""

from collections.abc import Callable, Sequence
from typing import Final

from reknit.cures import cure_named
from reknit.formats import Body, WireRequest
from reknit.formats.base import CONVERSATION
from reknit.formats.members import without
from reknit.formats.prices import Price, listed_price
from reknit.formats.trimming import trim
from reknit.guard.model_calls.attempt import Attempt
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.memory import ModelFacts
from reknit.guard.model_calls.providers import Backup, DeclaredProvider, Destination
from reknit.guard.model_calls.withdrawal import without_blocked_tools
from reknit.guard.runs import RunState
from reknit.guard.signs.switches import is_same_model
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names
from reknit.protocol.leases import Lease

_CREDENTIALS: Final = frozenset({"api_key", "extra_headers"})  # some proxies take these in the body


class OutgoingRequest:
    """The request of one model call. It records each change on the call's span, and is a cure's `ModelRequest`."""

    note: str | None = None  # the run's note to the model, if this request carries it
    relied_on_estimate = False  # a trim or a budget did, so the provider's count is worth learning from
    cures: tuple[Lease | None, ...] = ()  # what has changed its prompt or its model; None is the code's own option
    is_switched_by_lease = False
    hosted_tools: Sequence[str] = ()  # the kinds of its tools that run at the provider
    cap: int | None = None  # the output tokens to which a budget has held it
    cap_name = ""  # the setting that says so
    _measured: tuple[Body, int] | None = None  # a body, and the estimated size of its prompt
    was_cut = False  # by that cap
    asks_for_usage = False  # for a budget, and unknown to the caller
    provider: DeclaredProvider | None = None  # where it is to be sent, unless that is the one which the caller chose
    failover: str | None = None  # why it goes to a backup, if it does
    usual_price: Price | None = None  # that of the model which the backup stands in for
    find_destination: Callable[[Backup], Destination | str] | None = None  # if any provider is declared
    _facts: ModelFacts | None = None  # until it is sent to another model

    def __init__(
        self, endpoint: Endpoint, wire: WireRequest, attempt: Attempt, asked: str, run: RunState, span: LiveSpan
    ) -> None:
        self.endpoint = endpoint
        self.format = endpoint.format
        self.wire = wire  # what is to be sent; the caller's own object until something changes
        self.attempt = attempt
        self.asked = asked
        self.model = asked
        self.guard = run.guard
        self._run = run
        self._span = span

    def apply_cures(self) -> None:
        """Make the changes that the run's leases and the attempt call for."""
        self.hosted_tools = self.format.hosted_tools(self.wire.body)
        for kind in self.hosted_tools:
            self.guard.warn(f"{kind} runs at the provider, so no limit, plan or cure reaches its calls")
        if invalid := self.guard.models.invalid_thoughts:
            self._set_body(self.format.without_thoughts(self.wire.body, invalid))
        leases = self._run.cures() if self.attempt.cured else ()
        if leases:
            leases = [lease for lease in leases if lease.target_kind != "model" or lease.target == self.asked]
        for lease in leases:
            cure_named(lease.cure).change_prompt(self, lease)
        if self.attempt.trim_to is not None:
            self._trim_estimate(self.attempt.trim_to, "trim_on_overflow", None)
        for lease in leases:
            cure_named(lease.cure).route_request(self, lease)
        if self.attempt.cured and self.format.operation == CONVERSATION:
            self._add_notes()  # last, or a trim would take one for the latest request
        if self._run.withdraws_tools:
            self._withdraw_tools(leases)

    def _withdraw_tools(self, leases: Sequence[Lease]) -> None:
        for lease in leases:
            body = without_blocked_tools(self.format, self.wire.body, lease, self._run, self._span)
            if body is not self.wire.body:
                self._set_body(body)
                self._note_change(lease)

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
        self._set_body(self.format.with_note(self.wire.body, note))
        self._note_change(None)

    def _set_body(self, body: Body) -> None:
        if body is not self.wire.body:
            self.wire = WireRequest(self.wire.path, body)

    def _set_option(self, body: Body) -> None:
        """Take a body that has the same prompt, whose size then need not be estimated again."""
        if self._measured is not None and self._measured[0] is self.wire.body:
            self._measured = (body, self._measured[1])
        self._set_body(body)

    def _note_change(self, lease: Lease | None) -> None:
        self.cures += (lease,)
        self.guard.models.has_changed_prompts = True

    def facts(self) -> ModelFacts:
        """What is known of the model that it goes to."""
        if self._facts is None:
            self._facts = self.guard.models.facts(self.endpoint.url, self.wire.path, self.model)
        return self._facts

    def usable_cap_name(self) -> str | None:
        """The setting by which its output can be capped, if the model takes any."""
        refused = self.facts().refused_caps
        for name in self.format.cap_names(self.wire):
            if name not in refused:
                return name
        return None

    def cap_output(self, tokens: int) -> None:
        """Hold its answer to what a budget has reserved."""
        name = self.usable_cap_name()
        if name is not None:
            self._set_option(self.format.with_output_cap(self.wire.body, name, tokens))
            self.cap_name = name
            self.cap = self.format.output_cap(self.wire.body)

    def ask_for_usage(self) -> None:
        """Have the provider count its tokens, where it does so only if asked."""
        body = self.format.asking_for_usage(self.wire)
        if body is not None and self.attempt.asks_for_usage and self.facts().takes_usage_option:
            self._set_option(body)
            self.asks_for_usage = True

    def can_resend(self) -> bool:
        """Whether its answer can be dropped and asked for again, unseen by the caller and with no second effect."""
        format = self.format
        body = self.wire.body
        if format.asks_for_stream(self.wire) or format.answers_later(body):
            return False
        return not (format.held_by_provider(body) or self.hosted_tools)

    def prompt_tokens(self) -> int:
        """The prompt's estimated size."""
        body = self.wire.body
        if self._measured is None or self._measured[0] is not body:
            self._measured = (body, self.format.prompt_tokens(body))
        return self._measured[1]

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
        self._set_body(trimmed)
        self._note_change(lease)
        self._run.cured(self._span, cure, f"prompt of about {before:,} tokens -> {self.prompt_tokens():,}", lease)

    def switch(self, model: str, lease: Lease | None) -> None:
        """Address the request to another model, if that can take it. Without a lease, a budget has asked for it."""
        cure = "cheaper_model" if lease is None else lease.cure
        if why := self._obstacle(model):
            self._note_not_sent(cure, model, why)
        elif model != self.model:
            self.wire = self.format.switch(self.wire, model)
            self._run.cured(self._span, cure, f"model {self.model} -> {model}", lease)
            self._note_change(lease)
            self.is_switched_by_lease |= lease is not None
            self.model = model
            self._facts = None
            self._span.attributes[names.REQUEST_MODEL] = model

    def move(self, provider: str, model: str, lease: Lease) -> None:
        """Address the request to a model at a declared provider, if that can take it."""
        find = self.find_destination
        found = find(Backup(provider, model)) if find else f"the provider {provider} is not declared"
        if isinstance(found, str):
            self.guard.warn(f"calls to {self.asked} cannot be switched: {found}")
            self._note_not_sent(lease.cure, f"{model} at {provider}", found)
        elif found.provider is self.provider:
            self.switch(model, lease)
        elif why := self._obstacle(model):
            self._note_not_sent(lease.cure, str(found), why)
        else:
            self._go_to(found, lease.cure, lease)
            self._note_change(lease)
            self.is_switched_by_lease = True

    def fail_over(self, backup: Destination, why: str) -> None:
        """Address the request to a backup, for one of the reasons that `names.FAILOVER` lists."""
        self.usual_price = self.price(self.model, None, None)
        self._go_to(backup, "failover", None)
        self.failover = why
        self.guard.models.has_changed_prompts = True  # the first provider may refuse the backup's reasoning
        self._span.attributes[names.FAILOVER] = why
        self._span.attributes[names.BACKUP] = str(backup)

    def _go_to(self, place: Destination, cure: str, lease: Lease | None) -> None:
        if is_same_model(self.model, place.model):
            self.wire = self.format.rehost(self.wire, place.model)
        else:
            self.wire = self.format.switch(self.wire, place.model)
        if not _CREDENTIALS.isdisjoint(self.wire.body):
            self._set_body(without(self.wire.body, *_CREDENTIALS))
        self._run.cured(self._span, cure, f"model {self.model} -> {place}", lease)
        self.provider = place.provider
        self.endpoint = place.endpoint
        self.format = place.endpoint.format.dialect(self.wire)  # a cloud may frame the same events in its own way
        self.model = place.model
        self._facts = None
        attributes = self._span.attributes
        attributes[names.REQUEST_MODEL] = place.model
        attributes[names.PROVIDER] = place.endpoint.provider

    def _obstacle(self, model: str) -> str | None:
        format = self.format
        if model == self.model:
            return format.switch_obstacle(self.wire.body, None)
        return format.model_obstacle(self.wire, model) or format.switch_obstacle(self.wire.body, self.window(model))

    def _note_not_sent(self, cure: str, place: str, why: str) -> None:
        self._span.add_event("reknit.not_cured", {names.CURE: cure, names.CHANGE: f"not sent to {place}: {why}"})

    def price(self, model: str, answered_by: str | None, tier: str | None) -> Price | None:
        """The price of a call to a model: the user's, or else the listed one. That of the model that answers wins."""
        own = self.guard.settings.prices
        if own and self.provider is not None and (price := own.get(f"{self.provider.name}/{model}")):
            return price
        if own and (price := own.get(answered_by or model) or own.get(model)):
            return price
        return (self._listed_price(answered_by, tier) if answered_by else None) or self._listed_price(model, tier)

    def _listed_price(self, model: str, tier: str | None = None) -> Price | None:
        if self.format.price_list is not None:
            return listed_price(model, self.format.price_list, None, tier)
        return listed_price(model, self.endpoint.provider, self.endpoint.url, tier)

    def window(self, model: str) -> int | None:
        """The most tokens that a model takes, if that is known."""
        for price in (self.guard.settings.prices.get(model), self._listed_price(model)):
            if price and price.window:  # a user's price may name none
                return price.window
        return None
