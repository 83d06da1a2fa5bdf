"""The tool call that a framework's adapter has put through the gate, which `@reknit.tool` must not count again."""

from contextvars import ContextVar

from reknit.guard.calls import Call

adapted: ContextVar[tuple[str, Call] | None] = ContextVar("reknit_adapted", default=None)


def passed(name: str) -> bool:
    found = adapted.get()
    return found is not None and found[0] == name and not found[1].ended
