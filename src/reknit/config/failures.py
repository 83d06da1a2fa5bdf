"""The entries of `failures`: their keys, the checks on them, and the measures that they define."""

from typing import TYPE_CHECKING, Final, Literal

from pydantic import Field, create_model

from reknit.config.cures import CureEntry
from reknit.config.mistakes import Mistake, Path, near_miss, suggest
from reknit.config.modes import TARGET_KINDS, Conditions, custom_measure
from reknit.config.section import Section, fields_for
from reknit.config.units import Duration
from reknit.cures import cures_applied_by
from reknit.measures.definitions import Measure
from reknit.measures.failure_mode import FailureMode
from reknit.measures.modes import BUILT_IN, FAILURES, MODES, is_absence
from reknit.measures.predicates import FIELDS
from reknit.protocol import names


def _keys_of(mode: FailureMode) -> tuple[str, ...]:
    """The keys that a mode takes, besides `enabled` and `cures`."""
    bound = "after" if is_absence(mode.name) else "limit"
    return (bound, *(option.name for option in mode.options))


_KEYS: Final = {name: _keys_of(mode) for name, mode in MODES.items()}
_OWN_KEYS: Final = ("limit", "signal", "events", "bad", "target")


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


def check_failure(path: Path, name: str, written: Failure, whole: Failure, others: tuple[str, ...]) -> None:
    """Raise a Mistake if a mode's entry makes no sense.

    `whole` is what was written here, over what the top level says of the same mode.
    """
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


def measures_of(failures: dict[str, Failure]) -> tuple[Measure, ...]:
    """The measures of these modes, with causes before symptoms."""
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
