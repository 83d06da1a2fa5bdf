"""The protocol between the guard and whatever sends a model call: a patched client, or a proxy."""

from typing import Any

import msgspec

from reknit.formats import WireRequest
from reknit.formats.trimming import trim
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.costs import estimated_usage
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.streams import ResponseStream
from reknit.guard.runs import Frame
from reknit.guard.state import GuardState


class HttpStatusError(Exception):
    """A provider's refusal, for a driver that has only its HTTP status and body."""

    def __init__(self, status: int, content: str) -> None:
        super().__init__(f"HTTP {status}: {content}")
        self.status_code = status


class ModelExchange:
    """One request as its caller sees it: a model call, and a second if the first is refused for its length.

    It does no I/O. The driver begins a call, sleeps its pauses, sends its request, and reports the outcome with
    one of the other methods.

    Args:
        guard: The guard that the call belongs to. It must be on.
        endpoint: Where the request goes.
        request: What the caller wants to send. It is never changed, and is what `call.request.wire` still is
            if no cure changes anything.
        frame: The call's place in a run. By default, that of the current context.

    Example:
        >>> exchange = ModelExchange(guard, endpoint, WireRequest(path, body), frame)
        >>> while True:
        ...     call = exchange.begin()
        ...     for pause in call.pauses(None):
        ...         await sleep(pause)
        ...     reply = await post(call.request.wire)
        ...     if reply.status == 200:
        ...         exchange.received(reply.content, reply.content_type)
        ...         break
        ...     if not exchange.rejected(reply.status, reply.content):
        ...         break
    """

    _call: ModelCall | None = None  # the one that has begun, and whose outcome is not yet reported
    _trim_to: int | None = None

    def __init__(self, guard: GuardState, endpoint: Endpoint, request: WireRequest, frame: Frame | None = None) -> None:
        self._guard = guard
        self._endpoint = endpoint
        self._request = request
        self._frame = frame

    def begin(self) -> ModelCall:
        """Start the next call. Raises a ReknitError if it is refused."""
        self._call = ModelCall(self._guard, self._endpoint, self._request, self._frame, self._trim_to)
        return self._call

    def answered(self, response: Any) -> None:
        """Report a whole response that is already parsed, into JSON or a client's objects."""
        self._take_call().end(response)

    def received(self, content: bytes, content_type: str) -> None:
        """Report a successful response whose bytes have all come."""
        if self._is_events(content_type):
            stream = self.streaming(content_type)
            stream.feed(content)
            stream.finish(whole=True)
            return
        call = self._take_call()
        try:
            response = msgspec.json.decode(content)
        except (ValueError, RecursionError) as error:
            self._guard.fault("following a response", error)
            call.settle(estimated_usage(call.request, 0), None)
        else:
            call.end(response)

    def streaming(self, content_type: str) -> ResponseStream:
        """Report a successful response whose bytes are still to come. The stream settles the call."""
        return ResponseStream(self._take_call(), events=self._is_events(content_type))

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
        is_retry = self._trim_to is not None
        if call.overflow is None or is_retry or not (self._guard.acts and self._guard.settings.trim_on_overflow):
            return False
        self._trim_to = self._size_that_fits(call, call.overflow)
        return self._trim_to is not None

    def _take_call(self) -> ModelCall:
        call = self._call
        assert call is not None, "no call has begun"
        self._call = None
        return call

    def _is_events(self, content_type: str) -> bool:
        """Some servers answer a request for a stream with one document."""
        return self._endpoint.format.asks_for_stream(self._request) and "json" not in content_type

    def _size_that_fits(self, call: ModelCall, overflow: str) -> int | None:
        """The size to trim a refused prompt to; None if it cannot be made smaller."""
        format = self._endpoint.format
        body = call.request.wire.body
        try:
            size = int(format.prompt_tokens(body) * format.share_that_fits(overflow))
            return None if trim(format, body, size) is body else size
        except Exception as error:
            self._guard.fault("trimming a refused prompt", error)
            return None
