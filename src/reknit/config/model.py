"""reknit.yaml: every key is optional, and an empty file only observes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Literal, Self, TypeVar

from pydantic import Field, ModelWrapValidatorHandler, create_model, model_validator

from reknit.config.console import Console
from reknit.config.cures import CureEntry, Mode
from reknit.config.graphs import Graph
from reknit.config.mistakes import Mistake, Path, near_miss, suggest
from reknit.config.models import Models
from reknit.config.modes import TARGET_KINDS, Conditions, custom_measure
from reknit.config.section import Section, fields_for
from reknit.config.signoz import SigNoz
from reknit.config.units import Age, ByteSize, Duration
from reknit.cures import cures_applied_by
from reknit.measures.definitions import Measure
from reknit.measures.failure_mode import FailureMode
from reknit.measures.modes import BUILT_IN, FAILURES, MODES, is_absence
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.measures.predicates import FIELDS
from reknit.protocol import names
from reknit.protocol.records import Scope


def _keys_of(mode: FailureMode) -> tuple[str, ...]:
    """The keys that a mode takes, besides `enabled` and `cures`."""
    bound = "after" if is_absence(mode.name) else "limit"
    return (bound, *(option.name for option in mode.options))


_KEYS: Final = {name: _keys_of(mode) for name, mode in MODES.items()}
_OWN_KEYS: Final = ("limit", "signal", "events", "bad", "target")


class Policy(Section):
    """The `policy` section: what Reknit may do by itself."""

    mode: Mode = "dry-run"
    max_cures_per_hour: int = Field(default=3, ge=0)  # for each service
    min_confidence: float = Field(default=0.6, ge=0, le=1)
    holdout: float = Field(default=0.2, ge=0, le=0.5)
    max_cure_time: Duration = 86400.0  # renewals included
    max_relapses: int = Field(default=3, ge=0)


class _SharedKeys(Section):
    enabled: bool = True
    limit: float | None = Field(default=None, gt=0, lt=1)
    cures: tuple[CureEntry, ...] = ()


if TYPE_CHECKING:
    _BuiltInKeys = _SharedKeys
else:
    _BuiltInKeys = create_model(
        "_BuiltInKeys",
        __base__=_SharedKeys,
        **fields_for(option for mode in MODES.values() for option in mode.options),
    )


class Failure(_BuiltInKeys):
    """One entry of `failures`. It has every mode's keys, of which each mode takes only its own."""

    after: Duration | None = None  # how long an absence may last
    # A mode of the user's own:
    signal: Literal["traces", "logs"] = "traces"
    events: Conditions | None = None
    bad: Conditions | None = None
    target: str | None = None


class Service(Section):
    """One entry of `services`: what it overrides of the top level."""

    environment: str | None = None  # None is every environment
    protect: tuple[str, ...] = ()
    policy: Policy = Policy()
    failures: dict[str, Failure] = {}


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
            _check_failure(("failures", name), name, failure, failure, ())
        for service_name, service in self.services.items():
            for name, failure in service.failures.items():
                whole = _overlay(self.failures.get(name, Failure()), failure)
                _check_failure(("services", service_name, "failures", name), name, failure, whole, tuple(self.failures))
        return self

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
            measures=_measures(failures),
        )

    def all_measures(self) -> tuple[Measure, ...]:
        """The measures of the top level and of every service that is named."""
        scopes = [Scope(name, service.environment or "") for name, service in self.services.items()]
        return tuple(dict.fromkeys(measure for scope in (None, *scopes) for measure in self.rules(scope).measures))


_S = TypeVar("_S", bound=Section)


def _overlay(base: _S, over: _S) -> _S:
    return base.model_copy(update={key: getattr(over, key) for key in over.model_fields_set})


def _check_failure(path: Path, name: str, written: Failure, whole: Failure, others: tuple[str, ...]) -> None:
    """`whole` is what was written here, over what the top level says of the same mode."""
    if name not in FAILURES and whole.bad is None:
        meant = near_miss(name, (*FAILURES, *others))
        hint = f"did you mean {meant!r}?" if meant else f"the built-in ones are {', '.join(FAILURES)}."
        raise Mistake(path, f"unknown failure {name!r}; {hint} A mode of your own needs the key 'bad'")
    allowed = ("enabled", "cures", *_KEYS.get(name, _OWN_KEYS))
    if misplaced := written.model_fields_set.difference(allowed):
        key = min(misplaced)
        owner = next((mode for mode, keys in _KEYS.items() if key in keys), "a mode of your own")
        raise Mistake((*path, key), f"{key!r} belongs to {owner}; {name} takes {', '.join(allowed)}")

    used: list[tuple[Path, str]] = [
        ((part, key), key) for part in ("events", "bad") for key in getattr(whole, part) or ()
    ]
    for where, key in (*used, (("target",), whole.target or "")):
        if key.startswith("@") and key not in FIELDS[whole.signal]:
            other = next((signal for signal, fields in FIELDS.items() if key in fields), None)
            hint = f"it is one of {other}, so set 'signal: {other}'" if other else suggest(key, FIELDS[whole.signal])
            raise Mistake((*path, *where), f"{whole.signal} have no field {key!r}; {hint}")

    for index, cure in enumerate(whole.cures):
        if reason := _cannot_apply(cure, name, whole):
            raise Mistake((*path, "cures", index), reason)


def _cannot_apply(entry: CureEntry, name: str, failure: Failure) -> str | None:
    cure = entry.cure
    if is_absence(name) and cure.applied_by == "guard":
        others = ", ".join(cures_applied_by("supervisor", "person"))
        return f"{cure.name} is applied by the agent, which is silent; use {others}"
    built_in = [measure for measure in BUILT_IN if measure.failure == name]
    kinds = {measure.target_kind for measure in built_in} or {TARGET_KINDS.get(failure.target, "service")}
    if cure.needs_tool and "tool" not in kinds:
        hint = f"try {' or '.join(built_in[0].usual_cures)}" if built_in else f"set 'target: {names.TOOL}'"
        return f"{cure.name} needs a tool as its target, which {name} does not have; {hint}"
    return cure.unfit_for(entry.options.params(), name)


def _measures(failures: dict[str, Failure]) -> tuple[Measure, ...]:
    # A user's own mode is the more specific account of a fault, so it comes first.
    measures = [
        custom_measure(name, signal=own.signal, events=own.events, bad=own.bad, target=own.target, limit=own.limit)
        for name, own in failures.items()
        if name not in FAILURES and own.bad
    ]
    for name, mode in MODES.items():
        if name in failures and not is_absence(name):
            measures += mode.configured(vars(failures[name]))
    return tuple(measures)
