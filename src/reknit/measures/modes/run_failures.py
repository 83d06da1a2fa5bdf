"""The `run_failures` mode: runs end in an error, or hang until they are cancelled."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, FAILED, FailureMode
from reknit.measures.predicates import Test
from reknit.protocol import names, signs

MEASURE: Final = Measure(
    failure="run_failures",
    target_kind="run",
    target_key=names.RUN_NAME,
    event=live_spans(names.RUN, BLAMED),
    always_bad=FAILED,
    hung=live_spans(names.RUN, Test(names.BLAMELESS, "=", signs.CANCELLED)),
    limit=0.3,
    noun="runs failed",
    usual_cures=("roll_back_prompt",),
    is_outcome=True,
)

MODE: Final = FailureMode(position=80, measures=(MEASURE,))
