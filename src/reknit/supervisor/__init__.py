"""Across runs: detect, diagnose, decide, heal, verify, report."""

from reknit.supervisor.loop import Supervisor
from reknit.supervisor.outside import CureCall, CureHandler

__all__ = ["CureCall", "CureHandler", "Supervisor"]
