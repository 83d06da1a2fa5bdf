"""An open circuit for a guard that does not run the tools: the model is no longer offered the tool."""

from reknit.cures import cure_named
from reknit.formats import Body, WireFormat
from reknit.formats.turns import turns_of
from reknit.guard.runs import RunState
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.guard.tool_calls.gate import unavailable
from reknit.protocol import names
from reknit.protocol.leases import Lease


def without_blocked_tools(format: WireFormat, body: Body, lease: Lease, run: RunState, span: LiveSpan) -> Body:
    """The body less the tools that a lease blocks, and with a note that says so; the same body if it has none."""
    turns = turns_of(format)
    if turns is None:
        return body
    cure = cure_named(lease.cure)
    for tool in turns.tool_names(body):
        if cure.blocks_tool(tool, lease):
            body = format.with_note(turns.without_tool(body, tool), unavailable(tool))
            run.cured(span, lease.cure, f"{tool} was withdrawn from the request", lease)
            _record(text(tool), run)
    return body


def _record(tool: str, run: RunState) -> None:
    """Emit, once in a run, the span by which a trial knows that the run went without the tool.

    It is no error, since the model might not have called the tool at all.
    """
    name = f"withdraw_tool {tool}"
    if name not in run.said:
        run.said.add(name)
        own = {names.KIND: names.TOOL_CALL, names.TOOL: tool, names.SHORT_CIRCUIT: names.REFUSED}
        span = LiveSpan(name, {**run.stamps, **own}, run.span)
        span.ended = span.started
        run.guard.emit(span)
