"""What a ScaledObject's trigger asks for, read from its metadata."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final

from reknit.config.mistakes import suggest
from reknit.config.model import Config
from reknit.config.units import seconds
from reknit.evidence.attributes import label
from reknit.measures.definitions import Measure, live
from reknit.measures.modes import is_waste
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope

RUNS_UNDER_WAY: Final = "runs_under_way"
RUN_RATE: Final = "runs_per_second"

_KEYS: Final = ("service", "environment", "measure", "of", "targetValue", "window", "scaleToZero", "token")
_KEDAS_KEYS: Final = ("scalerAddress", "enableTLS", "unsafeSsl", "timeout")  # it passes these on too
_LEAST_TARGET = 0.001
_MOST_TARGET = 1e9  # Kubernetes keeps thousandths
_SHORTEST = 60.0
_LONGEST = 3600.0


def _every(kind: str) -> Measure:
    event = live(Test(names.KIND, "=", kind))
    return Measure(failure=kind, target_kind="service", target_key=None, event=event, limit=1.0, noun="")


RUNS: Final = _every(names.RUN)
RATES: Final = {
    RUN_RATE: RUNS,
    "model_calls_per_second": _every(names.MODEL_CALL),
    "tool_calls_per_second": _every(names.TOOL_CALL),
}


class BadTrigger(Exception):
    """The message says what to change in the ScaledObject."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Trigger:
    """What a service's workers are scaled on."""

    scope: Scope
    measure: str
    modes: tuple[Measure, ...]  # if the measure is a failure mode: those whose bad events are counted
    of: str
    target: float  # what one worker should carry
    window: float
    scale_to_zero: bool


def read_trigger(metadata: Mapping[str, str], config: Config) -> Trigger:
    """A trigger from its metadata, or `BadTrigger`."""
    unknown = metadata.keys() - {*_KEYS, *_KEDAS_KEYS}
    if unknown:
        key = min(unknown)
        raise BadTrigger(f"The trigger has the unknown key {label(key)!r}; {suggest(label(key), _KEYS)}")
    if not metadata.get("service"):
        raise BadTrigger("The trigger needs the key 'service': the name that the workers give to reknit.init().")
    scope = Scope(label(metadata["service"]), label(metadata.get("environment") or names.DEFAULT_ENVIRONMENT))
    measure = label(metadata.get("measure") or RUNS_UNDER_WAY)
    of = label(metadata.get("of", ""))
    is_load = measure == RUNS_UNDER_WAY or measure in RATES
    if is_load and of:
        raise BadTrigger(f"'of' names the target of a failure mode, and {measure} is of the whole service.")
    to_zero = metadata.get("scaleToZero", "false").lower()
    if to_zero not in ("true", "false"):
        raise BadTrigger('scaleToZero is "true" or "false".')
    return Trigger(
        scope=scope,
        measure=measure,
        modes=() if is_load else _modes(measure, of, config.rules(scope).measures),
        of=of,
        target=_target(metadata.get("targetValue", "")),
        window=_window(metadata.get("window", "2m")),
        scale_to_zero=to_zero == "true",
    )


def _modes(failure: str, of: str, measures: tuple[Measure, ...]) -> tuple[Measure, ...]:
    if is_waste(failure):
        raise BadTrigger(f"Workers are never scaled on {failure}: more of them would only spend more.")
    modes = tuple(one for one in measures if one.failure == failure)
    if not modes:
        known = dict.fromkeys((RUNS_UNDER_WAY, *RATES, *(one.failure for one in measures if not one.is_waste)))
        raise BadTrigger(f"The trigger has the unknown measure {failure!r}; {suggest(failure, known)}")
    for mode in modes:
        if mode.size and mode.threshold is None:  # a learned one moves with the very load that it would measure
            raise BadTrigger(f"To scale on {failure}, set failures.{failure}.{mode.size.setting} in reknit.yaml.")
        if of and not mode.target_key:
            raise BadTrigger(f"{failure} has no target, so leave out 'of'.")
    return modes if of else tuple(replace(mode, target_key=None) for mode in modes)


def _target(text: str) -> float:
    try:
        target = float(text)
        if _LEAST_TARGET <= target <= _MOST_TARGET:
            return target
    except ValueError:
        pass
    raise BadTrigger(f"The trigger needs 'targetValue': what one worker should carry, from {_LEAST_TARGET} up.")


def _window(text: str) -> float:
    try:
        window = seconds(label(text))
        if _SHORTEST <= window <= _LONGEST:
            return window
    except ValueError:
        pass
    raise BadTrigger("The trigger's window is a duration from 1m to 1h, such as 90s or 5m.")
