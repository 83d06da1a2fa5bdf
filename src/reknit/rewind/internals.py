"""All that rewinding takes from LangGraph's private modules, so that a new version is checked in one place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langgraph._internal._config import ensure_config
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, INTERRUPT, PUSH, RESERVED, TASKS
from langgraph._internal._typing import MISSING
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.constants import START
from langgraph.pregel import _algo
from langgraph.pregel._algo import task_path_str
from langgraph.pregel._task_status import TaskStatus, read_task_statuses

__all__ = [
    "CONFIG_KEY_CHECKPOINTER",
    "INTERRUPT",
    "MISSING",
    "PUSH",
    "RESERVED",
    "START",
    "TASKS",
    "DeltaSnapshot",
    "ensure_config",
    "task_path_str",
]


class GraphTask(NamedTuple):
    """One of LangGraph's tasks at a checkpoint, with its outcome."""

    name: str
    task: str  # its id
    path: tuple[Any, ...]
    writes: Sequence[tuple[str, Any]]
    error: str | None
    asks: tuple[Any, ...]


def tasks_at(graph: Any, saved: CheckpointTuple, channels: Mapping[str, Any]) -> list[GraphTask]:
    """The tasks that began at a checkpoint.

    A checkpoint names its tasks only by hashes, which LangGraph's own planner works out again.
    """
    managed = {key: spec for key, spec in graph.channels.items() if key not in channels}
    step = saved.metadata.get("step", -1) + 1
    # Only a node with a trigger that holds something can be due.
    due = {node for key in saved.checkpoint["channel_values"] for node in graph.trigger_to_nodes.get(key, ())}
    due.update(send.node for send in saved.checkpoint["channel_values"].get(TASKS) or ())
    nodes = {name: graph.nodes[name] for name in sorted(due) if name in graph.nodes}
    planned = _algo.prepare_next_tasks(
        saved.checkpoint, [], nodes, channels, managed, saved.config, step, step + 2, for_execution=False
    )
    statuses = read_task_statuses(saved.pending_writes or ())
    tasks = []
    for id, task in planned.items():
        status = statuses.get(id) or TaskStatus()
        error = None if status.error is None else str(status.error) or repr(status.error)
        tasks.append(
            GraphTask(task.name, id, task.path, status.output, error, tuple(one.value for one in status.interrupts))
        )
    return tasks


def repair_joins(saved: CheckpointTuple, parent: CheckpointTuple, channels: Mapping[str, Any]) -> None:
    """Take out of a checkpoint's joins the branches that had not yet arrived.

    LangGraph saves in the background a set that it goes on adding to, so a join can list a branch that ended
    only later. Resumed as it is, the join would run early. `channels` are the parent's.
    """
    values = saved.checkpoint["channel_values"]
    seen = saved.checkpoint["versions_seen"]
    for key in [key for key in values if key.startswith("join:") and key in channels]:
        arrived = set() if channels[key].is_available() else set(channels[key].seen)
        arrived.update(name for _, channel, name in parent.pending_writes or () if channel == key)
        arrived.update(name for name in seen if seen[name] != parent.checkpoint["versions_seen"].get(name))
        value = values[key]  # a deferred node's comes with a flag
        values[key] = value & arrived if isinstance(value, set) else (value[0] & arrived, value[1])


def state_keys(graph: Any) -> Sequence[str]:
    """The keys of a graph's state."""
    keys = graph.stream_channels_asis
    return [keys] if isinstance(keys, str) else keys
