"""Replay a LangGraph run, change one decision, and prove the fix. docs/rewind.md is the manual."""

from reknit.config.graphs import Graph
from reknit.rewind.api import Rewind
from reknit.rewind.records import Change, GraphChanged, RewindError, Unknown
from reknit.rewind.telemetry import OverHttp

__all__ = ["Change", "Graph", "GraphChanged", "OverHttp", "Rewind", "RewindError", "Unknown"]
