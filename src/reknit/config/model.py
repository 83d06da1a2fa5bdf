"""reknit.yaml: every key is optional, and an empty file only observes."""

from dataclasses import dataclass
from typing import Self, TypeVar

from pydantic import Field, ModelWrapValidatorHandler, model_validator

from reknit.config.console import Console
from reknit.config.cures import Mode
from reknit.config.failures import Failure, check_failure, measures_of
from reknit.config.gateway import GatewaySettings, ProviderName, ProviderSettings
from reknit.config.graphs import Graph
from reknit.config.mistakes import Mistake, Path
from reknit.config.models import Models
from reknit.config.section import Section
from reknit.config.signoz import SigNoz
from reknit.config.units import Age, ByteSize, Duration
from reknit.guard.model_calls.providers import DeclaredProvider, read_failover
from reknit.measures.definitions import Measure
from reknit.measures.modes import FAILURES
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.protocol.records import Scope


class Policy(Section):
    """The `policy` section: what Reknit may do by itself."""

    mode: Mode = "dry-run"
    max_cures_per_hour: int = Field(default=3, ge=0)  # for each service
    min_confidence: float = Field(default=0.6, ge=0, le=1)
    holdout: float = Field(default=0.2, ge=0, le=0.5)
    max_cure_time: Duration = 86400.0  # renewals included
    max_relapses: int = Field(default=3, ge=0)


class Service(Section):
    """One entry of `services`: what it overrides of the top level."""

    environment: str | None = None  # None is every environment
    protect: tuple[str, ...] = ()
    policy: Policy = Policy()
    failures: dict[str, Failure] = {}
    gateway: GatewaySettings = GatewaySettings()


class Channel(Section):
    """Where pages go, besides the log."""

    url: str | None = None  # an http(s) webhook, or an Apprise address such as slack:// or pagerduty://
    url_env: str | None = None  # or the variable that holds it
    notices: bool = True  # also send what needs nobody to wake

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if (self.url is None) == (self.url_env is None):
            raise ValueError("give either url or url_env")
        if self.url_env is not None and not self.url_env.isidentifier():
            raise Mistake(("url_env",), "give the name of the variable that holds the address, not the address")
        if self.url is not None and "://" not in self.url:
            raise Mistake(("url",), "give a whole address, such as https://example.com/hook or slack://...")
        return self


@dataclass(frozen=True, slots=True)
class Rules:
    """What holds for one service in one environment."""

    policy: Policy
    protect: frozenset[str]
    failures: dict[str, Failure]  # every mode that is enabled
    measures: tuple[Measure, ...]  # with configured limits and thresholds; causes before symptoms

    @property
    def silence(self) -> Failure | None:
        """The settings for a service that stops reporting; None if that mode is turned off."""
        return self.failures.get(RUNS_REPORTED.failure)


class Config(Section):
    """A whole reknit.yaml."""

    policy: Policy = Policy()
    protect: tuple[str, ...] = ()
    failures: dict[str, Failure] = {}
    services: dict[str, Service] = {}
    providers: dict[ProviderName, ProviderSettings] = {}
    gateway: GatewaySettings = GatewaySettings()
    page: tuple[Channel, ...] = ()
    signoz: SigNoz | None = None
    graphs: dict[str, Graph] = {}
    models: Models = Models()
    console: Console = Console()
    retention: Age = 30 * 86400.0  # of telemetry in the embedded store
    max_store_size: ByteSize = 10 * 10**9  # near it, the oldest telemetry goes whatever its age

    @model_validator(mode="wrap")
    @classmethod
    def _bare_signoz_means_signoz(cls, value: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Any other empty section is the same as none, but this one is a choice: SIGNOZ_URL may say the rest."""
        if isinstance(value, dict) and value.get("signoz", {}) is None:
            value = {**value, "signoz": {}}
        return validate(value)

    @model_validator(mode="after")
    def _modes_make_sense(self) -> Self:
        for name, failure in self.failures.items():
            check_failure(("failures", name), name, failure, failure, ())
        for service_name, service in self.services.items():
            for name, failure in service.failures.items():
                whole = _overlay(self.failures.get(name, Failure()), failure)
                check_failure(("services", service_name, "failures", name), name, failure, whole, tuple(self.failures))
        return self

    @model_validator(mode="after")
    def _backups_are_declared(self) -> Self:
        sections: dict[Path, GatewaySettings] = {("gateway",): self.gateway}
        sections |= {("services", name, "gateway"): service.gateway for name, service in self.services.items()}
        declared = {name: DeclaredProvider(name, None, url=one.url) for name, one in self.providers.items()}
        for path, section in sections.items():
            for model, backup in section.failover.items():
                try:
                    read_failover({model: backup}, declared)
                except (TypeError, ValueError) as error:
                    raise Mistake((*path, "failover", model), str(error)) from None
        return self

    def gateway_for(self, service: str) -> GatewaySettings:
        """What the gateway enforces for a service, whose keys override the top level's one by one."""
        return _overlay(self.gateway, self.services.get(service, Service()).gateway)

    def rules(self, scope: Scope | None = None) -> Rules:
        """What holds for a service.

        A service's keys override the top level's one by one. Without a scope, the top level's alone.
        """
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
            measures=measures_of(failures),
        )

    def all_measures(self) -> tuple[Measure, ...]:
        """The measures of the top level and of every service that is named."""
        scopes = [Scope(name, service.environment or "") for name, service in self.services.items()]
        return tuple(dict.fromkeys(measure for scope in (None, *scopes) for measure in self.rules(scope).measures))


_S = TypeVar("_S", bound=Section)


def _overlay(base: _S, over: _S) -> _S:
    return base.model_copy(update={key: getattr(over, key) for key in over.model_fields_set})
