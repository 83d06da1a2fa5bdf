"""Notice that the application runs a plan's tool where the guard cannot check it."""

from collections.abc import Collection

from reknit.guard.errors import PlanViolation
from reknit.guard.runs import Frame
from reknit.guard.state import declared


def unguarded_step(frame: Frame, asked: Collection[str]) -> PlanViolation | None:
    """The error for a run that has answered its model's calls of these tools, with no call through the gate.

    A framework may reject a call before the gate, and the application may decline to make one, so neither a
    framework's tool nor a decorated one counts.
    """
    if not (frame.blocks and all(block.explicit for block in frame.blocks)):
        return None
    planned = {step.tool for block in frame.blocks if block.plan is not None for step in block.plan.steps}
    for tool in planned.intersection(asked):
        if tool not in frame.run.guard.declared and tool not in declared:
            return PlanViolation(
                f"{tool} was called where the guard cannot see it, so the run's plan cannot hold;"
                f' mark its function with @reknit.tool(name="{tool}")'
            )
    return None
