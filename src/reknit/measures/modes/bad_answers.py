"""The `bad_answers` mode: a model's answers are empty, cut off, filtered, refused or malformed."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import BLAMED, FailureMode
from reknit.measures.predicates import Not, Test
from reknit.protocol import names, signs

MEASURE: Final = Measure(
    failure="bad_answers",
    target_kind="model",
    target_key=names.MODEL,
    event=live_spans(names.MODEL_CALL, BLAMED, Test(signs.ANSWER, "exists")),
    always_bad=Not(Test(signs.ANSWER, "=", signs.OK)),
    limit=0.3,
    noun="answers were empty, cut off, filtered, refused or malformed",
    usual_cures=("roll_back_prompt", "switch_model"),
    is_relative=True,
    topic="calls",
)

MODE: Final = FailureMode(position=25, measures=(MEASURE,))
