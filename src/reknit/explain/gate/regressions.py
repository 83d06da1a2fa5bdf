"""`--against`: whether a scan is worse than a baseline by more than chance."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from reknit.common.figures import counted, dollars, number, percent
from reknit.explain.gate.metrics import FAULTS, CheckResult, GateCheck, GatedRun, Tally
from reknit.explain.gate.permutation import as_ranks, can_tell, chance_of_sum

FALSE_ALARMS: Final = 0.02  # the most often that a gate is to stop runs which are just like the baseline's
_SMALLEST_RISE: Final = 0.05  # of the baseline's figure; with many runs, even a trifle is beyond chance
_LEVEL: Final = FALSE_ALARMS / 10  # for each test: five of faults, two each of cost and tokens, and one of unknowns
_FEWEST_SESSIONS: Final = 7  # on each side; with fewer, nothing could be told, so runs stand in as the units


@dataclass(slots=True)
class _Side:
    """One figure over the runs of one side."""

    values: list[float] = field(default_factory=list)  # of each unit where it is known
    unknown: list[float] = field(default_factory=list)  # the share of each unit's events for which it is not
    total: float = 0.0
    known: int = 0  # events

    def add_unit(self, total: float, known: int, unknown: int) -> None:
        self.total += total
        self.known += known
        if known:
            self.values.append(total / known)
        if known + unknown:
            self.unknown.append(unknown / (known + unknown))

    @property
    def mean(self) -> float | None:
        return self.total / self.known if self.known else None


_Units = list[list[GatedRun]]


def compare(runs: Sequence[GatedRun], baseline: Sequence[GatedRun]) -> Iterator[GateCheck]:
    """A check of each fault's share, and of a run's cost and tokens. A session's runs count as one unit."""
    by_session = all(len(_units(side, by_session=True)) >= _FEWEST_SESSIONS for side in (runs, baseline))
    now = _units(runs, by_session=by_session)
    before = _units(baseline, by_session=by_session)
    for name, metric in FAULTS.items():
        sides = _faults(now, metric.of), _faults(before, metric.of)
        yield _check(name, *sides, partial(_worded, percent, f"of {metric.noun}"), is_amount=False)
    yield _check("cost", _amounts(now, _cost), _amounts(before, _cost), partial(_worded, dollars, "a run"))
    yield _check("tokens", _amounts(now, _tokens), _amounts(before, _tokens), partial(_worded, number, "tokens a run"))


def _units(runs: Sequence[GatedRun], *, by_session: bool) -> _Units:
    units: dict[object, list[GatedRun]] = {}
    for index, run in enumerate(runs):
        if run.is_counted:
            units.setdefault(run.session if by_session and run.session else index, []).append(run)
    return list(units.values())


def _faults(units: _Units, tally_of: Callable[[GatedRun], Tally]) -> _Side:
    side = _Side()
    for unit in units:
        events, bad, unknown = map(sum, zip(*map(tally_of, unit), strict=True))
        side.add_unit(bad, events - unknown, unknown)
    return side


def _amounts(units: _Units, amount_of: Callable[[GatedRun], float | None]) -> _Side:
    side = _Side()
    for unit in units:
        amounts = [amount_of(run) for run in unit if run.has_calls]
        known = [amount for amount in amounts if amount is not None]
        side.add_unit(sum(known), len(known), len(amounts) - len(known))
    return side


def _cost(run: GatedRun) -> float | None:
    return run.cost_usd


def _tokens(run: GatedRun) -> float | None:
    tokens = run.input_tokens + run.output_tokens
    return tokens if tokens or (run.model_calls == run.faults.failed_model_calls and run.cost_usd is not None) else None


def _worded(shown: Callable[[float], str], noun: str, now: float, before: float) -> str:
    return f"{shown(now)} {noun}, against {shown(before)} in the baseline"


def _check(
    name: str, now: _Side, before: _Side, in_words: Callable[[float, float], str], *, is_amount: bool = True
) -> GateCheck:
    def found(result: CheckResult, detail: str, chance: float | None = None) -> GateCheck:
        figures = {"value": now.mean, "baseline": before.mean, "p_value": chance}
        return GateCheck(name=name, kind="regression", result=result, detail=detail, **figures)

    if before.mean is None and not now.total:
        return found("skipped", "Not compared, since the baseline does not show it.")
    if before.mean is None:
        return found("unknown", "These runs show it and the baseline does not, so they cannot be compared.")
    if now.mean is None:
        return found("unknown", "The baseline shows it, and these runs do not.")
    figures = in_words(now.mean, before.mean)
    has_risen = now.mean > before.mean * (1 + _SMALLEST_RISE)
    chance = _chance(now, before, is_amount=is_amount) if has_risen else None
    if chance is not None and chance <= _LEVEL:
        return found("failed", f"{figures}, which is beyond chance (p = {chance:.2g}).", chance)
    if _is_less_known(now, before):
        return found("unknown", f"{figures}, but more of it is unknown than there.", chance)
    if has_risen and not can_tell(len(now.values), len(before.values), _LEVEL):
        sizes = f"{counted(len(now.values), 'run')} against {number(len(before.values))}"
        return found("unknown", f"{figures}; {sizes} are too few to tell that from chance.", chance)
    return found("passed", f"{figures}{', which may be chance' if has_risen else ''}.", chance)


def _chance(now: _Side, before: _Side, *, is_amount: bool) -> float:
    """An amount is tested twice: its mean shows a few runs that grew much, and its ranks all that grew a little."""
    chance = chance_of_sum(now.values, before.values, _LEVEL)
    if is_amount and chance > _LEVEL:
        return min(chance, chance_of_sum(*as_ranks(now.values, before.values), _LEVEL))
    return chance


def _is_less_known(now: _Side, before: _Side) -> bool:
    """Where the baseline is wholly known, nothing says that what is unknown now is like the rest."""
    if not any(now.unknown):
        return False
    return not any(before.unknown) or chance_of_sum(now.unknown, before.unknown, _LEVEL / 7) <= _LEVEL / 7
