"""A gate's checks in the terminal."""

from typing import Final

from reknit.cli.views.screen import Screen, text
from reknit.explain.gate.decision import GateDecision

_STYLES: Final = {"passed": "green", "failed": "bold red", "unknown": "bold yellow", "skipped": "dim"}
_TITLES: Final = {
    "passed": "The gate is passed",
    "failed": "The gate is failed",
    "unknown": "The gate is not passed, since what is unknown could break it",
}


def show_gate(decision: GateDecision) -> None:
    """Print the gate's result, and each check."""
    screen = Screen()
    screen.heading(_TITLES[decision.result])
    screen.notes((text(check.result, _STYLES[check.result]), check.name, check.detail) for check in decision.checks)
