"""A run's status and cost, in the same words for the commands, the console and a model."""

from typing import Final

from reknit.common.figures import spent
from reknit.presentation.incident_status import Tone
from reknit.protocol.records import RunSummary

_TONES: Final[dict[str, Tone]] = {
    "ok": "good",
    "failed": "bad",
    "stopped": "warn",
    "running": "busy",
    "lost": "warn",
    "paused": "plain",
}


def run_status(run: RunSummary) -> str:
    """The run's status, or `lost` for one that will have no ending, or `paused` for one that was interrupted."""
    if run.lost:
        return "lost"
    return "paused" if run.paused else run.status


def run_tone(run: RunSummary) -> Tone:
    """Whether the run's status is good news."""
    return _TONES[run_status(run)]


def run_cost(run: RunSummary) -> str:
    """The run's cost, marked if it is a lower bound or an estimate."""
    if run.cost_usd is None:
        return spent(run.priced_usd, unpriced=1, estimated=run.estimated_calls)
    return spent(run.cost_usd, unpriced=0, estimated=run.estimated_calls)
