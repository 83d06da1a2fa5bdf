"""The spans that a plan adds to its run's trace, and their attributes."""

from typing import Final

EVALUATION: Final = "reknit.plan.evaluate"
EXPLANATION: Final = "reknit.plan.explain"
APPROVAL: Final = "reknit.approval"
COMPENSATION: Final = "reknit.compensate"
CHECKPOINT_CREATED: Final = "reknit.checkpoint.create"
CHECKPOINT_RESTORED: Final = "reknit.checkpoint.restore"

# On a run's span
GOAL: Final = "reknit.plan.goal"
ROLLBACKS: Final = "reknit.plan.rollbacks"
PAUSED: Final = "reknit.plan.paused"  # it ended at an interrupt, to wait for a person
RECOVERED: Final = "reknit.run.recovered"  # present once it has been rolled back

# On a tool call and its evaluation
STEP: Final = "reknit.plan.step"
SCORE: Final = "reknit.plan.score"
ACTION: Final = "reknit.plan.action"
RULES: Final = "reknit.plan.rules"  # those broken, joined by commas
EARLIER: Final = "reknit.plan.earlier_violations"
EVIDENCE_READ: Final = "reknit.plan.evidence_read"  # whether the other runs of a trace begun elsewhere were heard of
REPLAYED: Final = "reknit.plan.replayed"  # the write was not made again: its recorded result was given

# On an explanation
SENTENCE: Final = "reknit.plan.explanation"
INSIGHT: Final = "reknit.plan.insight"  # what the investigator added
LOOKUP_MADE: Final = "reknit.plan.lookup.made"
LOOKUP_SUCCEEDED: Final = "reknit.plan.lookup.succeeded"

APPROVAL_ID: Final = "reknit.approval.id"
APPROVAL_STATE: Final = "reknit.approval.state"

CHECKPOINT_ID: Final = "reknit.checkpoint.id"
CHECKPOINT_LABEL: Final = "reknit.checkpoint.label"
CHECKPOINT_SPEND: Final = "reknit.checkpoint.spend_usd"  # absent when unknown
CHECKPOINT_STORE: Final = "reknit.checkpoint.store"  # local, memory or langgraph
RESUMED: Final = "reknit.checkpoint.resumed"  # restored after a restart, not by a rollback
