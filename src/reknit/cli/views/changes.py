"""The timeline of changes in the terminal."""

from collections.abc import Sequence

from reknit.cli.views.screen import Screen, moment
from reknit.presentation.change_wording import describe_change
from reknit.store.changes import Change


def show_changes(changes: Sequence[Change]) -> None:
    """Print changes, each with any change in behaviour that came with it."""
    if not changes:
        Screen().line("No changes have been seen. What a service uses when it first reports is not one.")
        return
    Screen().notes((moment(change.at), change.scope, _told(change)) for change in changes)


def _told(change: Change) -> str:
    return describe_change(change) + (f" Since then, {change.behaviour}." if change.behaviour else "")
