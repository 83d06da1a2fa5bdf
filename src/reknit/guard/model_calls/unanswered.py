"""A call that brought no answer: whether its connection failed, and whether the provider may have billed it."""

from typing import Final

_GAVE_UP: Final = (408, 499, 504, 524)  # something on the way stopped waiting for the model
_DEEPEST: Final = 8
# By the name of an exception or of a base, since each HTTP library has its own classes.
_NEVER_SENT: Final = frozenset(
    {
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol", "LocalProtocolError"),
        *("ConnectionRefusedError", "gaierror", "ClientConnectorError", "ConnectionTimeoutError"),
        *("EndpointConnectionError", "ConnectTimeoutError"),
    }
)
_CONNECTION: Final = frozenset(
    {
        *("APIConnectionError", "TransportError", "ClientConnectionError", "HTTPClientError", "ConnectionError"),
        *("ProtocolError", "ReadTimeoutError", "ClientPayloadError", "ChunkedEncodingError"),  # while reading a body
    }
)
_GIVEN_UP: Final = ("TimeoutError", "CancelledError", "Cancelled", "KeyboardInterrupt", "GreenletExit", "Timeout")
_BROKEN_OFF: Final = _CONNECTION.union(_GIVEN_UP)


def is_connection_error(error: BaseException) -> bool:
    """Whether an HTTP library says that a connection failed or timed out. A bare TimeoutError may be a caller's own."""
    return any(kind.__name__ in _CONNECTION for kind in type(error).__mro__)


def may_be_billed(error: BaseException | None, status: int | None) -> bool:
    """Whether the request may have reached the model, given how the wait for it ended."""
    if status is not None:
        return status in _GAVE_UP
    kinds: set[str] = set()
    for _ in range(_DEEPEST):
        if error is None:
            break
        kinds.update(kind.__name__ for kind in type(error).__mro__)
        error = error.__cause__
    return kinds.isdisjoint(_NEVER_SENT) and not kinds.isdisjoint(_BROKEN_OFF)
