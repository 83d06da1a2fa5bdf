"""Connecting to an MCP server, recorded as a call of that server so that `tool_errors` measures it."""

from typing import Final

from reknit.guard.calls import Call
from reknit.guard.state import GuardState
from reknit.guard.telemetry.spans import text
from reknit.protocol import names, signs

_WRAPPERS: Final = ("UserError", "RuntimeError")  # in which frameworks raise a failure to connect


class McpConnection(Call):
    """One attempt to connect. It is only watched: it takes no step of a budget, and no plan or cure refuses it."""

    def __init__(self, guard: GuardState, server: str) -> None:
        server = text(server, 100)
        own = {names.KIND: names.TOOL_CALL, names.TOOL: signs.MCP_PREFIX + server, signs.MCP_SERVER: server}
        super().__init__(guard, f"connect {server}", own)

    def end(self) -> None:
        """End the attempt."""
        with self.guard.lock:
            self.run.tool_calls += 1
        self.close()

    def fail(self, error: BaseException) -> None:
        """End the attempt with an exception, or with what that wraps, which says what went wrong."""
        error = _first_of(error)
        if type(error).__name__ in _WRAPPERS and error.__cause__ is not None:
            error = _first_of(error.__cause__)
        self.note_error(error)
        self.end()


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
