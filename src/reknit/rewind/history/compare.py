"""A run and its fork, side by side."""

from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from typing import Any

from reknit.rewind.history.usage import VisitUsages
from reknit.rewind.history.visits import ThreadTurn, Visit
from reknit.rewind.records import Comparison, Pair
from reknit.rewind.values import AMPLE, differences, shown


def compare(
    original: ThreadTurn, fork: ThreadTurn, kept: Collection[str], spent: tuple[VisitUsages, VisitUsages]
) -> Comparison:
    """Pair a run's steps with its fork's, and find where they first differ."""
    pairs = tuple(_pairs(original.visits, fork.visits, kept))
    around = {visit.id for visit in (*original.visits, *fork.visits) if visit.inner}
    differing = [pair.original or pair.fork for pair in pairs if pair.relation not in ("kept", "same")]
    return Comparison(
        # A subgraph's node comes before its steps, one of which is where the difference really begins.
        diverges_at=next((id for id in differing if id not in around), next(iter(differing), None)),
        pairs=pairs,
        state=differences(shown(original.state), shown(fork.state), AMPLE),
        original=spent[0].total(original.points, kept),
        fork=spent[1].total(fork.points, kept),
    )


def _pairs(left: list[Visit], right: list[Visit], kept: Collection[str]) -> Iterator[Pair]:
    shared = 0  # tasks keep their ids up to the fork point
    while shared < min(len(left), len(right)) and left[shared].task == right[shared].task:
        yield _pair(left[shared], right[shared], kept)
        shared += 1
    left = left[shared:]
    right = right[shared:]
    nodes = SequenceMatcher(None, [one.node for one in left], [one.node for one in right], autojunk=False)
    for tag, start, end, other_start, other_end in nodes.get_opcodes():
        these = left[start:end]
        those = right[other_start:other_end]
        if tag == "equal":
            yield from (_pair(one, other, kept) for one, other in zip(these, those, strict=True))
        else:
            yield from (Pair(original=one.id, fork=None, relation="only_original") for one in these)
            yield from (Pair(original=None, fork=other.id, relation="only_fork") for other in those)


def _pair(one: Visit, other: Visit, kept: Collection[str]) -> Pair:
    if one.task in kept:
        return Pair(original=one.id, fork=other.id, relation="kept")
    output = differences(shown(one.output), shown(other.output), AMPLE)
    relation: Any = "different" if output or (one.status, one.error) != (other.status, other.error) else "same"
    return Pair(original=one.id, fork=other.id, relation=relation, output=output)
