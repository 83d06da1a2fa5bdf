"""Starting and stopping guards: `reknit.Guard`, and the functions that act on the default one.

It joins the guard to the integrations, which the guard itself may not import.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, Final, Self, TypeVar, overload

from reknit.formats.prices import Price
from reknit.guard import options, state
from reknit.guard.active import active_guard
from reknit.guard.blocks import Block, Key, checked_block
from reknit.guard.limits.budgets import Budget
from reknit.guard.model_calls.providers import read_failover
from reknit.guard.options import ExportOptions, read_record
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.state import Settings, ToolOptions
from reknit.guard.tool_calls.decorator import decorate
from reknit.guard.values import record_score

F = TypeVar("F", bound=Callable[..., Any])

_FLUSH_TIMEOUT_SECONDS: Final = 5.0


def init(
    service: str | None = None,
    *,
    version: str | None = None,
    environment: str | None = None,
    stop_loops: bool = False,
    trim_on_overflow: bool = False,
    budget: Budget | None = None,
    session_budget: Budget | None = None,
    daily_budget: Budget | None = None,
    tools: Mapping[str, Mapping[str, Any]] | None = None,
    prices: Mapping[str, Price | Mapping[str, float]] | None = None,
    providers: Mapping[str, object] | None = None,
    failover: Mapping[str, tuple[str, str] | str] | None = None,
    capture_content: bool = False,
    logs: int | str | None = None,
    disable_patches: Iterable[str] = (),
) -> None:
    """Start the default guard, which takes every call that is not in a run of another `Guard`.

    With no options it only observes, and applies the cures that a supervisor hands it.

    Args:
        service: Whose telemetry this is. Unset, it comes from OpenTelemetry's variables, as do the next two.
        version: The service's release.
        environment: Where it runs, such as "staging".
        stop_loops: Nudge, block and then stop a run that loops. Without it, loops are only reported.
        trim_on_overflow: Trim a prompt that was refused for its length, and send it once more.
        budget: For every run that declares none.
        session_budget: For every session that declares none.
        daily_budget: For the whole service, across its processes, from midnight to midnight in UTC.
        tools: The options of `@reknit.tool` by tool name, for tools that you do not decorate.
        prices: By model, where the list is silent or wrong. "spare/gpt-4o" is that model at the provider "spare".
        providers: Your own clients of other providers, by name, for `failover` and for the cure `switch_model`.
        failover: By model, the provider and the model that take its calls when it fails. A bare name is another model
            of the same provider.
        capture_content: Export prompts, answers, tool arguments, results and error messages.
        logs: Export the application's own log records from this level up.
        disable_patches: The libraries to leave unpatched in this process, such as "langgraph".

    Example:
        reknit.init(service="support", stop_loops=True, budget=reknit.Budget(usd=0.50))
    """
    from reknit import integrations  # late, as is the lifecycle: `import reknit` must stay quick

    settings = _settings(
        stop_loops, trim_on_overflow, capture_content, budget, session_budget, daily_budget, tools, prices
    )
    settings = _with_failover(settings, providers, failover)
    log_level = options.read_log_level(logs)
    disabled = integrations.disabled_patches(disable_patches)
    if state.stand_in is not None:
        state.guard = state.stand_in(settings)
        return
    if settings.mode == "off":
        shutdown()
        state.guard = state.GuardState(settings)
        return
    from reknit.guard import lifecycle

    export = ExportOptions(options.supervisor_url(), service, version, environment, log_level, capture_content)
    if lifecycle.is_connected_as(state.guard, export) and state.guard.settings.mode == settings.mode:
        state.guard.settings = settings  # a notebook or a script that reruns keeps its runs and its sessions' spending
        integrations.install(state.guard, disabled=disabled)
        return
    shutdown()
    state.guard = state.GuardState(settings)
    _start(state.guard, export, disabled)


def run(
    name: str,
    *,
    session: object = None,
    budget_usd: float | None = None,
    budget: Budget | None = None,
    session_budget: Budget | None = None,
    plan: PlanSpec | None = None,
    key: Key | None = None,
) -> Block:
    """One piece of work, from request to answer: use it with `with`, with `async with` or as a decorator.

    Inside another run it is a step of that run, which names the agent and may have a budget of its own.

    Args:
        name: What kind of work it is. Runs of one name are compared with each other.
        session: The id of the conversation or the user that it belongs to.
        budget_usd: The most that it may cost.
        budget: Its limits, in place of the guard's.
        session_budget: The limits on all of the session's runs together.
        plan: The writes that it may make. Only a decorated function, or a LangGraph thread, can be rolled back.
        key: Names the piece of work, so that a run which takes it up after a crash repeats none of its writes.
            On a decorator it is a function of the arguments.

    Example:
        with reknit.run("answer", session=chat.id, budget_usd=0.50) as run:
            run.score("answered", bool(agent.answer(question)))
    """
    return checked_block(_DefaultBlock, name, session, budget_usd, budget, session_budget, plan, key)


def flush(timeout: float = _FLUSH_TIMEOUT_SECONDS) -> bool:
    """Send what every guard has waiting, and go on. Call it before a serverless handler returns.

    Args:
        timeout: The most seconds to wait. It does not wait for a receiver that is known to be away.

    Returns:
        False if something is still waiting. It is kept, and sent later.

    Example:
        def handler(event, context):
            answer = agent.answer(event["question"])
            reknit.flush()
            return answer
    """
    return _flush(state.all_guards(), timeout)


def shutdown() -> None:
    """Send what is waiting and stop the default guard. It happens by itself at a normal exit.

    Example:
        reknit.shutdown()
    """
    if lifecycle := _loaded_lifecycle():
        lifecycle.disconnect([state.guard])
    state.guard = state.IDLE


class Guard:
    """A guard of your own, for a process that holds several services or a library that must not call `init`.

    It has its own service name, connection, leases and budgets. It takes the calls made inside its runs, and
    patches the model clients and frameworks so as to see them. It leaves other calls alone.

    It reports until `shutdown`, the end of its `with` block or the end of the process, so make it once.

    Its arguments mean the same as those of `reknit.init`.

    Example:
        billing = reknit.Guard(service="billing", budget=reknit.Budget(usd=0.10))
        with billing.run("refund", session=customer.id):
            agent.refund(order)
    """

    def __init__(
        self,
        service: str | None = None,
        *,
        version: str | None = None,
        environment: str | None = None,
        stop_loops: bool = False,
        trim_on_overflow: bool = False,
        budget: Budget | None = None,
        session_budget: Budget | None = None,
        daily_budget: Budget | None = None,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
        prices: Mapping[str, Price | Mapping[str, float]] | None = None,
        providers: Mapping[str, object] | None = None,
        failover: Mapping[str, tuple[str, str] | str] | None = None,
        capture_content: bool = False,
        logs: int | str | None = None,
    ) -> None:
        settings = _settings(
            stop_loops, trim_on_overflow, capture_content, budget, session_budget, daily_budget, tools, prices
        )
        settings = _with_failover(settings, providers, failover)
        log_level = options.read_log_level(logs)
        self._own = state.GuardState(settings)
        self._own.standalone = True
        self._replacement: tuple[object, state.GuardState] | None = None  # a stand-in, and the guard that it gave
        self._is_shut_down = False
        if self._own.on and state.stand_in is None:
            url = options.supervisor_url()
            _start(self._own, ExportOptions(url, service, version, environment, log_level, capture_content), None)

    def run(
        self,
        name: str,
        *,
        session: object = None,
        budget_usd: float | None = None,
        budget: Budget | None = None,
        session_budget: Budget | None = None,
        plan: PlanSpec | None = None,
        key: Key | None = None,
    ) -> Block:
        """A run of this guard, with the arguments of `reknit.run`.

        Inside one of this guard's runs it is a step. Inside another guard's it is a run apart, with its own limits.
        """
        block = checked_block(Block, name, session, budget_usd, budget, session_budget, plan, key)
        block.guard = self._state
        return block

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(
        self,
        /,
        *,
        name: str | None = None,
        read_only: bool = False,
        fallback: Callable[..., Any] | None = None,
        failed_if: Callable[[Any], object] | None = None,
        compensate: Callable[..., Any] | None = None,
        poller: bool = False,
        not_done_on: type[BaseException] | Sequence[type[BaseException]] = (),
    ) -> Callable[[F], F]: ...
    def tool(self, function: Callable[..., Any] | None = None, /, *, name: str | None = None, **given: Any) -> Any:
        """Like `@reknit.tool`, but a call outside any run belongs to this guard.

        A call inside a run belongs to that run, whichever guard it has, so no tool escapes a budget or a plan.
        """
        return decorate(function, name, ToolOptions(**given), self._own.declared, self._state)

    def score(self, run_id: str, name: str, value: float) -> None:
        """Score a run of this guard's service from 0 to 1, at any time, as `reknit.score` does."""
        record_score(self._state(), run_id, name, value)

    def flush(self, timeout: float = _FLUSH_TIMEOUT_SECONDS) -> bool:
        """Send what this guard has waiting, and go on, as `reknit.flush` does for all."""
        return _flush([self._own], timeout)

    def shutdown(self) -> None:
        """Send what is waiting, and stop reporting and taking cures. Its limits still hold."""
        if lifecycle := _loaded_lifecycle():
            lifecycle.disconnect([self._own])
        self._own.disconnect()
        self._is_shut_down = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.shutdown()

    def _state(self) -> state.GuardState:
        """Its own state or, in a test or a replay, the one that stands in for it."""
        stand_in = state.stand_in
        if stand_in is None:
            if self._is_shut_down and self._own.on:
                self._own.warn("this Guard has been shut down, so limits hold but nothing is reported or cured")
            return self._own
        with self._own.lock:
            if self._replacement is None or self._replacement[0] is not stand_in:
                guard = stand_in(self._own.settings)
                guard.standalone = True
                guard.declared = self._own.declared
                self._replacement = (stand_in, guard)
            return self._replacement[1]


class _DefaultBlock(Block):
    """A block whose budget or plan holds even if `init` was forgotten."""

    __slots__ = ()

    def find_guard(self) -> state.GuardState:
        guard = active_guard()
        if guard is not state.IDLE:
            return guard
        declared = (self.budget, self.budget_usd, self.session_budget, self.plan, self.key)
        if any(one is not None for one in declared):
            start_unconnected("reknit.init() has not been called, so limits hold but nothing is reported or cured")
        return state.guard


def start_unconnected(warning: str | None = None) -> None:
    """Unless there is a default guard, start one that exports nothing, since nobody asked for that."""
    from reknit import integrations

    with state.IDLE.lock:
        if state.guard is state.IDLE:
            guard = state.GuardState(Settings(mode=options.read_mode()))
            if guard.on:
                integrations.install(guard)
                if warning is not None:
                    guard.warn(warning)
            state.guard = guard


def _start(guard: state.GuardState, export: ExportOptions, disabled_patches: frozenset[str] | None) -> None:
    from reknit import integrations
    from reknit.guard import lifecycle

    integrations.install(guard, disabled=disabled_patches)
    if not guard.acts:
        guard.warn("REKNIT_MODE=observe, so no limit is enforced and no cure applied")
    lifecycle.connect(guard, export)


def _flush(guards: list[state.GuardState], timeout: float) -> bool:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"timeout is a number of seconds, zero or more, not {timeout!r}")
    lifecycle = _loaded_lifecycle()
    if lifecycle is None or state.stand_in is not None:
        return True
    return bool(lifecycle.flush(guards, timeout))


def _loaded_lifecycle() -> ModuleType | None:
    """Until it is loaded, no guard has connected."""
    return sys.modules.get("reknit.guard.lifecycle")


def _with_failover(settings: Settings, providers: object, failover: object) -> Settings:
    if providers is None and failover is None:
        return settings
    from reknit.integrations.clients.backups import declare_providers

    declared = declare_providers({} if providers is None else providers)
    return replace(settings, providers=declared, failover=read_failover({} if failover is None else failover, declared))


def _settings(
    stop_loops: bool,
    trim_on_overflow: bool,
    capture_content: bool,
    budget: Budget | None,
    session_budget: Budget | None,
    daily_budget: Budget | None,
    tools: Mapping[str, Mapping[str, Any]] | None,
    prices: Mapping[str, Price | Mapping[str, float]] | None,
) -> Settings:
    return Settings(
        mode=options.read_mode(),
        stop_loops=stop_loops,
        trim_on_overflow=trim_on_overflow,
        capture_content=capture_content,
        budget=None if budget is None else read_record(Budget, budget, "budget"),
        session_budget=None if session_budget is None else read_record(Budget, session_budget, "session_budget"),
        daily_budget=None if daily_budget is None else options.read_daily_budget(daily_budget),
        tools={name: read_record(ToolOptions, given, f"tools[{name!r}]") for name, given in (tools or {}).items()},
        prices={name: read_record(Price, given, f"prices[{name!r}]") for name, given in (prices or {}).items()},
    )
