"""The protocol between the guard and whatever sends a model call: a patched client, or a proxy."""

from copy import copy
from typing import Any, Final

import msgspec

from reknit.formats import WireRequest
from reknit.formats.members import members_of
from reknit.guard.model_calls.attempt import Attempt
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.costs import estimated_usage
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.failover import Failover
from reknit.guard.model_calls.providers import Reach
from reknit.guard.model_calls.resending import next_attempt
from reknit.guard.model_calls.stream_start import StreamStart
from reknit.guard.model_calls.streams import ResponseStream
from reknit.guard.outcomes import mark_failed
from reknit.guard.runs import Frame
from reknit.guard.state import GuardState
from reknit.protocol import names

_MOST_RESENDS: Final = 6


class HttpStatusError(Exception):
    """A provider's refusal, for a driver that has only its HTTP status and body."""

    def __init__(self, status: int, content: str) -> None:
        super().__init__(f"HTTP {status}: {content}")
        self.status_code = status


class ModelExchange:
    """One request as its caller sees it: a model call, and more if a refusal or a cut answer can be mended.

    It does no I/O. The driver begins a call, sleeps its pauses, sends its request, and reports the outcome with
    one of the other methods. Those raise BudgetExceeded in place of an answer that a budget's cap has cut short.

    Args:
        guard: The guard that the call belongs to. It must be on.
        endpoint: Where the request goes.
        request: What the caller wants to send. It is never changed, and is what `call.request.wire` still is
            if no cure or budget changes anything.
        frame: The call's place in a run. By default, that of the current context.
        reach: The driver's way to the guard's declared providers. With one, the driver must send each call to
            `call.request.provider`, unless that is None.
        has_retries: Whether the driver's client sends a failed request again by itself. It must not do so while
            `has_backup`, and gets those tries if the backup fails too.

    Example:
        >>> exchange = ModelExchange(guard, endpoint, WireRequest(path, body), frame)
        >>> while True:
        ...     call = exchange.begin()
        ...     for pause in call.pauses(None):
        ...         await sleep(pause)
        ...     reply = await post(call.request.wire)
        ...     if reply.status != 200:
        ...         if not exchange.rejected(reply.status, reply.content):
        ...             return reply.content
        ...     elif (content := exchange.received(reply.content, reply.content_type)) is not None:
        ...         return content
    """

    _call: ModelCall | None = None  # the one that has begun, and whose outcome is not yet reported
    _attempt = Attempt()
    _resends = 0
    _refused_before: str | None = None  # the run's refused leases, before this request added to them

    def __init__(
        self,
        guard: GuardState,
        endpoint: Endpoint,
        request: WireRequest,
        frame: Frame | None = None,
        *,
        reach: Reach | None = None,
        has_retries: bool = False,
    ) -> None:
        self._guard = guard
        dialect = endpoint.format.dialect(request)
        self._endpoint = endpoint if dialect is endpoint.format else endpoint._replace(format=dialect)
        self._request = request
        self._frame = frame
        self._failover = None
        if guard.settings.failover or guard.settings.providers:
            self._failover = Failover(guard, endpoint, reach, has_retries=has_retries)

    @property
    def has_backup(self) -> bool:
        """Whether the call under way goes to a backup if it fails."""
        return self._failover is not None and self._failover.is_standing_by

    @property
    def failover_note(self) -> str | None:
        """What the caller's error should add: what failover did, or why it could not help."""
        return None if self._failover is None else self._failover.note

    def begin(self) -> ModelCall:
        """Start the next call. Raises a ReknitError if it is refused."""
        failover = self._failover
        try:
            self._call = ModelCall(self._guard, self._endpoint, self._request, self._frame, self._attempt, failover)
        except BaseException:
            if failover is not None:
                failover.withdraw()
            raise
        return self._call

    def answered(self, response: Any) -> bool:
        """Report a whole response, parsed into JSON or a client's objects. True if the driver is to `begin` again."""
        call = self._take_call()
        call.end(response)
        if self._failover is not None and call.span.error is None:
            self._failover.answered(call.request, members_of(response).get("id"))
        return self._goes_on(call)

    def received(self, content: bytes, content_type: str) -> bytes | None:
        """Report a successful response whose bytes have all come.

        Gives the bytes for the caller, or None if the driver is to `begin` again.
        """
        if self._is_events(content_type):
            if start := self.stream_start(content_type):
                start.feed(content)
                start.feed(b"")
            stream = self.opened(content_type, start)
            return None if stream is None else stream.feed(content) + stream.end()
        try:
            response = msgspec.json.decode(content)
        except (ValueError, RecursionError) as error:
            self._guard.fault("following a response", error)
            call = self._take_call()
            call.settle(estimated_usage(call.request, 0), None)
            self._goes_on(call)
            return content
        return None if self.answered(response) else content

    def opened(self, content_type: str, start: StreamStart | None) -> ResponseStream | None:
        """`started` if the response's start was read, and otherwise `streaming`."""
        return self.streaming(content_type) if start is None else self.started(start)

    def streaming(self, content_type: str) -> ResponseStream:
        """Report a successful response whose bytes are still to come. The stream settles the call."""
        call = self._take_call()
        if self._failover is not None:
            self._failover.answered(call.request, None)
        return ResponseStream(call, events=self._is_events(content_type))

    def stream_start(self, content_type: str) -> StreamStart | None:
        """What to read of a successful response before its caller has any; None if it can go to `streaming` at once.

        Report an exception in that reading with `failed`, and its end with `started`.
        """
        call = self._call
        if call is None or self._failover is None or not self._failover.reads_ahead(call.request):
            return None
        return StreamStart(self._guard, call.request.format, events=self._is_events(content_type))

    def started(self, start: StreamStart) -> ResponseStream | None:
        """Report the start of a stream. Gives the stream, to be fed `start.content` first, or None to `begin` again."""
        assert self._failover is not None
        call = self._take_call()
        if error := start.error():
            call.note_error_in_response(error)
            call.settle(None, None)
        elif start.is_empty:
            mark_failed(call.span, "empty_stream", "the provider ended its stream before any of the answer")
            call.settle(estimated_usage(call.request, 0), None)
        else:
            self._failover.answered(call.request, start.response_id())
        return None if self._goes_on(call) else ResponseStream(call, events=start.events)

    def rejected(self, status: int, content: bytes) -> bool:
        """Report a response with an error status. True if the driver is to `begin` again."""
        text = content.decode(errors="replace")
        try:
            details = msgspec.json.decode(text)
        except (ValueError, RecursionError):  # such as a proxy's page
            details = text
        return self.failed(HttpStatusError(status, text), status, details)

    def failed(
        self, error: BaseException, status: int | None = None, details: Any = None, response: Any = None
    ) -> bool:
        """Report an exception, with the arguments of `ModelCall.fail`. True if the driver is to `begin` again."""
        if self._call is None:
            return False
        call = self._take_call()
        call.fail(error, status, details, response)
        return self._goes_on(call, error, status)

    def _goes_on(self, call: ModelCall, error: BaseException | None = None, status: int | None = None) -> bool:
        """Whether the request is to be sent again, now that a call has ended."""
        failover = self._failover
        if failover is None:
            return self._is_mended(call)
        failover.ended(call, error, status)
        if self._is_mended(call):
            return True
        if not failover.goes_on(call, error, status):
            failover.release()
            return False
        self._attempt = Attempt(trim_to=self._attempt.trim_to, cured=self._attempt.cured)
        call.return_step()
        return True

    def _is_mended(self, call: ModelCall) -> bool:
        """Whether a change to the request may do better at the same provider."""
        if call.span.error is None and call.overflow is None:
            return False
        self._count_against_cures(call)
        attempt = None
        try:
            attempt = next_attempt(call) if self._resends < _MOST_RESENDS else None
        except Exception as error:
            self._guard.fault("mending a refused request", error)
        if attempt is None:
            if call.cut is not None:
                raise copy(call.cut)
            return False
        self._attempt = attempt
        self._resends += 1
        call.return_step()
        return True

    def _count_against_cures(self, call: ModelCall) -> None:
        """Name on the run's span the leases whose change was refused, unless the user's own request is as well."""
        attributes = call.run.span.attributes
        if call.span is call.run.span:
            return
        if refused := call.span.attributes.get(names.REFUSED_LEASES):
            self._refused_before = attributes.get(names.REFUSED_LEASES, "")
            ids = f"{self._refused_before},{refused}".split(",")
            attributes[names.REFUSED_LEASES] = ",".join(dict.fromkeys(filter(None, ids)))
        elif self._refused_before is not None and call.span.attributes.get(names.BLAMELESS) == "bad_request":
            attributes.pop(names.REFUSED_LEASES, None)
            if self._refused_before:
                attributes[names.REFUSED_LEASES] = self._refused_before

    def _take_call(self) -> ModelCall:
        call = self._call
        assert call is not None, "no call has begun"
        self._call = None
        return call

    def _is_events(self, content_type: str) -> bool:
        """Some servers answer a request for a stream with one document."""
        return self._endpoint.format.asks_for_stream(self._request) and "json" not in content_type
