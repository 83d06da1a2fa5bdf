"""Reknit makes AI agents heal themselves, and proves by measurement that it worked."""

from reknit.formats.prices import Price
from reknit.guard.errors import BudgetExceeded, CircuitOpen, LoopDetected, PlanViolation, ReknitError
from reknit.guard.handle import Run
from reknit.guard.judging.judge import judge
from reknit.guard.limits.budgets import Budget
from reknit.guard.plans.checkpoints import checkpoint, restore, violations
from reknit.guard.plans.plan import Plan
from reknit.guard.plans.spec import Step
from reknit.guard.tool_calls.decorator import tool
from reknit.guard.values import knob, prompt, score
from reknit.startup import Guard, flush, init, run, shutdown

__all__ = [
    "Budget",
    "BudgetExceeded",
    "CircuitOpen",
    "Guard",
    "LoopDetected",
    "Plan",
    "PlanViolation",
    "Price",
    "ReknitError",
    "Run",
    "Step",
    "checkpoint",
    "flush",
    "init",
    "judge",
    "knob",
    "prompt",
    "restore",
    "run",
    "score",
    "shutdown",
    "tool",
    "violations",
]
