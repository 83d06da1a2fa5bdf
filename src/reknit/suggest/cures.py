"""The cures that a service's own telemetry gives something to act on."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from reknit.measures.modes import MODES
from reknit.suggest.limits import SuggestedLimit
from reknit.suggest.profile import ServiceProfile, Use
from reknit.suggest.text import figure, fits_as_key, scalar

_MOST_SWITCHED: Final = 10  # models
_UNKNOWN: Final = "unknown"  # a call's model, where its span names none
_RELEASE: Final = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8}|latest)$")  # two releases of one model fail together


@dataclass(frozen=True, slots=True, kw_only=True)
class SuggestedCure:
    """A cure for one failure mode."""

    failure: str
    cure: str
    entry: str  # as a list of cures has it
    can_apply: bool  # or else it waits for the guard


def suggested_cures(profile: ServiceProfile, limits: Mapping[str, SuggestedLimit]) -> list[SuggestedCure]:
    """Each mode's usual cures, but for those that would have nothing to act on, or whose options nobody can guess."""
    entries = dict(_entries(profile, limits))
    found = []
    for name, mode in MODES.items():
        measures = [measure for measure in mode.measures if _is_measured(measure.target_kind, profile)]
        for cure in dict.fromkeys(cure for measure in measures for cure in measure.usual_cures):
            if cure in entries:
                can_apply = profile.marks_tools if cure == "break_circuit" else profile.guarded
                found.append(SuggestedCure(failure=name, cure=cure, entry=entries[cure], can_apply=can_apply))
    return found


def _is_measured(target_kind: str, profile: ServiceProfile) -> bool:
    has = {"tool": bool(profile.tools), "model": bool(profile.models), "score": profile.has_scores}
    return has.get(target_kind, True)


def _entries(profile: ServiceProfile, limits: Mapping[str, SuggestedLimit]) -> Iterator[tuple[str, str]]:
    if profile.tools:
        yield "break_circuit", "break_circuit"
    if any(use.answers for use in profile.models.values()):
        yield "trim_context", "trim_context"
    if spares := spare_models(profile):
        pairs = ", ".join(f"{scalar(model)}: {scalar(spare)}" for model, spare in spares.items())
        yield "switch_model", f"{{switch_model: {{models: {{{pairs}}}}}}}"
    keys = {"max_steps": "budget.steps", "max_usd": "budget.usd"}
    options = ", ".join(f"{option}: {figure(limits[key].value)}" for option, key in keys.items() if key in limits)
    yield "limit_runs", f"{{limit_runs: {{{options}}}}}" if options else "limit_runs"
    inventory = profile.inventory
    if any(len(inventory.versions(prompt)) > 1 for prompt in inventory.names("prompt")):
        yield "roll_back_prompt", "roll_back_prompt"
    if profile.has_plans:
        yield "require_approval", "require_approval"


def spare_models(profile: ServiceProfile) -> dict[str, str]:
    """For each model, the most used other one that has answered at the same provider, and so with the same key."""
    by_calls = sorted(profile.models.items(), key=lambda item: (-item[1].calls, item[0]))
    usable = [(name, use) for name, use in by_calls if use.answers and name != _UNKNOWN and fits_as_key(name)]
    spares = {}
    for model, use in usable[:_MOST_SWITCHED]:
        others = (name for name, other in usable if _can_replace(model, use, name, other))
        if spare := next(others, None):
            spares[model] = spare
    return spares


def _can_replace(model: str, use: Use, other_model: str, other: Use) -> bool:
    """Where the spans name no provider, only a name of the same family shows that it is the same one."""
    if _RELEASE.sub("", model) == _RELEASE.sub("", other_model) or use.provider != other.provider:
        return False
    return use.provider is not None or model.partition("-")[0] == other_model.partition("-")[0]
