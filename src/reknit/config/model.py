"""reknit.yaml: every key is optional, and an empty file only observes."""

from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from pydantic import Field

from reknit.config.cures import Cure, Duration, Mode, Section
from reknit.config.modes import Conditions, custom_measure
from reknit.core.measures import BUILT_IN, FAILURES, Measure, low_score, session_over
from reknit.core.records import Scope


class Policy(Section):
    mode: Mode = "dry-run"
    max_cures_per_hour: int = Field(default=3, ge=0)  # for each service
    min_confidence: float = Field(default=0.6, ge=0, le=1)
    holdout: float = Field(default=0.2, ge=0, le=0.5)
    max_cure_time: Duration = 86400.0  # renewals included
    max_relapses: int = Field(default=3, ge=0)


class Failure(Section):
    enabled: bool = True
    limit: float | None = Field(default=None, gt=0, lt=1)
    cures: tuple[Cure, ...] = ()
    over_usd: float | None = Field(default=None, gt=0)  # cost_spike
    session_over_usd: float | None = Field(default=None, gt=0)  # cost_spike
    over_tokens: int | None = Field(default=None, gt=0)  # context_overload
    over_seconds: float | None = Field(default=None, gt=0)  # slow_calls
    under_score: float | None = Field(default=None, gt=0, le=1)  # quality_drop
    after: Duration | None = None  # telemetry_silence
    # A mode of the user's own:
    signal: Literal["traces", "logs"] = "traces"
    events: Conditions | None = None
    bad: Conditions | None = None
    target: str | None = None


class Service(Section):
    environment: str | None = None  # None is every environment
    protect: tuple[str, ...] = ()
    policy: Policy = Policy()
    failures: dict[str, Failure] = {}


class Channel(Section):
    """Where pages go, besides the log."""

    url: str | None = None  # an http(s) webhook, or an Apprise address such as slack:// or pagerduty://
    url_env: str | None = None  # or the variable that holds it
    notices: bool = False  # also send what needs nobody to wake


@dataclass(frozen=True, slots=True)
class Rules:
    """What holds for one service in one environment."""

    policy: Policy
    protect: frozenset[str]
    failures: dict[str, Failure]  # every mode that is enabled
    measures: tuple[Measure, ...]  # with configured limits and thresholds; causes before symptoms


class Config(Section):
    policy: Policy = Policy()
    protect: tuple[str, ...] = ()
    failures: dict[str, Failure] = {}
    services: dict[str, Service] = {}
    page: tuple[Channel, ...] = ()

    def rules(self, scope: Scope | None = None) -> Rules:
        """A service's keys override the top level's one by one. Without a scope, the top level's alone."""
        service = self.services.get(scope.service, Service()) if scope else Service()
        if scope and service.environment not in (None, scope.environment):
            service = Service()
        failures = {
            name: _overlay(self.failures.get(name, Failure()), service.failures.get(name, Failure()))
            for name in (*FAILURES, *self.failures, *service.failures)
        }
        failures = {name: failure for name, failure in failures.items() if failure.enabled}
        return Rules(
            policy=_overlay(self.policy, service.policy),
            protect=frozenset((*self.protect, *service.protect)),
            failures=failures,
            measures=_measures(failures),
        )

    def all_measures(self) -> tuple[Measure, ...]:
        """Those of the top level and of every service that is named."""
        scopes = [Scope(name, service.environment or "") for name, service in self.services.items()]
        return tuple(dict.fromkeys(measure for scope in (None, *scopes) for measure in self.rules(scope).measures))


_S = TypeVar("_S", bound=Section)


def _overlay(base: _S, over: _S) -> _S:
    return base.model_copy(update={key: getattr(over, key) for key in over.model_fields_set})


def _measures(failures: dict[str, Failure]) -> tuple[Measure, ...]:
    # A user's own mode is the more specific account of a fault, so it comes first.
    measures = [
        custom_measure(name, signal=own.signal, events=own.events, bad=own.bad, target=own.target, limit=own.limit)
        for name, own in failures.items()
        if name not in FAILURES and own.bad
    ]
    for measure in BUILT_IN:
        if (failure := failures.get(measure.failure)) is None:
            continue
        threshold = getattr(failure, measure.size.setting) if measure.size else None
        measure = replace(measure, limit=failure.limit or measure.limit, threshold=threshold)
        if failure.under_score and measure.target_kind == "score":
            measure = replace(measure, always_bad=low_score(failure.under_score))
        if measure.target_kind == "session":
            # Heavy users are normal, so a session is held only to limits that someone chose.
            if failure.session_over_usd:
                measure = replace(measure, always_bad=session_over(failure.session_over_usd), size=None, threshold=None)
            elif threshold is None:
                continue
        measures.append(measure)
    return tuple(measures)
