"""`--fail-on`: fixed limits on a scan's faults and cost."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Final

from reknit.common.figures import counted, dollars, number, percent
from reknit.config.mistakes import suggest
from reknit.explain.gate.metrics import FAULTS, CheckResult, GateCheck, GatedRun, Tally

_COSTS: Final = ("cost", "run_cost")  # of all the runs together, and of any one
_OF_TOOLS: Final = ("tool_errors", "loops")
_OTHER_NAMES: Final = {"errors": ("tool_errors", "model_errors", "run_failures"), "runaway_loop": ("loops",)}
_WRITTEN: Final = re.compile(r"(?P<name>[a-z_-]+)\s*(?:[=:>]\s*(?P<limit>.*))?", re.DOTALL)
_NUMBER: Final = re.compile(r"(?P<dollar>\$?)(?P<number>[0-9]{1,12}(?:\.[0-9]{1,12})?|\.[0-9]{1,12})\s*(?P<percent>%?)")
_BETWEEN: Final = re.compile(r",(?=\s*[A-Za-z])")  # not the comma of 0,5


@dataclass(frozen=True, slots=True)
class GateLimit:
    """The most that passes: a count, a share, or dollars."""

    name: str
    most: Fraction
    is_share: bool = False


def parse_limits(options: Iterable[str]) -> list[GateLimit]:
    """The limits in values such as `errors=5%,loops` and `cost=2.50`. Raises ValueError, which says how to mend it."""
    return [limit for option in options for written in _BETWEEN.split(option) for limit in _parse(written.strip())]


def _parse(written: str) -> Iterator[GateLimit]:
    found = _WRITTEN.fullmatch(written.lower())
    if not found:
        raise ValueError(f"{written!r} is no limit; write NAME or NAME=LIMIT, such as loops or errors=5%")
    name = found["name"].replace("-", "_")
    if name in _COSTS:
        yield GateLimit(name, _dollars(name, found["limit"]))
    elif name in FAULTS or name in _OTHER_NAMES:
        most, is_share = _count_or_share(name, "0" if found["limit"] is None else found["limit"])
        yield from (GateLimit(one, most, is_share) for one in _OTHER_NAMES.get(name, (name,)))
    else:
        raise ValueError(f"there is no limit on {name!r}; {suggest(name, ('errors', *FAULTS, *_COSTS))}")


def _dollars(name: str, written: str | None) -> Fraction:
    found = _NUMBER.fullmatch(written or "")
    if not found or found["percent"] or found["number"].startswith("."):  # which is what a shell leaves of $2.50
        raise ValueError(f"{name} takes US dollars, with a point and no $ for the shell to read, as in {name}=2.50")
    return Fraction(found["number"])


def _count_or_share(name: str, written: str) -> tuple[Fraction, bool]:
    if (found := _NUMBER.fullmatch(written)) and not found["dollar"]:
        most = Fraction(found["number"])
        if found["percent"] and most <= 100:
            return most / 100, True
        if not found["percent"] and "." not in written:
            return most, False
        if most < 1:
            return most, True
    raise ValueError(f"{name} takes a count, such as {name}=3, or a share, such as {name}=5%; not {written!r}")


def check_limit(limit: GateLimit, runs: Sequence[GatedRun]) -> GateCheck:
    """A limit passes only if it would hold however all that is unknown turned out."""
    check = _check_cost(limit, runs) if limit.name in _COSTS else _check_faults(limit, runs)
    if check.result == "passed" and (detail := _why_unseen(limit.name, runs)):
        return replace(check, result="unknown", detail=detail, value=None)
    return check


def _why_unseen(name: str, runs: Sequence[GatedRun]) -> str | None:
    """Why the files may lack the very calls that a limit counts."""
    if name == "run_failures" and any(run.has_calls for run in runs):
        return None
    has_tools = any(run.tool_calls for run in runs)
    if not any(run.model_calls for run in runs):
        if not has_tools:
            return "The files show no model call and no tool call."
        if name not in _OF_TOOLS:
            return "The files show tool calls, and no model call."
    if name in _OF_TOOLS and not has_tools and any(run.faults.lacks_tool_calls for run in runs):
        return "The model asked for tools, and the files show no call of one."
    if partial := sum(run.faults.has_unseen_calls for run in runs):
        return f"The files lack some of the calls of {counted(partial, 'run')}."
    return None


def _check_faults(limit: GateLimit, runs: Sequence[GatedRun]) -> GateCheck:
    metric = FAULTS[limit.name]
    events, bad, unknown = Tally(*map(sum, zip(*map(metric.of, runs), strict=True)))
    allowed = limit.most * events if limit.is_share else limit.most
    share = bad / events if events else 0.0
    found = f"{number(bad)} of {number(events)} {metric.noun}" + (f" ({percent(share)})" if bad else "")
    doubt = f", and {number(unknown)} {metric.why_unknown}" if unknown else ""
    shown = percent(float(limit.most)) if limit.is_share else number(int(limit.most))
    return GateCheck(
        name=limit.name,
        kind="limit",
        result=_result(is_over=bad > allowed, may_be_over=bad + unknown > allowed),
        detail=f"{found}{doubt}; the limit is {shown}.",
        value=share if limit.is_share else bad,
        limit=float(limit.most),
    )


def _check_cost(limit: GateLimit, runs: Sequence[GatedRun]) -> GateCheck:
    unpriced = sum(run.cost_usd is None for run in runs)
    least = "at least " if unpriced else ""
    if limit.name == "cost":
        usd = round(sum(run.priced_usd for run in runs), 9)
        found = f"The runs cost {least}{dollars(usd)}"
    else:
        costliest = max(runs, key=lambda run: run.priced_usd)
        usd = costliest.priced_usd
        found = f"The costliest run, {costliest.id[:16]}, cost {least}{dollars(usd)}"
    doubt = f", since the cost of {counted(unpriced, 'run')} is unknown" if unpriced else ""
    return GateCheck(
        name=limit.name,
        kind="limit",
        result=_result(is_over=usd > float(limit.most), may_be_over=bool(unpriced)),
        detail=f"{found}{doubt}; the limit is {dollars(float(limit.most))}.",
        value=usd,
        limit=float(limit.most),
    )


def _result(*, is_over: bool, may_be_over: bool) -> CheckResult:
    if is_over:
        return "failed"
    return "unknown" if may_be_over else "passed"
