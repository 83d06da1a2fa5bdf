"""The `runaway_loop` mode: runs repeat themselves."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import CUT_SHORT, FailureMode
from reknit.measures.predicates import Test
from reknit.protocol import names

MEASURE: Final = Measure(
    failure="runaway_loop",
    target_kind="run",
    target_key=names.RUN_NAME,
    event=live_spans(names.RUN),
    always_bad=Test(names.RUN_LOOPED, "=", True),
    stopped=CUT_SHORT,
    limit=0.05,
    noun="runs looped",
    usual_cures=("limit_runs", "roll_back_prompt"),
    is_waste=True,
)

MODE: Final = FailureMode(position=30, measures=(MEASURE,))
