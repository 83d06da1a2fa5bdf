"""All that is suggested for a recording, as data."""

from dataclasses import dataclass

from reknit.backtest.recording import Progress, Recording
from reknit.backtest.replay import Replay
from reknit.backtest.report import WouldBeIncident
from reknit.backtest.reservations import assumed_cap
from reknit.config.model import Config
from reknit.suggest.code import suggested_code
from reknit.suggest.cures import SuggestedCure, suggested_cures
from reknit.suggest.limits import ENOUGH, SuggestedLimit, suggested_limits
from reknit.suggest.profile import ServiceProfile, Use, profiles
from reknit.supervisor.inventory.record import KnobValue


@dataclass(frozen=True, slots=True, kw_only=True)
class CalledName:
    """A model or a tool, by the exact name that a configuration must use."""

    name: str
    calls: int
    failed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceSuggestion:
    """What was seen of one service, and what is suggested for it."""

    name: str
    runs: int
    healthy_runs: int  # that did not fail, loop or overlap an incident
    guarded: bool
    models: list[CalledName]  # the most called first
    tools: list[CalledName]
    prompts: dict[str, list[str]]  # each with its versions
    knobs: dict[str, KnobValue | None]  # each with a value that it had
    incidents: list[WouldBeIncident]  # under the default configuration
    chronic_incidents: list[WouldBeIncident]  # that span nearly all its runs, and so make none unhealthy
    limits: dict[str, SuggestedLimit]
    assumed_cap: int | None  # the output cap for which budgets leave room, where the telemetry has none
    fixed: list[str]  # those of the limits that the file sets; the other thresholds are better learned
    cures: list[SuggestedCure]
    code: list[str]


def suggest(recording: Recording, progress: Progress = lambda done, total: None) -> list[ServiceSuggestion]:
    """A suggestion for each service, the busiest first.

    The recording is backtested first. Limits that were fitted to a fault's runs would hide that very fault.
    """
    incidents = Replay(recording, Config(), progress).run().incidents if recording.spans else []
    return [_for_service(profile) for profile in profiles(recording, incidents)]


def _for_service(profile: ServiceProfile) -> ServiceSuggestion:
    limits = suggested_limits(profile)
    inventory = profile.inventory
    # A fixed threshold holds for every run of a service, while a learned one is each run name's and each model's own.
    is_uniform = {"over_usd": True, "over_tokens": len(profile.models) == 1} if len(profile.run_names) == 1 else {}
    return ServiceSuggestion(
        name=profile.name,
        runs=profile.runs,
        healthy_runs=profile.healthy_runs,
        guarded=profile.guarded,
        models=_called(profile.models),
        tools=_called(profile.tools),
        prompts={prompt: sorted(inventory.versions(prompt)) for prompt in sorted(inventory.names("prompt"))},
        knobs={knob: inventory.knob_value(knob) for knob in sorted(inventory.names("knob"))},
        incidents=profile.incidents,
        chronic_incidents=profile.chronic_incidents,
        limits=limits,
        assumed_cap=assumed_cap(profile.name) if profile.has_assumed_caps else None,
        fixed=[key for key, limit in limits.items() if is_uniform.get(key) and limit.healthy >= ENOUGH],
        cures=suggested_cures(profile, limits),
        code=suggested_code(profile, limits),
    )


def _called(uses: dict[str, Use]) -> list[CalledName]:
    called = (CalledName(name=name, calls=use.calls, failed=use.failed) for name, use in uses.items())
    return sorted(called, key=lambda one: (-one.calls, one.name))
