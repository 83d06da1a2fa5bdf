"""The `tool_errors` mode: calls to a tool fail."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, FAILED, REFUSED, FailureMode
from reknit.protocol import names

MEASURE: Final = Measure(
    failure="tool_errors",
    target_kind="tool",
    target_key=names.TOOL,
    event=live_spans(names.TOOL_CALL, BLAMED),
    always_bad=FAILED,
    stopped=REFUSED,
    limit=0.3,
    noun="calls failed",
    usual_cures=("break_circuit", "roll_back_prompt"),
    is_root_cause=True,
    topic="calls",
)

MODE: Final = FailureMode(position=10, measures=(MEASURE,))
