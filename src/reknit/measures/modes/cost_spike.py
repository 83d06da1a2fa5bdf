"""The `cost_spike` mode: runs or sessions cost too much."""

from dataclasses import replace
from typing import Final

from reknit.common.figures import dollars
from reknit.cures import Option
from reknit.measures.definitions import Measure, Size, live_spans
from reknit.measures.failure_mode import CUT_SHORT, FailureMode, Settings
from reknit.measures.predicates import Test
from reknit.protocol import names

BY_RUN: Final = Measure(
    failure="cost_spike",
    target_kind="run",
    target_key=names.RUN_NAME,
    event=live_spans(names.RUN, Test(names.RUN_COST, "exists")),
    size=Size(key=names.RUN_COST, setting="over_usd", backstop=1.0, in_words=dollars),
    stopped=CUT_SHORT,
    limit=0.2,
    noun="runs cost too much",
    usual_cures=("switch_model", "limit_runs"),
    is_waste=True,
    topic="spending",
)
BY_SESSION: Final = replace(BY_RUN, target_kind="session", target_key=names.SESSION)


def _limit_sessions(measure: Measure, settings: Settings) -> Measure | None:
    """Heavy users are normal, so a session is held only to limits that someone chose."""
    if measure.target_kind != "session":
        return measure
    if usd := settings["session_over_usd"]:
        return replace(measure, always_bad=Test(names.SESSION_COST, ">", usd), size=None, threshold=None)
    return None if measure.threshold is None else measure


MODE: Final = FailureMode(
    position=60,
    measures=(BY_RUN, BY_SESSION),
    options=(
        Option("over_usd", float | None, None, bounds={"gt": 0}),
        Option("session_over_usd", float | None, None, bounds={"gt": 0}),
    ),
    adjust=_limit_sessions,
)
