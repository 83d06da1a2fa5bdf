"""The `context_overload` mode: prompts grow too large."""

from typing import Final

from reknit.common.figures import number
from reknit.cures import Option
from reknit.measures.definitions import Measure, Size, live_spans
from reknit.measures.failure_mode import CUT_SHORT, FailureMode
from reknit.measures.predicates import Test
from reknit.protocol import names


def _tokens(count: float) -> str:
    return f"{number(count)} tokens"


MEASURE: Final = Measure(
    failure="context_overload",
    target_kind="model",
    target_key=names.RUN_MODEL,
    event=live_spans(names.RUN),
    always_bad=Test(names.RUN_OVERFLOWED, "=", True),
    size=Size(key=names.RUN_LARGEST_PROMPT, setting="over_tokens", backstop=100_000.0, in_words=_tokens),
    stopped=CUT_SHORT,
    limit=0.1,
    noun="runs had too large a prompt",
    usual_cures=("trim_context", "set_knob"),
    topic="spending",
)

MODE: Final = FailureMode(
    position=40, measures=(MEASURE,), options=(Option("over_tokens", int | None, None, bounds={"gt": 0}),)
)
