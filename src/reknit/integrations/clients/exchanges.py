"""Drive one request of any client through a `ModelExchange`, with or without `await`."""

import threading
import time
from abc import ABC, abstractmethod
from typing import Any

import anyio

from reknit.formats import WireRequest
from reknit.guard.active import active_guard
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import HttpStatusError, ModelExchange
from reknit.guard.model_calls.providers import Reach
from reknit.guard.model_calls.stream_start import StreamStart
from reknit.guard.model_calls.streams import ResponseStream
from reknit.integrations.clients.backup_requests import add_to_message
from reknit.integrations.clients.sending import sending


class Unanswered(BaseException):
    """Ends a client's own retries after a try that may have been billed, so that the next one is admitted afresh.

    It is no `Exception`, which LiteLLM would turn into an error of its own on the way up.
    """

    def __init__(self, error: BaseException | None, status: int | None, tries: int) -> None:
        self.error = error or HttpStatusError(status or 0, "")
        self.status = status
        self.tries = tries  # that the client has made for the call

    def report(self, exchange: ModelExchange, call: ModelCall) -> None:
        """End the call. The client would have sent it again, so it has taken no step."""
        if not exchange.failed(self.error, self.status):
            call.return_step()


class ClientExchange(ABC):
    """One request in a client's own terms. Each client has a subclass. No client below it counts the request again."""

    call: ModelCall  # the latest
    _start: StreamStart | None = None
    tries = 0  # that the client made for earlier calls of this request

    def __init__(
        self, endpoint: Endpoint, request: WireRequest, reach: Reach | None = None, *, has_retries: bool = False
    ) -> None:
        self.guard = active_guard()
        self.request = request
        self.exchange = ModelExchange(self.guard, endpoint, request, reach=reach, has_retries=has_retries)

    @abstractmethod
    def send(self, wire: WireRequest) -> Any:
        """Have the client send this, and give its result."""

    async def send_async(self, wire: WireRequest) -> Any:
        """`send`, for a client that is awaited."""
        return await self.send(wire)

    @abstractmethod
    def accepts(self, result: Any) -> bool:
        """Report the client's result to `exchange`. False if the request is to be sent again."""

    @abstractmethod
    def resends_after(self, error: BaseException) -> bool:
        """Report the client's exception to `exchange`. True if the request is to be sent again."""

    def stream_start(self, content_type: str) -> StreamStart | None:
        """What `send` is to read of a stream before it returns, if anything."""
        self._start = self.exchange.stream_start(content_type)
        return self._start

    def opened(self, content_type: str) -> ResponseStream | None:
        """Report a stream, with what was read of it. None if the request is to be sent again."""
        return self.exchange.opened(content_type, self._start)

    def retries_left(self, allowed: int) -> int:
        """How often the client may send the call again by itself. A backup is a better try than its next one."""
        return 0 if self.exchange.has_backup else max(allowed - self.tries, 0)

    def run(self) -> Any:
        """Make the request, and give the client's result."""
        while True:
            with self:
                for pause in self.call.pauses(threading.get_ident()):
                    time.sleep(pause)
                result = self.send(self.call.request.wire)
                if self.accepts(result):
                    return result

    async def run_async(self) -> Any:
        """`run`, for a client that is awaited."""
        while True:
            with self:
                for pause in self.call.pauses(None):
                    await anyio.sleep(pause)
                result = await self.send_async(self.call.request.wire)
                if self.accepts(result):
                    return result

    def __enter__(self) -> None:
        self.call = self.exchange.begin()
        self._start = None
        sending.set((self, self.call))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        sending.set(None)
        if error is None:
            return False
        if isinstance(error, Unanswered):
            self.tries += error.tries
            error.report(self.exchange, self.call)
            return True
        self.tries += self.exchange.has_backup
        if self.resends_after(error):
            return True
        add_to_message(error, self.exchange.failover_note)
        return False


def exchange_under_way() -> ClientExchange | None:
    """The request that a client above is sending here, and has counted. A task that outlives it has none."""
    under_way = sending.get()
    if under_way is None or not isinstance(under_way[0], ClientExchange) or under_way[0].call.ended:
        return None
    return under_way[0]
