"""Telemetry as Reknit sees it, whichever source holds it and whoever emitted it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, Literal, NamedTuple

from reknit.common.time import Time
from reknit.protocol import names

Attributes = Mapping[str, Any]


class Scope(NamedTuple):
    """One service in one environment."""

    service: str
    environment: str = names.DEFAULT_ENVIRONMENT

    def __str__(self) -> str:
        return self.service if self.environment == names.DEFAULT_ENVIRONMENT else f"{self.service} ({self.environment})"


_scope: Final = lru_cache(maxsize=1024)(Scope)  # asked of every span, and several times quicker than making one


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened during a span."""

    name: str
    time: Time
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Link:
    """A reference from one span to another."""

    trace_id: str
    span_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """A finished span. Ids are lower-case hex."""

    service: str
    environment: str = names.DEFAULT_ENVIRONMENT
    version: str | None = None
    trace_id: str
    span_id: str
    parent_id: str | None = None
    name: str
    start: Time
    duration: float  # seconds
    error: bool = False
    message: str = ""  # the status's description
    attributes: Attributes = field(default_factory=dict)
    events: tuple[Event, ...] = ()
    links: tuple[Link, ...] = ()
    received: Time | None = None  # by the evidence source's clock, where it knows

    @property
    def scope(self) -> Scope:
        """Its service and environment."""
        return _scope(self.service, self.environment)

    @property
    def kind(self) -> str | None:
        """Whether it is a run, a step, a call or a score; None for any other span."""
        return self.attributes.get(names.KIND)

    @property
    def run_id(self) -> str:
        """The run that it belongs to. A trace from another instrumentor is one run."""
        return str(self.attributes.get(names.RUN_ID) or self.trace_id)

    @property
    def closes_run(self) -> bool:
        """Whether it is its run's own span, which ends last."""
        run_id = self.attributes.get(names.RUN_ID)
        return run_id == self.span_id if run_id else self.parent_id is None or self.kind == names.RUN


@dataclass(frozen=True, slots=True, kw_only=True)
class Log:
    """One log record."""

    service: str
    environment: str = names.DEFAULT_ENVIRONMENT
    time: Time
    severity: int = 0  # OpenTelemetry's number: 9 is info, 13 warning, 17 error
    body: str = ""
    trace_id: str | None = None
    span_id: str | None = None
    attributes: Attributes = field(default_factory=dict)

    @property
    def scope(self) -> Scope:
        """Its service and environment."""
        return Scope(self.service, self.environment)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunSummary:
    """A run's outcome and totals, without its spans."""

    id: str
    trace_id: str
    service: str
    environment: str
    name: str
    session: str | None
    status: Literal["ok", "failed", "stopped", "running"]  # running: the run's own span has not arrived
    started_at: Time
    duration: float
    spans: int
    model_calls: int
    tool_calls: int
    input_tokens: int  # cached ones included
    output_tokens: int
    cost_usd: float | None  # None when the cost of any call is unknown
    priced_usd: float = 0.0  # of the calls whose cost is known
    estimated_calls: int = 0  # whose tokens the guard estimated, since the provider gave no count
    trace_url: str | None = None  # where SigNoz shows the trace
    paused: bool = False  # it ended at an interrupt, with its work not done; a later run may have resumed it
    lost: bool = False  # it has no ending, and its agent seems to have gone; only the supervisor's API can tell
