"""Decide: the one place where an action is permitted. It is deterministic, and reads no telemetry text."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

from pydantic import ValidationError

from reknit.config.cures import CureEntry
from reknit.config.model import Rules
from reknit.cures import CureRefused
from reknit.store.incidents import AppliedCure, CureSpec, Incident
from reknit.supervisor.detection.aggregator import prompt_versions
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.errors import Refused
from reknit.supervisor.outbox.deliveries import DeliveryError, check_ready

MAX_ATTEMPTS: Final = 2
HOUR: Final = 3600.0

# Why a cure ended
LIFTED: Final = "lifted"
RAN_OUT: Final = "ran out"
REVERTED: Final = "reverted"  # it is not tried again for an hour
CAPPED: Final = "reached the policy's cap"  # nor this, in the same incident


@dataclass(frozen=True, slots=True)
class Decision:
    """What the policy says to do, and why."""

    spec: CureSpec | None
    live: bool  # with a spec: apply it, rather than propose it
    reason: str
    passed_over: tuple[str, ...] = ()  # with a proposal: why other cures could not be offered


@dataclass(frozen=True, slots=True, kw_only=True)
class Situation:
    """What the policy knows of one service."""

    rules: Rules
    baseline: Baseline
    incidents: Sequence[Incident]  # the open ones, and those of the last hour
    paused_by: str | None
    guard_cures: Collection[str]  # those that the service's guards can apply; none if it has no guard
    guard_providers: Collection[str] | None = None  # those that they declare; None until one has been heard from
    now: float

    def applied_cures(self) -> Iterator[tuple[Incident, AppliedCure]]:
        """Every cure of those incidents, in force or ended, with its incident."""
        return ((incident, applied) for incident in self.incidents for applied in incident.treatments)


def decide(incident: Incident, alarm: Alarm, situation: Situation, *, only: str | None = None) -> Decision:
    """The first listed cure that is permitted, or else the first that would be if it were live."""
    policy = situation.rules.policy
    failure = situation.rules.failures[incident.failure]
    if incident.taken_by:
        return Decision(None, False, f"{incident.taken_by} has taken over")
    if incident.relapses > policy.max_relapses:
        return Decision(None, False, f"the fault has come back {incident.relapses} times")
    attempts = sum(applied.by == "reknit" for applied in incident.treatments) - incident.relapses
    if attempts >= MAX_ATTEMPTS:
        return Decision(None, False, f"{MAX_ATTEMPTS} cures have been tried")
    cures = failure.cures
    if not cures and policy.mode == "dry-run":
        cures = tuple(_usual(alarm.measure.usual_cures))
    proposal = None
    reasons = []
    live_refused = False
    for entry in cures:
        if entry.cure.applied_by == "person":
            reasons.append(f"the policy says to {entry.name}")
            break
        if only not in (None, entry.name):
            continue
        live = (entry.options.mode or policy.mode) == "live"
        try:
            spec = fill_in(entry, incident, alarm, situation.baseline)
            check_safe(spec, incident, situation)
            _check_not_cooling(spec, incident, situation)
            _check_confident(incident, situation)
            if live:
                _check_not_paused(situation)
                used = _check_budget(situation)
                why = (
                    f"{entry.name} is listed and live; this is cure {used + 1} of {policy.max_cures_per_hour} this hour"
                )
                return Decision(spec, True, why)
            proposal = proposal or spec
        except Refused as refusal:
            reasons.append(str(refusal))
            live_refused |= live
    if proposal and not live_refused:
        needs = "the policy is a dry run" if failure.cures else "the policy is a dry run and lists no cure"
        return Decision(proposal, False, needs, tuple(dict.fromkeys(reasons)))
    unlisted = f"{only} is not listed" if only else "no cure is listed"
    return Decision(None, False, "; ".join(dict.fromkeys(reasons)) or f"{unlisted} for {incident.failure}")


def awaits_permission(incident: Incident, alarm: Alarm, situation: Situation) -> bool:
    """Whether a cure will be applied once a pause ends and the hourly budget has room."""
    uncharged = [
        replace(other, treatments=tuple(replace(applied, charged=False) for applied in other.treatments))
        for other in situation.incidents
    ]
    return decide(incident, alarm, replace(situation, paused_by=None, incidents=uncharged)).live


@dataclass(frozen=True, slots=True)
class _PromptHistory:
    """A service's prompt versions, as a cure asks about them."""

    alarm: Alarm
    baseline: Baseline

    def versions_in_use(self) -> dict[str, str]:
        runs = self.alarm.bad_runs or self.alarm.runs
        in_use = Counter(pair for run in runs for pair in prompt_versions(run))
        # The commonest comes last, and so is the one that stays.
        return {name: version for (name, version), _ in reversed(in_use.most_common())}

    def is_healthy_version(self, name: str, version: str) -> bool:
        return self.baseline.is_healthy_version(name, version)

    def last_healthy_version(self, name: str, version: str) -> str | None:
        return self.baseline.last_healthy_version(name, version)


def fill_in(entry: CureEntry, incident: Incident, alarm: Alarm, baseline: Baseline) -> CureSpec:
    """Work out the options that the configuration left open."""
    try:
        params = entry.cure.fill_in(entry.options.params(), incident, _PromptHistory(alarm, baseline))
    except CureRefused as refusal:
        raise Refused(str(refusal)) from refusal
    return CureSpec(cure=entry.name, params=params, seconds=entry.options.seconds)


def check_safe(spec: CureSpec, incident: Incident, situation: Situation) -> None:
    """Raise Refused if the target is protected, or the cure cannot run or conflicts. This binds operators too."""
    if incident.target_kind == "tool" and incident.target in situation.rules.protect:
        raise Refused(f"the tool {incident.target} is protected")
    if spec.kind.applied_by == "guard" and spec.cure not in situation.guard_cures:
        why = "none of its guards can apply that" if situation.guard_cures else "no guard of it has been heard from"
        raise Refused(f"{spec.cure} needs a guard in {incident.service}, and {why}")
    provider = spec.kind.provider_named(spec.params)
    if provider is not None and situation.guard_providers is not None and provider not in situation.guard_providers:
        raise Refused(f"{spec.cure} names the provider {provider}, which no guard of {incident.service} declares")
    try:
        check_ready(spec)
    except DeliveryError as error:
        raise Refused(f"{spec.cure} cannot run: {error}") from error
    wanted = _touches(spec, incident)
    needed = spec.kind.relies_on(spec.params, incident)
    for other, applied in situation.applied_cures():
        held = _touches(applied, other)
        shared = (wanted | needed) & held
        if not shared:
            shared = wanted & applied.kind.relies_on(applied.params, other)
        if applied.ended_at is None and shared:
            raise Refused(f"{applied.cure} (incident {other.id}) already holds {min(shared)}")


def is_live(spec: CureSpec, incident: Incident, situation: Situation) -> bool:
    """Whether a cure is still listed and live. The configuration may have changed since it was first permitted."""
    rules = situation.rules
    listed = (cure for cure in rules.failures[incident.failure].cures if cure.name == spec.cure)
    return any((cure.options.mode or rules.policy.mode) == "live" for cure in listed)


def check_still_permitted(spec: CureSpec, incident: Incident, situation: Situation) -> None:
    """Raise Refused unless a cure may go back in force after a relapse."""
    if not is_live(spec, incident, situation):
        raise Refused(f"{spec.cure} is no longer listed and live")
    check_safe(spec, incident, situation)
    _check_not_paused(situation)


def _check_not_paused(situation: Situation) -> None:
    if situation.paused_by:
        raise Refused(f"{situation.paused_by} paused all new action")


def _check_confident(incident: Incident, situation: Situation) -> None:
    needed = situation.rules.policy.min_confidence
    if incident.confidence < needed:
        raise Refused(f"confidence is under the policy's {needed:g}")


def _check_budget(situation: Situation) -> int:
    allowed = situation.rules.policy.max_cures_per_hour
    used = sum(one.charged and one.started_at > situation.now - HOUR for _, one in situation.applied_cures())
    if used >= allowed:
        raise Refused(f"the budget of {allowed} cures an hour is used up")
    return used


def _check_not_cooling(spec: CureSpec, incident: Incident, situation: Situation) -> None:
    for other, applied in situation.applied_cures():
        if applied.ended_because == CAPPED and other.id == incident.id and applied.cure == spec.cure:
            raise Refused(f"{spec.cure} {CAPPED}")
        recent = applied.ended_because == REVERTED and (applied.ended_at or 0) > situation.now - HOUR
        same = (applied.cure, applied.params) == (spec.cure, spec.params)
        if recent and same and _touches(spec, incident) & _touches(applied, other):
            raise Refused(f"{spec.cure} was reverted within the last hour")


def _touches(cure: CureSpec | AppliedCure, incident: Incident) -> set[str]:
    return cure.kind.touches(cure.params, incident)


def _usual(names: Sequence[str]) -> Iterator[CureEntry]:
    """Those of a mode's usual cures that need no options."""
    for name in names:
        try:
            yield CureEntry.model_validate(name)
        except ValidationError:
            continue
