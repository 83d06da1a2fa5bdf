"""Whether a provider may have billed a call that brought no answer."""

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
_BROKEN_OFF: Final = frozenset(
    {
        *("APIConnectionError", "TransportError", "ClientConnectionError", "HTTPClientError", "ConnectionError"),
        *("TimeoutError", "CancelledError", "Cancelled", "KeyboardInterrupt", "GreenletExit", "Timeout"),
    }
)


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
