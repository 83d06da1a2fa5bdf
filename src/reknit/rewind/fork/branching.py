"""Copy a thread up to a visit. LangGraph's own time travel would move the original thread's head."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import CheckpointTuple, copy_checkpoint

from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.visits import Saver, Visit, visits_of
from reknit.rewind.internals import TASKS, DeltaSnapshot, state_keys, task_path_str
from reknit.rewind.names import FORK_OF, FORKED_AT


class Branch:
    """All that came before a visit. Steps that ran beside it keep their results, unless `whole` has them run again."""

    def __init__(self, history: History, visit: Visit, *, whole: bool = False) -> None:
        self.history = history
        self.visit = visit
        self._lineage = visit.lineage()
        self._beside = {
            one: [other for other in one.point.visits if other is not one and other.writes and not whole]
            for one in self._lineage
        }
        self._ancestors = {point.id for point in history.points if point.id < self._lineage[0].point.id}
        for one in self._lineage[1:]:
            assert one.within is not None
            self._ancestors.update(point.id for point in one.within.inner if point.id < one.point.id)

    def kept(self) -> set[str]:
        """The tasks that do not run again."""
        earlier = [one for one in visits_of(self.history.points) if one.point.id in self._ancestors]
        tops = [*earlier, *(other for others in self._beside.values() for other in others)]
        return {one.task for top in tops for one in (top, *visits_of(top.inner))}

    def copy_to(self, saver: Saver, thread: str, state: Mapping[str, Any]) -> None:
        """Write the branch as a new thread, with these keys of the state replaced.

        Ancestors come too, with their writes, since a delta channel is rebuilt from them.
        """
        starts = {one.point.id: one for one in self._lineage}
        everything = (saved for namespace in self.history.saved.values() for saved in namespace.values())
        chosen = [saved for saved in everything if saved.checkpoint["id"] not in starts and self._precedes(saved)]
        for one in self._lineage:
            saved = one.point.saved
            if one is self.visit and state:
                saved = self._with_state(saver, state)
            metadata: Any = {**saved.metadata, FORKED_AT: time.time()}
            chosen.append(saved._replace(metadata=metadata, pending_writes=[]))
        write_thread(saver, thread, chosen, self.history.target.thread)
        for one, others in self._beside.items():
            config: Any = _place(thread, one.point.namespace, one.point.id)
            for other in others:
                saver.put_writes(config, other.writes, other.task, task_path_str(other.path))

    def _precedes(self, saved: CheckpointTuple) -> bool:
        namespace = saved.config["configurable"].get("checkpoint_ns", "")
        parents = saved.metadata.get("parents", {})
        for one in self._lineage:
            level = one.point.namespace
            if namespace == level and saved.checkpoint["id"] in self._ancestors:
                return True
            if level not in parents:
                return False
            if parents[level] != one.point.id:
                return parents[level] in self._ancestors
            # A subgraph of a step that began at the fork point. One with a single history names no task.
            parts = set(namespace.split("|"))
            if any({f"{other.name}:{other.task}", other.name} & parts for other in self._beside[one]):
                return True
        return False

    def _with_state(self, saver: Saver, state: Mapping[str, Any]) -> CheckpointTuple:
        """Set in the checkpoint itself, so that no reducer sees the values and no node has to be named as author."""
        point = self.visit.point
        checkpoint = copy_checkpoint(self.visit.point.saved.checkpoint)
        values = {
            key: DeltaSnapshot(value) if isinstance(point.channels[key], DeltaChannel) else value
            for key, value in state.items()
            if key in state_keys(point.graph)
        }
        index = self.visit.sent
        given = self.visit.input
        if index is not None and isinstance(given, dict):
            sends = list(point.channels[TASKS].get())
            values[TASKS] = sends
            sends[index] = copy(sends[index])
            sends[index].arg = {key: state.get(key, value) for key, value in given.items()}
        checkpoint["channel_values"].update(values)
        versions = checkpoint["channel_versions"]
        newer = saver.get_next_version(max(versions.values()), None)
        versions.update((key, newer) for key in values)
        return point.saved._replace(checkpoint=checkpoint)


def write_thread(saver: Saver, thread: str, checkpoints: Iterable[CheckpointTuple], fork_of: str) -> None:
    """Save checkpoints and their writes as a thread that is marked as a fork."""
    stored: set[tuple[str, str, object]] = set()
    for saved in sorted(checkpoints, key=lambda saved: saved.checkpoint["id"]):
        namespace = saved.config["configurable"].get("checkpoint_ns", "")
        parent = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
        versions = saved.checkpoint["channel_versions"]
        new = {key: version for key, version in versions.items() if (namespace, key, version) not in stored}
        stored.update((namespace, key, version) for key, version in new.items())
        metadata: Any = {**saved.metadata, FORK_OF: fork_of}
        config = saver.put(_place(thread, namespace, parent), saved.checkpoint, metadata, new)
        # Writes are replayed in the order of their tasks' paths, which a saver gives back only as that order.
        for place, (task, writes) in enumerate(_by_task(saved.pending_writes or ())):
            saver.put_writes(config, writes, task, f"{place:08}")


def _by_task(writes: Sequence[tuple[str, str, Any]]) -> Iterator[tuple[str, list[tuple[str, Any]]]]:
    grouped = defaultdict(list)
    for task, channel, value in writes:
        grouped[task].append((channel, value))
    return iter(grouped.items())


def _place(thread: str, namespace: str, checkpoint: str | None) -> Any:
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}
