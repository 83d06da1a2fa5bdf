"""The `slow_calls` mode: calls to a model or a tool take too long."""

from dataclasses import replace
from typing import Final

from reknit.common.figures import elapsed
from reknit.cures import Option
from reknit.measures.definitions import Measure, Size, live_spans
from reknit.measures.failure_mode import BLAMED, FAILED, REFUSED, FailureMode
from reknit.measures.predicates import DURATION, Not, Test, all_of, any_of
from reknit.protocol import names, signs

# The slack is there because a scheduler's jitter is not slowness.
_SECONDS: Final = Size(key=DURATION, setting="over_seconds", backstop=60.0, in_words=elapsed, slack=0.25)

# A call that hangs until its caller gives up. A stream that its reader dropped was not waiting for anything.
_CANCELLED: Final = all_of(Test(names.BLAMELESS, "=", signs.CANCELLED), Not(Test(signs.ENDING, "=", signs.ABANDONED)))

OF_MODELS: Final = Measure(
    failure="slow_calls",
    target_kind="model",
    target_key=names.MODEL,
    event=live_spans(names.MODEL_CALL, any_of(BLAMED, _CANCELLED)),
    cancelled=_CANCELLED,
    size=_SECONDS,
    limit=0.3,
    noun="calls were too slow",
    usual_cures=("switch_model",),
    topic="calls",
)
OF_TOOLS: Final = replace(
    OF_MODELS,
    target_kind="tool",
    target_key=names.TOOL,
    event=live_spans(names.TOOL_CALL, any_of(BLAMED, _CANCELLED)),
    # Failing fast is no cure for slowness.
    always_bad=all_of(Test(names.SHORT_CIRCUIT, "exists"), FAILED),
    stopped=REFUSED,
    usual_cures=("break_circuit",),
)

MODE: Final = FailureMode(
    position=70,
    measures=(OF_MODELS, OF_TOOLS),
    options=(Option("over_seconds", float | None, None, bounds={"gt": 0}),),
)
