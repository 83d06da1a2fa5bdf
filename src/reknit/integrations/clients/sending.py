"""The request that a patched client is sending here, which the layers below it must leave alone."""

from contextvars import ContextVar

from reknit.guard.model_calls.call import ModelCall

# The client's own form of the request, and its call if it is a model call that the guard follows.
sending: ContextVar[tuple[object, ModelCall | None] | None] = ContextVar("reknit_sending", default=None)
