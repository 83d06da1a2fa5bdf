"""Across runs: detect, diagnose, decide, heal, verify, report."""

from reknit.supervisor.outbox.deliveries import CureCall, CureHandler
from reknit.supervisor.replica import Supervisor

__all__ = ["CureCall", "CureHandler", "Supervisor"]
