"""Have the guard on for an attempt, and capture the spans that it makes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from langchain_core.tools import BaseTool
from opentelemetry import context as spans

from reknit import integrations
from reknit.guard import state as guarding
from reknit.guard.blocks import Block
from reknit.guard.errors import ReknitError
from reknit.guard.runs import RunState
from reknit.guard.state import declared
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, records
from reknit.rewind.errors import RewindError

_one_at_a_time: Final = threading.RLock()  # an attempt captures the spans of the process's default guard


@contextmanager
def own_trace(block: Block) -> Iterator[RunState]:
    """Open a block's run in a trace of its own. Its stop is not raised, being already in the attempt's status."""
    token = spans.attach(spans.Context())
    run = block.open()
    try:
        yield run
    finally:
        try:
            block.close()
        except ReknitError:
            pass
        finally:
            spans.detach(token)


@contextmanager
def capturing_spans() -> Iterator[list[LiveSpan]]:
    """Gives the spans that end meanwhile.

    A process that never started the guard gets one that exports nothing, and keeps it for what forks leave behind.
    """
    with _one_at_a_time:
        guard = guarding.GuardState(guarding.Settings()) if guarding.guard is guarding.IDLE else guarding.guard
        if not guard.acts:
            raise RewindError("The guard is what holds a fork's writing tools back, so unset REKNIT_MODE to fork.")
        ended = list[LiveSpan]()
        emit = guard.emit

        def capture(span: LiveSpan) -> None:
            ended.append(span)
            emit(span)

        guarding.guard = guard
        guard.emit = capture
        try:
            integrations.install()
            off = [name for name in integrations.switched_off() if name != "opentelemetry"]
            if off:
                raise RewindError(f"Patches hold a fork's writing tools back, so switch on {', '.join(off)} to fork.")
            if not hasattr(BaseTool.run, "__wrapped__"):
                raise RewindError("The guard could not hook this version of LangChain's tools, so no fork is safe.")
            yield ended
        finally:
            guard.emit = emit


def other_work_notes(ended: Sequence[LiveSpan]) -> list[str]:
    """A note on the writing tools that other work called during a fork, if any did.

    A worker that opens a run of its own for a job that was not followed looks just like production.
    """
    others = (span.attributes for span in ended if names.FORK_OF not in span.attributes)
    called = {
        one[names.TOOL] for one in others if one.get(names.KIND) == names.TOOL_CALL and names.BLAMELESS not in one
    }
    known = {**declared, **guarding.guard.settings.tools}
    if not (tools := sorted(name for name in called if name not in known or not known[name].read_only)):
        return []
    return [
        f"Other work in this process called {', '.join(tools)} meanwhile, which was not held back. If a node handed "
        "that work over, fork in a subprocess instead (Rewind.isolated)."
    ]


def was_sent(span: LiveSpan) -> bool:
    """Whether the span is of a model call that the guard let through."""
    return span.attributes.get(names.KIND) == names.MODEL_CALL and span.attributes.get(names.BLAMELESS) != "guard"


def as_record(span: LiveSpan) -> records.Span:
    """A finished span of the guard's as a record, with what `measure` reads."""
    return records.Span(
        service="",
        trace_id="",
        span_id=span.id,
        parent_id=f"{span.parent_id:016x}" if span.parent_id else None,
        name=span.name,
        start=span.started / 1e9,
        duration=(span.ended - span.started) / 1e9,
        error=span.error is not None,
        attributes=span.attributes,
    )
