"""Attributes that tie a run to LangGraph's checkpoints."""

from typing import Final

# On the span of each invocation that has a checkpointer. A run that holds such invocations has those of its first
# thread too. Checkpoint ids sort by time, so the run wrote those from the first to the last.
THREAD: Final = "reknit.graph.thread_id"
FIRST_CHECKPOINT: Final = "reknit.graph.first_checkpoint"  # the one that holds its input, or that it resumed from
LAST_CHECKPOINT: Final = "reknit.graph.last_checkpoint"

INTERRUPTED: Final = "reknit.graph.interrupted"  # the invocation paused, to be resumed; that is no failure

# On an invocation's span and a node's: that of the graph's checkpoints, which is empty unless it is a subgraph.
NAMESPACE: Final = "reknit.graph.checkpoint_ns"

# On a node's span, whose kind is `step`
NODE: Final = "reknit.graph.node"
STEP: Final = "reknit.graph.step"  # the `step` of the checkpoint that holds its output
CHECKPOINT: Final = "reknit.graph.checkpoint_id"  # the one that it started from
TASK: Final = "reknit.graph.task_id"
NODE_COST: Final = "reknit.graph.cost_usd"  # of the calls inside, a subgraph's included; absent when unknown
NODE_TOKENS: Final = "reknit.graph.tokens"
