"""`reknit.init`: wire the guard to the supervisor and to the libraries that the agent uses."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypeVar, cast, get_args
from urllib.parse import urlsplit

from reknit.formats.prices import Price
from reknit.guard import state
from reknit.guard.budgets import Budget
from reknit.guard.state import Guard, Mode, Settings, ToolOptions
from reknit.protocol.roles import DEFAULT_PORT

T = TypeVar("T", ToolOptions, Price, Budget)


def init(
    service: str | None = None,
    *,
    version: str | None = None,
    environment: str | None = None,
    stop_loops: bool = False,
    trim_on_overflow: bool = False,
    budget: Budget | None = None,
    session_budget: Budget | None = None,
    tools: Mapping[str, Mapping[str, Any]] | None = None,
    prices: Mapping[str, Price | Mapping[str, float]] | None = None,
    capture_content: bool = False,
    logs: int | str | None = None,
) -> None:
    """Start the guard. With no options it only observes, and applies the cures that a supervisor hands it.

    budget, session_budget: for every run and session that declares none.
    tools: the options of `@reknit.tool` by tool name, for tools that you do not decorate.
    prices: by model, where the list is silent or wrong.
    capture_content: export prompts, answers, tool arguments, results and error messages.
    logs: export the application's own log records from this level up.
    """
    settings = Settings(
        mode=_mode(),
        stop_loops=stop_loops,
        trim_on_overflow=trim_on_overflow,
        capture_content=capture_content,
        budget=None if budget is None else _read(Budget, budget, "budget"),
        session_budget=None if session_budget is None else _read(Budget, session_budget, "session_budget"),
        tools={name: _read(ToolOptions, given, f"tools[{name!r}]") for name, given in (tools or {}).items()},
        prices={name: _read(Price, given, f"prices[{name!r}]") for name, given in (prices or {}).items()},
    )
    level = _level(logs)
    if state.stand_in is not None:
        state.guard = state.stand_in(settings)
        return
    if settings.mode == "off":
        shutdown()
        state.guard = Guard(settings)
        return
    # Late: the exporters take longer to load than all the rest.
    from reknit import integrations
    from reknit.guard.lifecycle import Origin, connect, connected_as

    origin = Origin(
        url=_url(), service=service, version=version, environment=environment, log_level=level, content=capture_content
    )
    if connected_as(origin) and state.guard.settings.mode == settings.mode:
        state.guard.settings = settings  # a notebook or a script that reruns keeps its runs and its sessions' spending
        return
    shutdown()
    state.guard = guard = Guard(settings)
    integrations.install()
    if not guard.acts:
        guard.warn("REKNIT_MODE=observe, so no limit is enforced and no cure applied")
    connect(guard, origin)


def _start_unconnected() -> None:
    """A budget or a plan holds even if `init` was forgotten. Nothing is exported, since nobody asked for that."""
    from reknit import integrations

    with state.IDLE.lock:
        if state.guard is state.IDLE:
            guard = Guard(Settings(mode=_mode()))
            if guard.on:
                integrations.install()
                guard.warn("reknit.init() has not been called, so limits hold but nothing is reported or cured")
            state.guard = guard


state.start_unconnected = _start_unconnected


def shutdown() -> None:
    """Send what is waiting and stop the guard. It happens by itself at exit, on SIGTERM and on `os._exit`."""
    if lifecycle := sys.modules.get("reknit.guard.lifecycle"):
        lifecycle.disconnect()
    state.guard = state.IDLE


def _mode() -> Mode:
    mode = os.environ.get("REKNIT_MODE", "").strip().lower() or "enforce"
    if mode not in get_args(Mode):
        raise ValueError(f"REKNIT_MODE is {mode!r}; it can be {', '.join(get_args(Mode))}")
    return cast(Mode, mode)


def _url() -> str:
    url = os.environ.get("REKNIT_URL", "").strip() or f"http://127.0.0.1:{DEFAULT_PORT}"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError(f"REKNIT_URL must be an address such as http://127.0.0.1:{DEFAULT_PORT}")
    return url


def _level(logs: int | str | None) -> int | None:
    if isinstance(logs, bool):
        return logging.INFO if logs else None
    level = logging.getLevelNamesMapping().get(logs.upper()) if isinstance(logs, str) else logs
    if level is None and logs is not None:
        raise ValueError(f"logs={logs!r} is not a level, such as 'INFO' or 'WARNING'")
    return level


def _read(kind: type[T], given: object, where: str) -> T:
    if isinstance(given, kind):
        return given
    known = [field.name for field in fields(kind)]
    if not isinstance(given, Mapping):
        raise TypeError(f"{where} takes {', '.join(known)} by name, not a {type(given).__name__}")
    for key in given.keys() - known:
        near = get_close_matches(str(key), known, 1)
        raise ValueError(
            f"{where} has no option {key!r}; " + (f"did you mean {near[0]!r}?" if near else f"see {known}")
        )
    return kind(**given)
