"""One guard for each service, made from reknit.yaml."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Final

from reknit.config.gateway import BudgetSettings, GatewaySettings
from reknit.config.model import Config
from reknit.formats.prices import Price
from reknit.gateway.errors import Refusal
from reknit.gateway.providers import Upstream
from reknit.gateway.runs import RunTracker
from reknit.guard import lifecycle, options
from reknit.guard.limits.budgets import Budget, Limit
from reknit.guard.model_calls.providers import DeclaredProvider, read_failover
from reknit.guard.state import GuardState, Settings, ToolOptions
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names

MOST_UNLISTED_SERVICES: Final = 50

# Starts a guard's export and its pulls, given its service and environment. It may block briefly.
Connect = Callable[[GuardState, str, str | None], None]

_log = logging.getLogger("reknit.gateway")


@dataclass(frozen=True, slots=True)
class GuardedService:
    """A service's guard, and its runs."""

    guard: GuardState
    runs: RunTracker


def connect_to_supervisor(guard: GuardState, service: str, environment: str | None) -> None:
    """Connect a guard as an agent's is, to REKNIT_URL."""
    content = guard.settings.capture_content
    lifecycle.connect(guard, options.ExportOptions(options.supervisor_url(), service, None, environment, None, content))


class GuardedServices:
    """The services that have called, each with its guard.

    Args:
        config: Says what each guard enforces.
        connect: Connects a new guard.
        shared: A limit on all services together.
        on_span: Hears of each span that ends, on the thread that ends it.
    """

    def __init__(
        self,
        config: Config,
        connect: Connect = connect_to_supervisor,
        shared: Limit | None = None,
        on_span: Callable[[str, LiveSpan], None] | None = None,
    ) -> None:
        self.ready: dict[str, GuardedService] = {}
        self._config = config
        self._providers: dict[str, DeclaredProvider] = {}
        self._connect = connect
        self._shared = shared
        self._on_span = on_span
        self._starting: dict[str, asyncio.Future[GuardedService]] = {}

    async def get(self, name: str) -> GuardedService:
        """A service, whose guard is started at its first call. Raises Refusal."""
        if name in self.ready:
            return self.ready[name]
        if name not in self._starting:
            self._admit(name)
            self._starting[name] = asyncio.ensure_future(self._start(name))
        return await asyncio.shield(self._starting[name])

    def configure(self, config: Config, providers: Mapping[str, Upstream]) -> None:
        """Take another configuration. Runs under way keep their budgets, and all spending stays counted."""
        self._config = config
        self._providers = {name: DeclaredProvider(name, one, url=one.url) for name, one in providers.items()}
        for name, service in self.ready.items():
            settings = config.gateway_for(name)
            service.guard.settings = _guard_settings(settings, self._providers)
            service.runs.tool_timeout = settings.tool_timeout

    def close_due(self) -> None:
        """Close the runs that have been quiet for too long."""
        for service in self.ready.values():
            try:
                service.runs.close_due()
            except Exception as error:
                service.guard.fault("closing a run", error)

    async def close(self) -> None:
        """Close all runs, and send what is waiting."""
        for service in self.ready.values():
            service.runs.close_all()
        await asyncio.to_thread(lifecycle.disconnect, [service.guard for service in self.ready.values()])

    def _admit(self, name: str) -> None:
        listed = self._config.services
        if name in listed:
            return
        if len(self._starting.keys() - listed) >= MOST_UNLISTED_SERVICES:
            why = f"{MOST_UNLISTED_SERVICES} services that reknit.yaml does not list have called; list {name} there"
            raise Refusal(404, "too_many_services", why)
        if any(service.gateway.model_fields_set for service in listed.values()):
            _log.warning("The service %s is not in reknit.yaml, so only the top level's limits hold for it", name)

    async def _start(self, name: str) -> GuardedService:
        config = self._config
        settings = config.gateway_for(name)
        guard = GuardState(_guard_settings(settings, self._providers))
        guard.standalone = True
        environment = config.services[name].environment if name in config.services else None
        if guard.on:
            try:
                await asyncio.to_thread(self._connect, guard, name, environment)
            except Exception as error:
                guard.fault("connecting to the supervisor", error)
        if not guard.acts:
            guard.warn(f"REKNIT_MODE={guard.settings.mode}, so no limit is enforced and no cure applied")
        guard.emit = self._emitter(name, guard.emit)
        self.ready[name] = GuardedService(guard, RunTracker(guard, settings.tool_timeout, self._shared))
        return self.ready[name]

    def _emitter(self, service: str, export: Callable[[LiveSpan], None]) -> Callable[[LiveSpan], None]:
        def emit(span: LiveSpan) -> None:
            if self._on_span is not None:
                self._on_span(service, span)
            if names.REPORTED_ELSEWHERE not in span.attributes:
                export(span)

        return emit


def _guard_settings(settings: GatewaySettings, providers: Mapping[str, DeclaredProvider]) -> Settings:
    return Settings(
        mode=options.read_mode(),
        stop_loops=settings.stop_loops,
        trim_on_overflow=settings.trim_on_overflow,
        capture_content=settings.capture_content,
        budget=_budget(settings.budget),
        session_budget=_budget(settings.session_budget),
        daily_budget=_budget(settings.daily_budget),
        providers=providers,
        failover=read_failover(settings.failover, providers),
        tools={name: ToolOptions(**tool.model_dump()) for name, tool in settings.tools.items()},
        prices={model: Price(**price.model_dump()) for model, price in settings.prices.items()},
    )


def _budget(settings: BudgetSettings | None) -> Budget | None:
    return None if settings is None else Budget(**settings.model_dump())
