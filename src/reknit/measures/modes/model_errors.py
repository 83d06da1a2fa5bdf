"""The `model_errors` mode: calls to a model fail."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, FAILED, FailureMode
from reknit.protocol import names

MEASURE: Final = Measure(
    failure="model_errors",
    target_kind="model",
    target_key=names.MODEL,
    event=live_spans(names.MODEL_CALL, BLAMED),
    always_bad=FAILED,
    limit=0.3,
    noun="calls failed",
    usual_cures=("switch_model",),
    is_root_cause=True,
    topic="calls",
)

MODE: Final = FailureMode(position=20, measures=(MEASURE,))
