"""Decide: the one place where an action is permitted. It is deterministic, and reads no telemetry text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final

from pydantic import ValidationError

from reknit.config.cures import Cure
from reknit.config.model import Rules
from reknit.store.incidents import AppliedCure, CureSpec, Incident
from reknit.supervisor.detection.aggregator import prompt_versions
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.detector import Alarm
from reknit.supervisor.outbox.deliveries import DeliveryError, check_callable

OUTSIDE: Final = ("call_webhook", "call_python")  # run by the supervisor; every other cure is a lease for the guards
MAX_ATTEMPTS: Final = 2
HOUR: Final = 3600.0

# Why a treatment ended
LIFTED: Final = "lifted"
RAN_OUT: Final = "ran out"
REVERTED: Final = "reverted"  # it is not tried again for an hour
CAPPED: Final = "reached the policy's cap"  # nor this, in the same incident


class Refused(Exception):
    """The reason that an action cannot be taken, in words for the person who is told."""


@dataclass(frozen=True, slots=True)
class Decision:
    remedy: CureSpec | None
    live: bool  # with a remedy: apply it, rather than propose it
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Situation:
    """What the policy knows of one service."""

    rules: Rules
    baseline: Baseline
    incidents: Sequence[Incident]  # the open ones, and those of the last hour
    paused_by: str | None
    now: float

    def treatments(self) -> Iterator[tuple[Incident, AppliedCure]]:
        return ((incident, treatment) for incident in self.incidents for treatment in incident.treatments)


def decide(incident: Incident, alarm: Alarm, situation: Situation, *, only: str | None = None) -> Decision:
    """The first listed cure that is permitted, or else the first that would be if it were live."""
    policy = situation.rules.policy
    failure = situation.rules.failures[incident.failure]
    if incident.taken_by:
        return Decision(None, False, f"{incident.taken_by} has taken over")
    if incident.relapses > policy.max_relapses:
        return Decision(None, False, f"the fault has come back {incident.relapses} times")
    if sum(treatment.by == "reknit" for treatment in incident.treatments) - incident.relapses >= MAX_ATTEMPTS:
        return Decision(None, False, f"{MAX_ATTEMPTS} cures have been tried")
    cures = failure.cures
    if not cures and policy.mode == "dry-run":
        cures = tuple(_usual(alarm.measure.usual_cures))
    proposal = None
    reasons = []
    live_refused = False
    for cure in cures:
        if cure.name == "page":
            reasons.append("the policy says to page")
            break
        if only not in (None, cure.name):
            continue
        try:
            remedy = fill_in(cure, incident, alarm, situation.baseline)
            check_safe(remedy, incident, situation)
            _check_not_cooling(remedy, incident, situation)
            _check_confident(incident, situation)
            if (cure.options.mode or policy.mode) == "live":
                _check_not_paused(situation)
                used = _check_budget(situation)
                why = (
                    f"{cure.name} is listed and live; this is cure {used + 1} of {policy.max_cures_per_hour} this hour"
                )
                return Decision(remedy, True, why)
            proposal = proposal or remedy
        except Refused as refusal:
            reasons.append(str(refusal))
            live_refused |= (cure.options.mode or policy.mode) == "live"
    if proposal and not live_refused:
        needs = "the policy is a dry run" if failure.cures else "the policy is a dry run and lists no cure"
        return Decision(proposal, False, "; ".join([*dict.fromkeys(reasons), needs]))
    unlisted = f"{only} is not listed" if only else "no cure is listed"
    return Decision(None, False, "; ".join(dict.fromkeys(reasons)) or f"{unlisted} for {incident.failure}")


def fill_in(cure: Cure, incident: Incident, alarm: Alarm, baseline: Baseline) -> CureSpec:
    """Work out the options that the configuration left open."""
    params = cure.options.params()
    match cure.name:
        case "page":
            raise Refused("page is no cure to apply")
        case "break_circuit" if incident.target_kind != "tool":
            raise Refused(f"break_circuit needs a tool, and this incident's target is a {incident.target_kind}")
        case "switch_model" if incident.target_kind == "model" and incident.target not in params["models"]:
            raise Refused(f"switch_model names no replacement for {incident.target}")
        case "trim_context" if params["max_tokens"] is None:
            if incident.failure != "context_overload" or incident.threshold is None:
                raise Refused("trim_context needs max_tokens, since no size is known to be too large")
            params["max_tokens"] = int(0.8 * incident.threshold)  # a guard's count of tokens is an estimate
        case "limit_runs" if incident.failure == "cost_spike" and not any(params.values()):
            if incident.threshold is None:
                raise Refused("limit_runs needs max_usd or max_steps")
            params["max_usd"] = incident.threshold
        case "roll_back_prompt" if not params["prompts"]:
            in_use = Counter(pair for run in alarm.bad_runs or alarm.runs for pair in prompt_versions(run))
            current = {name: version for (name, version), _ in reversed(in_use.most_common())}
            healthy = {name: baseline.last_healthy_version(name, version) for name, version in current.items()}
            # A prompt whose version in use has itself measured healthy is suspected last.
            changed = {name for name, version in current.items() if not baseline.is_healthy_version(name, version)}
            params["prompts"] = {
                name: version for name, version in healthy.items() if version and (name in changed or not changed)
            }
            if not params["prompts"]:
                raise Refused("roll_back_prompt finds no other prompt version that measured healthy")
    return CureSpec(cure=cure.name, params=params, seconds=cure.options.seconds)


def check_safe(remedy: CureSpec, incident: Incident, situation: Situation) -> None:
    """What holds for an operator's cure too."""
    if incident.target_kind == "tool" and incident.target in situation.rules.protect:
        raise Refused(f"the tool {incident.target} is protected")
    try:
        check_callable(remedy.cure, remedy.params)
    except DeliveryError as error:
        raise Refused(f"{remedy.cure} cannot run: {error}") from error
    wanted = _touches(remedy, incident)
    needed = _relies_on(remedy, incident)
    for other, treatment in situation.treatments():
        held = _touches(treatment, other)
        shared = (wanted | needed) & held or wanted & _relies_on(treatment, other)
        if treatment.ended_at is None and shared:
            raise Refused(f"{treatment.cure} (incident {other.id}) already holds {min(shared)}")


def is_live(remedy: CureSpec, incident: Incident, situation: Situation) -> bool:
    """The configuration may have changed since a cure was first permitted."""
    rules = situation.rules
    listed = (cure for cure in rules.failures[incident.failure].cures if cure.name == remedy.cure)
    return any((cure.options.mode or rules.policy.mode) == "live" for cure in listed)


def check_still_permitted(remedy: CureSpec, incident: Incident, situation: Situation) -> None:
    if not is_live(remedy, incident, situation):
        raise Refused(f"{remedy.cure} is no longer listed and live")
    check_safe(remedy, incident, situation)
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
    used = sum(one.charged and one.started_at > situation.now - HOUR for _, one in situation.treatments())
    if used >= allowed:
        raise Refused(f"the budget of {allowed} cures an hour is used up")
    return used


def _check_not_cooling(remedy: CureSpec, incident: Incident, situation: Situation) -> None:
    for other, treatment in situation.treatments():
        if treatment.ended_because == CAPPED and other.id == incident.id and treatment.cure == remedy.cure:
            raise Refused(f"{remedy.cure} {CAPPED}")
        recent = treatment.ended_because == REVERTED and (treatment.ended_at or 0) > situation.now - HOUR
        same = (treatment.cure, treatment.params) == (remedy.cure, remedy.params)
        if recent and same and _touches(remedy, incident) & _touches(treatment, other):
            raise Refused(f"{remedy.cure} was reverted within the last hour")


def _touches(cure: CureSpec | AppliedCure, incident: Incident) -> set[str]:
    """What a cure changes. No two cures in force share any of it."""
    match cure.cure:
        case "switch_model":
            return {f"the model {model}" for model in _switches(cure, incident)}
        case "set_knob":
            return {f"the knob {name}" for name in cure.params["values"]}
        case "roll_back_prompt":
            return {f"the prompt {name}" for name in cure.params["prompts"]}
        case "call_webhook" | "call_python":
            return {f"the action {cure.params.get('url') or cure.params.get('handler')} for {incident.target}"}
    return {f"{cure.cure} on {incident.target or incident.service}"}


def _relies_on(cure: CureSpec | AppliedCure, incident: Incident) -> set[str]:
    """Two cures may share a backup model, but neither may switch away from it."""
    return {f"the model {model}" for model in _switches(cure, incident).values()}


def _switches(cure: CureSpec | AppliedCure, incident: Incident) -> dict[str, str]:
    models = cure.params["models"] if cure.cure == "switch_model" else {}
    return {
        asked: sent for asked, sent in models.items() if incident.target_kind != "model" or asked == incident.target
    }


def _usual(names: Sequence[str]) -> Iterator[Cure]:
    """Those of a mode's usual cures that need no options."""
    for name in names:
        try:
            yield Cure.model_validate(name)
        except ValidationError:
            continue
