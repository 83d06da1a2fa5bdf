"""One fork: an attempt, set beside the run and saved as a new thread."""

from dataclasses import replace

from reknit.rewind.fork.branching import write_thread
from reknit.rewind.fork.effects import UNGUARDED_WRITES_NOTE
from reknit.rewind.fork.replay import Replay, Replayer
from reknit.rewind.history.compare import compare
from reknit.rewind.history.routes import lost_route_notes
from reknit.rewind.history.timeline import timeline_of
from reknit.rewind.history.usage import VisitUsages
from reknit.rewind.history.visits import Visit
from reknit.rewind.records import Fork
from reknit.rewind.requests import ForkSpec


def fork(replayer: Replayer, visit: Visit, request: ForkSpec) -> Fork:
    """Replay from before a visit, compare the result with the run, and save it."""
    history = replayer.history
    turn = replayer.turn
    attempt = replayer.attempt(visit, request.change, only_node=request.only_node, compare=True)
    assert attempt.original_verdict is not None
    forked = replayer.history_of(attempt)
    spent = VisitUsages(history), VisitUsages(forked)
    result = Fork(
        before=visit.id,
        change=request.change,
        status=attempt.status,
        reason=attempt.reason,
        verdict=attempt.verdict,
        original_verdict=attempt.original_verdict,
        original=timeline_of(history, [turn], spent[0]),
        fork=timeline_of(forked, forked.turns[-1:], spent[1]),
        comparison=compare(turn, forked.turns[-1], attempt.kept, spent),
        writes=attempt.writes,
        notes=(
            *attempt.notes,
            *_notes(attempt, visit),
            *lost_route_notes(turn, forked.turns[-1], attempt.kept),
            UNGUARDED_WRITES_NOTE,
        ),
    )
    try:
        saved = [one for namespace in forked.saved.values() for one in namespace.values()]
        write_thread(history.saver, attempt.thread, saved, request.target.thread)
    except Exception as error:  # such as a read-only replica; what the fork showed still stands
        return replace(result, notes=(f"The fork's thread could not be saved whole: {error}", *result.notes))
    return result


def _notes(attempt: Replay, visit: Visit) -> list[str]:
    notes = [
        f"Changing {part} had no effect: nothing that ran used it, or it was already so, or the code cannot take it."
        for part in (attempt.idle if attempt.status in ("finished", "error") else ())
    ]
    for outer in visit.lineage()[:-1]:
        node = outer.point.graph.nodes[outer.name]
        if node.bound is not node.subgraphs[0]:
            notes.append(f"{outer.node} is a function that calls a graph: its own code ran again, around that call.")
    return notes
