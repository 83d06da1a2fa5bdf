"""Visits as steps: what each read, wrote, changed and spent."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.usage import VisitUsages, started
from reknit.rewind.history.visits import ThreadTurn, Visit
from reknit.rewind.internals import MISSING
from reknit.rewind.names import FORK_OF, FORKED_AT
from reknit.rewind.records import Timeline, TimelineStep
from reknit.rewind.values import BRIEF, SizeLimit, differences, plain, shown


def step_of(visit: Visit, turn: ThreadTurn, usages: VisitUsages, size: SizeLimit) -> TimelineStep:
    """A visit as a step, with its values cut to a size."""
    output = visit.output
    given = visit.input
    is_state = isinstance(given, dict) and visit.sent is None
    span = usages.measured.get(visit.task)
    return TimelineStep(
        id=visit.id,
        node=visit.node,
        visit=visit.number,
        turn=turn.number,
        status=visit.status,
        started_at=started(visit.point),
        input=shown(given, size) if is_state else plain(given, size),
        output=shown(output, size),
        changes=differences(visit.point.state, _after(visit, output), size, output),
        error=plain(visit.error, size),
        asks=tuple(plain(ask, size) for ask in visit.asks),
        models=usages.models[visit],
        usage=usages.usage[visit],
        checkpoint_id=visit.point.id,
        span_id=span.span_id if span else None,
    )


def _after(visit: Visit, output: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state with this visit's writes alone."""
    point = visit.point
    if len(point.visits) == 1 and point.next is not None and FORKED_AT not in point.next.metadata:
        return point.next.state
    after = {}
    for key in output:
        channel = point.channels[key].from_checkpoint(copy(point.state[key]) if key in point.state else MISSING)
        channel.update([value for name, value in visit.writes if name == key])
        if channel.is_available():
            after[key] = channel.get()
    return after


def timeline_of(history: History, turns: Sequence[ThreadTurn], usages: VisitUsages) -> Timeline:
    """Some turns of a thread as a timeline."""
    points = [point for turn in turns for point in turn.points]
    run = history.run_of(turns[-1])
    steps = tuple(step_of(visit, turn, usages, BRIEF) for turn in turns for visit in turn.visits)
    notes = []
    if not steps:
        notes.append('The thread holds no steps. A graph run with durability="exit" saves only its end.')
    elif unmeasured := sum(step.span_id is None and step.status in ("ok", "error") for step in steps):
        notes.append(
            f"Telemetry has nothing on {unmeasured:,} of {len(steps):,} steps: their cost is unknown, their tokens are "
            "those of the messages that they wrote, and their times are those between checkpoints."
        )
    return Timeline(
        thread_id=history.target.thread,
        run_id=run.id if run else None,
        trace_id=run.trace_id if run else None,
        fork_of=points[-1].metadata.get(FORK_OF),
        status=turns[-1].status,
        steps=steps,
        state=shown(turns[-1].state, BRIEF),
        usage=usages.total(points),
        notes=tuple(notes),
    )
