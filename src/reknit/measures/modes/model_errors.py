"""The `model_errors` mode: calls to a model fail."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, FAILED, FailureMode
from reknit.measures.predicates import Not, Test, any_of
from reknit.protocol import names

# Under failover a request counts once, and as its first provider fared: a call that skipped it is one that failed.
_SECOND_TRY: Final = Test(names.FAILOVER, "=", names.AFTER_FAILURE)
_SKIPPED: Final = Test(names.FAILOVER, "=", names.SKIPPED)

MEASURE: Final = Measure(
    failure="model_errors",
    target_kind="model",
    target_key=names.MODEL,
    event=live_spans(names.MODEL_CALL, BLAMED, Not(_SECOND_TRY)),
    always_bad=any_of(FAILED, _SKIPPED),
    limit=0.3,
    noun="calls failed",
    usual_cures=("switch_model",),
    is_root_cause=True,
    topic="calls",
)

MODE: Final = FailureMode(position=20, measures=(MEASURE,))
