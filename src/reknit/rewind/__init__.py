"""Replay a LangGraph run, change one decision, and prove the fix. docs/rewind.md is the manual."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from reknit.config.graphs import Graph
    from reknit.rewind.api import Rewind
    from reknit.rewind.errors import GraphChanged, NotFound, RewindError
    from reknit.rewind.over_http import OverHttp
    from reknit.rewind.records import Change

__all__ = ["Change", "Graph", "GraphChanged", "NotFound", "OverHttp", "Rewind", "RewindError"]

_HOMES: Final = {
    "Change": "rewind.records",
    "Graph": "config.graphs",
    "OverHttp": "rewind.over_http",
    "Rewind": "rewind.api",
    "GraphChanged": "rewind.errors",
    "NotFound": "rewind.errors",
    "RewindError": "rewind.errors",
}


def __getattr__(name: str) -> Any:
    """Late, so that the command can start its subprocess before it imports anything slow."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"reknit.{_HOMES[name]}"), name)
