"""Send a request to its model's backup when its provider fails, or is known to be failing."""

from typing import TYPE_CHECKING, Final

from reknit.formats.families import why_not_served
from reknit.guard.model_calls.breaker import Breaker
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.providers import Backup, Destination, Reach
from reknit.guard.model_calls.request import OutgoingRequest
from reknit.guard.model_calls.unanswered import is_connection_error, may_be_billed
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, signs

if TYPE_CHECKING:
    from reknit.guard.model_calls.call import ModelCall

_HELD: Final = "the first provider holds this conversation's history, which cannot move to another"
_MAY_HAVE_ACTED: Final = "the first provider may already have called the request's MCP tools"


class Failover:
    """One request's way: to its first provider, to the backup if that fails, and back if the backup does too.

    Args:
        guard: Holds the backups and the breakers.
        endpoint: Where the caller sends the request.
        reach: The driver's way to a declared provider, if it has one.
        has_retries: Whether the caller's client would have sent the request again by itself.
    """

    is_standing_by = False  # the call under way has a backup that has not been tried
    note: str | None = None  # for the caller's error: what failover did, or why it could not help
    _backup: Destination | None = None
    _at_backup: str | None = None  # why the request goes there: names.AFTER_FAILURE or names.SKIPPED
    _has_returned = False  # to the first provider, whose outcome stands
    _obstacle: str | None = None
    _breaker: Breaker | None = None  # of the first provider, while a call to it is under way
    _began = 0.0
    _held_span: LiveSpan | None = None

    def __init__(self, guard: GuardState, endpoint: Endpoint, reach: Reach | None, *, has_retries: bool) -> None:
        self._guard = guard
        self._endpoint = endpoint
        self._reach = reach
        self._has_retries = has_retries

    def destination(self, backup: Backup) -> Destination | str:
        """Where a model at a declared provider is, or else why this request cannot go there."""
        own = self._endpoint
        if backup.provider is None:
            return _served(Destination(None, own, backup.model.removeprefix(own.prefix)))
        provider = self._guard.settings.providers.get(backup.provider)
        if provider is None:
            return f"the provider {backup.provider} is not declared; add it to providers"
        if self._reach is None:
            return f"their client cannot reach the provider {provider.name}; name another model of their own provider"
        found = self._reach(provider, backup.model)
        if isinstance(found, str):
            return found
        return _served(Destination(None if found is own else provider, found, backup.model.removeprefix(found.prefix)))

    def route(self, request: OutgoingRequest) -> None:
        """Address a call, once cures have changed it, to the backup if that is where it must go."""
        self.is_standing_by = False
        guard = self._guard
        is_held = request.format.held_by_provider(request.wire.body)
        if is_held and self._continues_elsewhere(request):
            return
        if self._at_backup is None:
            self._backup = self._backup_for(request)
            if self._backup is None or not guard.acts:
                return
            self._obstacle = _HELD if is_held else None
            self.is_standing_by = not (is_held or self._has_returned)
            if self._goes_to_first(request):
                return
            self.is_standing_by = False
            self._at_backup = names.SKIPPED
        assert self._backup is not None
        request.fail_over(self._backup, self._at_backup)

    def reads_ahead(self, request: OutgoingRequest) -> bool:
        """Whether the start of this call's stream is to be read before its caller has it."""
        return self.is_standing_by or request.provider is not None or self._at_backup is not None

    def answered(self, request: OutgoingRequest, response_id: object) -> None:
        """Note that a call's answer has come, or begun to."""
        guard = self._guard
        with guard.lock:
            if self._breaker is not None:
                self._breaker.answered(guard.clock() - self._began)
                self._breaker = None
            if request.provider is not None and request.format.holds_history and isinstance(response_id, str):
                model = request.endpoint.prefix + request.model
                guard.models.note_holder(response_id, Backup(request.provider.name, model))

    def ended(self, call: "ModelCall", error: BaseException | None, status: int | None) -> None:
        """Tell the breaker how a call has ended, unless it has heard of its answer."""
        breaker = self._breaker
        if breaker is None:
            return
        self._breaker = None
        now = self._guard.clock()
        with self._guard.lock:
            if _is_providers_fault(call, error, status):
                breaker.failed(self, now)
            elif call.span.attributes.get(names.BLAMELESS) == "cancelled":
                breaker.given_up(self, now - self._began, now)
            else:
                breaker.withdrawn(self, now)

    def withdraw(self) -> None:
        """Tell the breaker that a call was refused before it was sent."""
        if self._breaker is not None:
            with self._guard.lock:
                self._breaker.withdrawn(self, self._guard.clock())
            self._breaker = None

    def goes_on(self, call: "ModelCall", error: BaseException | None, status: int | None) -> bool:
        """Whether a request that nothing else can mend is to be sent to another provider."""
        if self._backup is None or self._has_returned:
            return False
        if self._at_backup is not None:
            return self._returns(call, error, status)
        if not _is_providers_fault(call, error, status):
            return False
        request = call.request
        if not self._guard.acts:
            call.run.would(call.run.span, "failover", f"model {request.model} -> {self._backup}")
            return False
        if self._obstacle is None and may_be_billed(error, status) and _calls_mcp(request):
            self._obstacle = _MAY_HAVE_ACTED
        if self._obstacle is None:
            self._at_backup = names.AFTER_FAILURE
            return True
        self.note = f"the call did not fail over to {self._backup}: {self._obstacle}"
        self._has_returned = True
        return self.is_standing_by and self._has_retries

    def emit(self, span: LiveSpan, *, is_run: bool) -> None:
        """Emit a call's span. Outside any run it also stands for one, whose outcome is that of the last call."""
        if self._held_span is not None:
            attributes = self._held_span.attributes
            attributes.pop(signs.RUN_UNSERVED, None)
            for name in (signs.RUN_SERVED, signs.RUN_UNSERVED, signs.RUN_ANSWER):
                if name in span.attributes:
                    attributes[name] = span.attributes[name]
            self.release()
        if is_run and self.is_standing_by and span.error is not None and names.BLAMELESS not in span.attributes:
            self._held_span = span
        else:
            self._guard.emit(span)

    def release(self) -> None:
        """Emit the span that waits for the next call's outcome, if there is one."""
        span = self._held_span
        self._held_span = None
        if span is not None:
            self._guard.emit(span)

    def _backup_for(self, request: OutgoingRequest) -> Destination | None:
        """What cannot work is said at the first call, rather than when the provider fails."""
        backups = self._guard.settings.failover
        own = backups.get(request.endpoint.prefix + request.model) or backups.get(request.model)
        backup = own or backups.get(self._endpoint.prefix + request.asked) or backups.get(request.asked)
        if backup is None:
            return None
        obstacle = None if backup.model == request.model else request.format.model_obstacle(request.wire, backup.model)
        found = obstacle or self.destination(backup)
        if isinstance(found, str):
            self._guard.warn(f"calls to {request.asked} cannot fail over: {found}")
            return None
        if found.provider is not request.provider or found.model != request.model:
            return found
        if not request.is_switched_by_lease and backup is own:
            self._guard.warn(
                f"calls to {request.asked} already go to its backup, so they cannot fail over; name another"
            )
        return None

    def _goes_to_first(self, request: OutgoingRequest) -> bool:
        guard = self._guard
        place = request.endpoint.url if request.provider is None else request.provider.name
        self._began = guard.clock()
        with guard.lock:
            breaker = guard.models.breaker(place, request.model)
            if self.is_standing_by and not breaker.admits(self, self._began):
                return False
        self._breaker = breaker
        return True

    def _continues_elsewhere(self, request: OutgoingRequest) -> bool:
        """A conversation that began at a declared provider stays there, since the first knows nothing of it."""
        holder = self._guard.models.holders.get(request.format.continued_id(request.wire.body))
        found = None if holder is None else self.destination(holder)
        if not isinstance(found, Destination):
            return False
        request.fail_over(found, names.CONTINUED)
        return True

    def _returns(self, call: "ModelCall", error: BaseException | None, status: int | None) -> bool:
        """The first provider gets the tries that it would have had, so that failover never makes things worse."""
        if call.span.error is None or not (error is None or status is not None or is_connection_error(error)):
            return False
        was_skipped = self._at_backup == names.SKIPPED
        if was_skipped and call.overflow is not None:  # the caller can mend that, and cannot mend an outage
            return False
        if not (was_skipped or self._has_retries):
            self.note = f"this error is from the backup, {self._backup}; the first provider had failed before it"
            return False
        failure = f"HTTP {status}" if status else call.span.attributes.get(names.ERROR_TYPE)
        self.note = f"the backup, {self._backup}, failed as well ({failure})"
        self._at_backup = None
        self._has_returned = True
        return True


def _served(place: Destination) -> Destination | str:
    """The place, or else why it is sure to refuse the call."""
    why = why_not_served(place.model, place.endpoint.url, place.endpoint.format.name)
    if why is None:
        return place
    return f"their own provider {why}" if place.provider is None else f"the provider {place.provider.name} {why}"


def _is_providers_fault(call: "ModelCall", error: BaseException | None, status: int | None) -> bool:
    """Not so for a bad request, nor for an exception of the caller's own, such as its deadline."""
    if call.span.error is None or names.BLAMELESS in call.span.attributes or call.cures_refused:
        return False
    return error is None or status is not None or is_connection_error(error)


def _calls_mcp(request: OutgoingRequest) -> bool:
    return any("mcp" in kind for kind in request.format.hosted_tools(request.wire.body))
