"""The `telemetry_silence` mode: a service that should report does not."""

from typing import Final

from reknit.measures.definitions import Measure, live_spans
from reknit.measures.failure_mode import FailureMode
from reknit.protocol import names

# Recovery is a rise: every run that arrives is a good event, so the usual tests of a cure serve here too.
RUNS_REPORTED: Final = Measure(
    failure="telemetry_silence",
    target_kind="service",
    target_key=None,
    event=live_spans(names.RUN),
    limit=0.5,
    noun="runs were missing",
    is_absence=True,
)

MODE: Final = FailureMode(position=1000, measures=(RUNS_REPORTED,))
