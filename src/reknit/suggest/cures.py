"""The cures that a service's own telemetry gives something to act on."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from reknit.formats.prices import listed_price
from reknit.measures.modes import MODES, cost_spike
from reknit.suggest.limits import SuggestedLimit
from reknit.suggest.profile import ServiceProfile, Use
from reknit.suggest.text import figure, fits_as_key, scalar

_MOST_SWITCHED: Final = 5  # models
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
    for_any_mode = dict(_entries(profile, limits))
    switch = dict(_switch(spare_models(profile)))
    cheaper_switch = dict(_switch(spare_models(profile, cheaper=True)))
    found = []
    for name, mode in MODES.items():
        entries = for_any_mode | (cheaper_switch if mode is cost_spike.MODE else switch)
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
    keys = {"max_steps": "budget.steps", "max_usd": "max_usd"}
    options = ", ".join(f"{option}: {figure(limits[key].value)}" for option, key in keys.items() if key in limits)
    yield "limit_runs", f"{{limit_runs: {{{options}}}}}" if options else "limit_runs"
    inventory = profile.inventory
    if any(len(inventory.versions(prompt)) > 1 for prompt in inventory.names("prompt")):
        yield "roll_back_prompt", "roll_back_prompt"
    if profile.has_plans:
        yield "require_approval", "require_approval"


def _switch(spares: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    if spares:
        pairs = ", ".join(f"{scalar(model)}: {scalar(spare)}" for model, spare in spares.items())
        yield "switch_model", f"{{switch_model: {{models: {{{pairs}}}}}}}"


def spare_models(profile: ServiceProfile, *, cheaper: bool = False) -> dict[str, str]:
    """For each model, the most used other one that has answered at the same provider, and so with the same key."""
    by_calls = sorted(profile.models.items(), key=lambda item: (-item[1].calls, item[0]))
    usable = [(name, use) for name, use in by_calls if use.answers and name != _UNKNOWN and fits_as_key(name)]
    spares = {}
    for model, use in usable[:_MOST_SWITCHED]:
        others = (name for name, other in usable if _can_replace(model, use, name, other))
        if cheaper:
            others = (name for name in others if _is_cheaper(name, model, use.provider))
        if spare := next(others, None):
            spares[model] = spare
    return spares


def _is_cheaper(spare: str, model: str, provider: str | None) -> bool:
    new = listed_price(spare, provider)
    old = listed_price(model, provider)
    return new is not None and old is not None and new.input < old.input and new.output < old.output


def names_a_release(model: str) -> bool:
    """Whether the name ends in a date or in `latest`."""
    return _RELEASE.search(model) is not None


def _can_replace(model: str, use: Use, other_model: str, other: Use) -> bool:
    """Where the spans name no provider, only a name of the same family shows that it is the same one."""
    if _RELEASE.sub("", model) == _RELEASE.sub("", other_model) or use.provider != other.provider:
        return False
    return use.provider is not None or model.partition("-")[0] == other_model.partition("-")[0]
