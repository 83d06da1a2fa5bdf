"""The `empty_results` mode: a tool that usually finds something now finds nothing."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, REFUSED, FailureMode
from reknit.measures.predicates import Test, any_of
from reknit.protocol import names, signs

_EMPTY: Final = Test(signs.RESULT, "=", signs.EMPTY)

MEASURE: Final = Measure(
    failure="empty_results",
    target_kind="tool",
    target_key=names.TOOL,
    # A call that an open circuit refused stays in the count, so that an unused tool does not pass for a cured one.
    event=live_spans(names.TOOL_CALL, BLAMED, any_of(Test(signs.RESULT, "=", signs.OK), _EMPTY, REFUSED)),
    always_bad=_EMPTY,
    stopped=REFUSED,
    limit=0.3,
    noun="results were empty",
    usual_cures=("break_circuit", "roll_back_prompt"),
    is_relative=True,
    topic="calls",
)

MODE: Final = FailureMode(position=22, measures=(MEASURE,))
