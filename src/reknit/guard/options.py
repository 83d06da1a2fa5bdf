"""Check the options and the variables that a guard starts with.

Some imports are late, since `import reknit` must stay quick.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TypeVar, cast, get_args

from reknit.formats.prices import Price
from reknit.guard.limits.budgets import Budget
from reknit.guard.state import Mode, ToolOptions

T = TypeVar("T", ToolOptions, Price, Budget)


@dataclass(frozen=True, slots=True)
class ExportOptions:
    """Where a guard reports, as whom, and how much. A change in any of these takes a new connection."""

    url: str
    service: str | None
    version: str | None
    environment: str | None
    log_level: int | None
    content: bool


def read_mode() -> Mode:
    """The mode that REKNIT_MODE sets."""
    mode = os.environ.get("REKNIT_MODE", "").strip().lower() or "enforce"
    if mode not in get_args(Mode):
        raise ValueError(f"REKNIT_MODE is {mode!r}; it can be {', '.join(get_args(Mode))}")
    return cast(Mode, mode)


def supervisor_url() -> str:
    """The supervisor's address, from REKNIT_URL."""
    from urllib.parse import urlsplit

    from reknit.protocol.roles import DEFAULT_PORT

    url = os.environ.get("REKNIT_URL", "").strip() or f"http://127.0.0.1:{DEFAULT_PORT}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError(f"REKNIT_URL must be an address such as http://127.0.0.1:{DEFAULT_PORT}")
    return url


def read_log_level(logs: int | str | None) -> int | None:
    """The level from which the application's records are exported; None for none."""
    if isinstance(logs, bool):
        return logging.INFO if logs else None
    level = logging.getLevelNamesMapping().get(logs.upper()) if isinstance(logs, str) else logs
    if level is None and logs is not None:
        raise ValueError(f"logs={logs!r} is not a level, such as 'INFO' or 'WARNING'")
    return level


def read_daily_budget(given: object) -> Budget:
    """The option `daily_budget`."""
    budget = read_record(Budget, given, "daily_budget")
    if budget.seconds is not None:
        raise ValueError("a daily_budget limits usd, tokens and steps; put seconds in a run's or a session's budget")
    return budget


def read_record(kind: type[T], given: object, where: str) -> T:
    """An option that is given as a record, or as a mapping of its fields."""
    if isinstance(given, kind):
        return given
    known = [field.name for field in fields(kind)]
    if not isinstance(given, Mapping):
        raise TypeError(f"{where} takes {', '.join(known)} by name, not a {type(given).__name__}")
    for key in given.keys() - known:
        from difflib import get_close_matches

        near = get_close_matches(str(key), known, 1)
        advice = f"did you mean {near[0]!r}?" if near else f"see {known}"
        raise ValueError(f"{where} has no option {key!r}; {advice}")
    return kind(**given)
