"""The records that the API replies with, which its routes declare and its client reads.

Incidents, runs, approvals and explanations are replies too, and are defined where they are stored or made.
Every command loads this module, so it imports nothing that is slow to load.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from reknit.common.time import Time
from reknit.evidence.protocol import Signals, Visible
from reknit.protocol.records import Log, Scope, Span
from reknit.protocol.roles import Role
from reknit.store.incidents import Action, Incident


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    """A connected guard, as it last described itself."""

    id: str
    service: str
    environment: str
    version: str | None
    seen_at: Time
    applied: tuple[str, ...]  # lease ids
    runs_started: int
    runs_open: int
    cures: tuple[str, ...] = ()  # those that it can apply
    providers: tuple[str, ...] = ()  # those that it declares
    clock_ahead: float  # seconds; below zero, it is behind
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class CureInForce:
    """A lease that has not ended."""

    id: str  # the lease's
    cure: str
    incident_id: str
    service: str
    environment: str
    target: str
    expires_at: Time


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaStatus:
    """The replica that answered, and its leader."""

    name: str  # of the one that answered
    leading: bool
    leader: str  # the one that led last


@dataclass(frozen=True, slots=True, kw_only=True)
class SigNozStatus:
    """SigNoz, as the supervisor last found it."""

    url: str
    version: str | None
    account: str | None
    roles: tuple[str, ...]
    behind: float  # seconds since SigNoz was last read to its end
    runs: list[Visible]


@dataclass(frozen=True, slots=True, kw_only=True)
class SupervisorStatus:
    """Whether the supervisor has what it needs, and what to fix if not."""

    ready: bool  # each of the three signals has arrived, and the evidence can be read
    version: str
    mode: Literal["dry-run", "live"]  # the top level's; a service or a cure may have its own
    signals: dict[str, Time | None]  # when each last arrived, from any service
    problems: list[str]  # what keeps it from being ready, and the fix
    warnings: list[str]
    services: list[Signals]
    agents: list[Agent]
    leases: list[CureInForce]
    open_incidents: int
    learning: tuple[str, ...] = ()  # what has too few values yet to be judged as closely as it will be
    signoz: SigNozStatus | None = None  # when it is the evidence source
    replica: ReplicaStatus | None = None  # on PostgreSQL


@dataclass(frozen=True, slots=True, kw_only=True)
class Reloaded:
    """What a reload changed."""

    changed: list[str]  # keys whose new values are in force
    need_restart: list[str]  # keys that keep their old values until then
    certificate: bool  # whether there is one, which was read again
    replicas: bool  # whether there may be others, each of which now reads its own file
    warnings: tuple[str, ...] = ()  # of configured names that were never shown


@dataclass(frozen=True, slots=True, kw_only=True)
class SignInLink:
    """A link that signs one browser in to the console."""

    path: str  # to put after the server's address
    role: Role
    seconds: int  # for which it can be used, once


@dataclass(frozen=True, slots=True, kw_only=True)
class Silence:
    """An operator's order to open no incident for a failure mode, for a time."""

    failure: str
    service: str | None = None  # None is every service
    environment: str | None = None
    until: Time
    by: str

    def covers(self, scope: Scope, failure: str) -> bool:
        """Whether it is about this failure mode in this service."""
        place = self.service in (None, scope.service) and self.environment in (None, scope.environment)
        return place and failure == self.failure


@dataclass(frozen=True, slots=True, kw_only=True)
class CureOverview:
    """The cures in force or proposed, and what operators have done."""

    paused_by: str | None
    silences: list[Silence]
    incidents: list[Incident]  # those with a cure in force, or a proposal
    actions: list[Action]  # the latest first


@dataclass(frozen=True, slots=True, kw_only=True)
class IncidentReport:
    """An incident as a document for people."""

    markdown: str
    incident: Incident  # the same facts, as data


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolDescription:
    """A read-only tool, as a model is told of it."""

    name: str
    description: str
    input_schema: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool call gave back: masked text, or why it failed."""

    text: str
    failed: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolUse:
    """One call that a model made of a tool."""

    name: str
    arguments: str = "{}"  # JSON, as the model wrote it
    failed: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Answer:
    """The answer to a question, with what it rests on."""

    text: str
    model: str | None = None  # None for the plain summary
    tools: tuple[ToolUse, ...] = ()
    cited: tuple[str, ...] = ()  # the ids of traces, runs and incidents in the text, each returned by a tool
    traces: tuple[str, ...] = ()  # those that the tools' results named
    unverified: tuple[str, ...] = ()  # figures and ids in the text that no tool returned
    notices: tuple[str, ...] = ()  # every fallback
    tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryPage:
    """One line of the stream of past telemetry. The last has `end` or `error`."""

    spans: Sequence[Span] = ()
    logs: Sequence[Log] = ()
    error: str | None = None
    end: bool = False
