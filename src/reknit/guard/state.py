"""A guard's settings, and all that it keeps from one run to the next."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal
from weakref import WeakValueDictionary

from reknit.common.time import Clock
from reknit.formats.prices import Price
from reknit.guard.held_leases import HeldLeases
from reknit.guard.limits.budgets import Budget, Tally
from reknit.guard.limits.sessions import SessionTallies
from reknit.guard.model_calls.memory import ModelMemory
from reknit.guard.model_calls.providers import Backup, DeclaredProvider
from reknit.guard.signs.stamping import SignStamper
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol.leases import Start

if TYPE_CHECKING:
    from reknit.guard.calls import Call
    from reknit.guard.client.approvals import ApprovalsClient
    from reknit.guard.limits.daily import DailyTally
    from reknit.guard.runs import Frame, RunState
    from reknit.guard.tool_calls.gate import Interceptor
    from reknit.protocol.records import Scope

Mode = Literal["enforce", "observe", "off"]

_MOST_WARNINGS: Final = 50
_log = logging.getLogger("reknit")


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolOptions:
    """What the application has said of a tool; `reknit.tool` explains each option."""

    read_only: bool = False
    fallback: Callable[..., Any] | None = None
    failed_if: Callable[[Any], object] | None = None
    compensate: Callable[..., Any] | None = None
    poller: bool = False
    not_done_on: tuple[type[BaseException], ...] = ()

    def __post_init__(self) -> None:
        given: object = self.not_done_on
        kinds = tuple(given) if isinstance(given, tuple | list | set | frozenset) else (given,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise TypeError(f"a tool's not_done_on lists exception classes, as in (ValueError,), not {given!r}")
        object.__setattr__(self, "not_done_on", kinds)
        for name in ("fallback", "failed_if", "compensate"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise TypeError(f"a tool's {name} must be a function, not {type(value).__name__}")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """What a guard enforces and records; `reknit.init` explains each option."""

    mode: Mode = "enforce"
    stop_loops: bool = False
    trim_on_overflow: bool = False
    capture_content: bool = False
    budget: Budget | None = None
    session_budget: Budget | None = None
    daily_budget: Budget | None = None
    tools: Mapping[str, ToolOptions] = field(default_factory=dict)
    prices: Mapping[str, Price] = field(default_factory=dict)
    providers: Mapping[str, DeclaredProvider] = field(default_factory=dict)
    failover: Mapping[str, Backup] = field(default_factory=dict)


declared: dict[str, ToolOptions] = {}  # by `@reknit.tool`, for an adapter that meets the same tool


class GuardState:
    """One guard's leases, sessions and warnings, and the ways out for its telemetry.

    Without a connection it enforces all the same, and its telemetry goes nowhere.
    """

    def __init__(self, settings: Settings, clock: Clock = time.monotonic) -> None:
        self.settings = settings
        self.clock = clock
        self.on = settings.mode != "off"
        self.acts = settings.mode == "enforce"
        self.standalone = False  # a `reknit.Guard` holds it, so its runs stay its own whatever the default guard is
        self.declared: dict[str, ToolOptions] = {}  # by its own `tool` decorator
        self.open_runs: dict[RunState, None] = {}
        self.open_calls: dict[Call, float] = {}  # each with the age at which it is next reported
        self.lock = threading.RLock()  # reentrant, as the collector can end a dropped stream at any point
        self.leases = HeldLeases(clock)
        self.sessions = SessionTallies(self._forgot_session)
        self.outside_runs = Tally()  # of the calls that each have the runs' budget to themselves
        self._today: DailyTally | None = None
        self.starts: deque[Start] = deque(maxlen=100_000)  # not yet handed to the supervisor
        self.runs_started = 0
        self.density: dict[str, float] = {}  # by model: its count of a prompt's tokens over our estimate, if above 1
        self.signs = SignStamper()
        self.models = ModelMemory()
        self.warnings: dict[str, None] = {}
        self.streams: dict[object, Callable[[], None]] = {}  # how to end each that is still open
        self.emit: Callable[[LiveSpan], None] = _discard
        self.log: Callable[[int, str], None] = _discard
        # A fork with the process to itself takes the calls made outside any run.
        self.default_frame: Frame | None = None
        # While a fork shares the process: for calls outside any run.
        self.runless_interceptors: Sequence[Interceptor] = ()
        self.scope: Scope | None = None  # it names the journals, so it outlasts the connection
        self.approvals_client: ApprovalsClient | None = None  # the way to a person
        self.fetch_spend: Callable[[Tally], None] | None = None  # waits briefly for a session's spend elsewhere
        _guards[id(self)] = self

    def disconnect(self) -> None:
        """Drop its leases and its ways to the supervisor, so that nothing piles up for threads that have ended."""
        self.leases.replace(())
        self.emit = _discard
        self.log = _discard
        self.approvals_client = None

    def inherits_from(self, other: "GuardState") -> bool:
        """Whether the limits of that guard's runs bind this one's calls: it is the same, or `init` has replaced it."""
        return other is self or not (self.standalone or other.standalone)

    def daily_tally(self) -> "DailyTally":
        """What the service has used of its daily budget."""
        if self._today is None:
            from reknit.guard.limits.daily import DailyTally  # late: few guards have a daily budget

            with self.lock:
                self._today = self._today or DailyTally(self)
        return self._today

    def tool_options(self, name: str) -> ToolOptions | None:
        """The options that the settings or a decorator give the tool of this name."""
        return self.settings.tools.get(name) or self.declared.get(name) or declared.get(name)

    def count_open_runs(self) -> int:
        """How many runs are under way, apart from any that wait for a person."""
        return sum(not run.waits for run in list(self.open_runs))

    def warn(self, message: str) -> None:
        """Say once what the guard cannot do, here and in `reknit status`."""
        message = text(message)  # it goes with every pull, and may quote any name
        if message not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings[message] = None
            _log.warning("Reknit: %s", message)
            self.log(logging.WARNING, message)

    def fault(self, doing: str, error: Exception) -> None:
        """Report a fault of ours, which never fails the user's call."""
        _log.debug("The guard failed while %s", doing, exc_info=error)
        self.warn(f"{type(error).__name__} while {doing}; the call went on without that")

    def _forgot_session(self) -> None:
        self.warn("there is no room for the spending of more sessions, so an old one's budget starts afresh")


def _discard(*telemetry: object) -> None:
    pass


_guards: WeakValueDictionary[int, GuardState] = WeakValueDictionary()


def all_guards() -> list[GuardState]:
    """Every guard in the process."""
    found = [reference() for reference in _guards.valuerefs()]
    return [guard for guard in found if guard is not None]


def _reset_in_child() -> None:
    """A forked child has none of the threads that held a lock or had a run open."""
    for one in all_guards():
        one.lock = threading.RLock()
        one.open_runs.clear()
        one.open_calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)

IDLE: Final = GuardState(Settings(mode="off"))
guard = IDLE  # the default guard, which `reknit.init` replaces
stand_in: Callable[[Settings], GuardState] | None = None  # in a test or a replay: gives each new guard, unconnected
