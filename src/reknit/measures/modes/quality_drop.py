"""The `quality_drop` mode: runs score low."""

from dataclasses import replace
from typing import Final

from reknit.cures import Option
from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import FailureMode, Settings
from reknit.measures.predicates import Predicate, Test
from reknit.protocol import names


def _low_score(under: float) -> Predicate:
    return Test(names.SCORE_VALUE, "<", under)


def _set_lowest_score(measure: Measure, settings: Settings) -> Measure:
    under = settings["under_score"]
    return replace(measure, always_bad=_low_score(under)) if under else measure


MEASURE: Final = Measure(
    failure="quality_drop",
    target_kind="score",
    target_key=names.SCORE_NAME,
    event=live_spans(names.SCORE),
    always_bad=_low_score(0.5),
    limit=0.3,
    noun="scores were too low",
    usual_cures=("roll_back_prompt", "switch_model"),
    is_outcome=True,
)

MODE: Final = FailureMode(
    position=90,
    measures=(MEASURE,),
    options=(Option("under_score", float | None, None, bounds={"gt": 0, "le": 1}),),
    adjust=_set_lowest_score,
)
