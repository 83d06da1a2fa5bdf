"""The `plan_drift` mode: runs leave their plan."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import CUT_SHORT, FailureMode
from reknit.measures.predicates import Test
from reknit.protocol import names

MEASURE: Final = Measure(
    failure="plan_drift",
    target_kind="run",
    target_key=names.RUN_NAME,
    event=live_spans(names.RUN, Test(names.RUN_DRIFTED, "exists")),
    always_bad=Test(names.RUN_DRIFTED, "=", True),
    stopped=CUT_SHORT,
    limit=0.1,
    noun="runs left their plan",
    usual_cures=("require_approval",),
)

MODE: Final = FailureMode(position=50, measures=(MEASURE,))
