"""The read-only tool that tells a model of rollouts."""

import asyncio
from collections.abc import Iterator
from typing import Protocol

from reknit.common.figures import percent
from reknit.evidence.attributes import label
from reknit.explain.toolbox import Arguments, Lines, Text, Tool, ToolError
from reknit.presentation import rollout_status as shown
from reknit.store.rollouts import Rollout


class StoredRollouts(Protocol):
    """Where rollouts are read from."""

    def rollouts(self, limit: int = ...) -> list[Rollout]:
        """Those under way, and then the latest that have ended."""

    def rollout(self, rollout_id: str) -> Rollout | None:
        """The one with this id, if there is one."""


class _Rollouts(Arguments):
    """Trials of a new model, prompt or knob; with an id, its results."""

    id: Text = ""


def rollouts_tool(stored: StoredRollouts) -> Tool:
    """The tool that lists rollouts, or gives one's results."""

    def lines(asked: _Rollouts) -> Lines:
        if not asked.id:
            return [_headline(rollout) for rollout in stored.rollouts(20)] or ["There are no rollouts."]
        if (rollout := stored.rollout(label(asked.id.strip().lower()))) is None:
            raise ToolError("No rollout has that id.")
        return list(_results(rollout))

    async def read(asked: _Rollouts) -> Lines:
        return await asyncio.to_thread(lines, asked)

    return Tool("rollouts", _Rollouts, read)


def _headline(rollout: Rollout) -> str:
    state = f"ended, since {rollout.ended_because}" if rollout.ended_at else f"on {percent(rollout.share)} of sessions"
    what = f"{rollout.change.description} in {rollout.scope}"
    return f"Rollout {rollout.id} of {what}: {shown.rollout_status(rollout)}, {state}."


def _results(rollout: Rollout) -> Iterator[str]:
    yield _headline(rollout)
    yield from filter(None, (rollout.reason, shown.time_needed(rollout), shown.saving_text(rollout), rollout.to_adopt))
    for outcome in rollout.outcomes:
        if outcome.difference is None:
            yield f"{outcome.name}: not seen on both sides."
            continue
        new = shown.outcome_value(outcome.new, outcome.unit)
        control = shown.outcome_value(outcome.control, outcome.unit)
        difference = f"{shown.outcome_difference(outcome)} ({shown.outcome_interval(outcome)})"
        yield f"{outcome.name}: {new} against {control}, {difference}."
    yield from rollout.notes
