"""What fails, and how: the first sentence of a diagnosis."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Final

from reknit.common.figures import elapsed, percent
from reknit.evidence.attributes import label
from reknit.measures.modes import (
    bad_answers,
    context_overload,
    cost_spike,
    empty_results,
    model_errors,
    plan_drift,
    quality_drop,
    run_failures,
    runaway_loop,
    slow_calls,
    tool_errors,
)
from reknit.protocol import names, signs
from reknit.supervisor.changes.behaviour import Behaviour, differences, tools_no_longer_called
from reknit.supervisor.detection.profile import CallFailure
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.diagnosis import growth

_MOST_WAYS: Final = 3
_RARE: Final = 0.1  # of the failures
_LONG: Final = 1.0  # seconds, after which a failure's wait is worth telling
_ANSWERS: Final = {
    signs.REFUSED: "refuses to answer",
    signs.EMPTY: "gives empty answers",
    signs.FILTERED: "has its answers withheld by the provider's content filter",
    signs.CUT_OFF: "has its answers cut off",
    signs.MALFORMED: "gives answers that do not fit the schema or the tool",
}
_RULES: Final = {
    "unplanned_tool": "which no step of their plan uses",
    "over_limit": "beyond a limit of their plan",
    "wrong_target": "with arguments that their plan does not allow",
    "wrong_order": "out of their plan's order",
    "unevaluable": "with arguments that their plan cannot check",
}
_ERRORS: Final = {
    "failed_result": "returns an error as its result",
    "error_in_response": "reports an error inside a successful response",
    "empty_stream": "ends its stream before any answer",
    "CircuitOpen": "is refused by its open circuit",
    "failed": "fails with no type of error",
}


@dataclass(frozen=True, slots=True)
class Sides:
    """The bad runs of a stream, and the good ones to compare them with."""

    key: Key
    target_kind: str
    bad: Sequence[ObservedRun]
    good: Sequence[ObservedRun]

    def failures(self) -> list[CallFailure]:
        """How the bad runs' calls to the stream's target failed."""
        own = (self.target_kind, self.key.target)
        return [one for run in self.bad for one in run.profile.failures if (one.kind, one.target) == own]

    def failures_inside(self) -> list[CallFailure]:
        """The innermost failed calls that those calls made themselves, if most of them made one."""
        own = (self.target_kind, self.key.target)
        inside = [
            _innermost(one, run.profile.failures)
            for run in self.bad
            for one in run.profile.failures
            if (one.kind, one.target) == own
        ]
        found = [one for one in inside if (one.kind, one.target) != own]
        return found if 2 * len(found) > len(inside) else []


def _innermost(failure: CallFailure, of_run: Sequence[CallFailure]) -> CallFailure:
    others = [one for one in of_run if one is not failure]
    inner = [one for one in others if one.parent_id == failure.span_id and one.error_type]
    return _innermost(inner[-1], others) if inner else failure


def what_fails(failure: str, sides: Sides) -> str:
    """One sentence on how the bad runs go wrong. It is empty if there is nothing to add to the measure's own."""
    clause = _DESCRIBERS.get(failure, _behaviour)(sides) if sides.bad else ""
    return clause and f"{clause}."


def _errors(sides: Sides) -> str:
    failures = [one for one in sides.failures() if one.error_type]
    target = sides.key.target
    if not failures:
        return ""
    if target.startswith(signs.MCP_PREFIX):
        return f"Connecting to the MCP server {target.removeprefix(signs.MCP_PREFIX)} {_ways(failures, _error)}"
    inside = sides.failures_inside()
    if inner := _commonest((one.target for one in inside), len(inside)):
        how = _ways([one for one in inside if one.target == inner], _error)
        return f"{target} fails when {inner}, which it calls, {how}"
    return f"{target} {_ways(failures, _error)}"


def _error(failure: CallFailure) -> str:
    is_model = failure.kind == names.MODEL_CALL
    if is_model and failure.status:
        return f"answers HTTP {failure.status}"
    words = _ERRORS.get(failure.error_type, f"raises {failure.error_type}")
    if failure.returned_type not in ("", "Exception"):
        words = f"returns {failure.returned_type} as its result"
    status = f" (HTTP {failure.status})" if failure.status else ""
    # The traceback of a model call or a connection holds only its client's lines. A result's was caught in a library.
    is_clients = is_model or failure.target.startswith(signs.MCP_PREFIX) or failure.returned_type
    place = f" at {failure.place}" if failure.place and not is_clients else ""
    return words + status + place


def _ways(failures: Sequence[CallFailure], describe: Callable[[CallFailure], str], *, timed: bool = True) -> str:
    """The commonest ways of failing, with their shares if there are several."""
    seconds: dict[str, list[float]] = {}
    for failure in failures:
        seconds.setdefault(describe(failure), []).append(failure.seconds)
    commonest = sorted(seconds.items(), key=lambda item: -len(item[1]))[:_MOST_WAYS]
    told: list[str] = []
    for way, waits in commonest:
        share = len(waits) / len(failures)
        wait = f" after {elapsed(median(waits))}" if timed and median(waits) >= _LONG else ""
        if share >= _RARE or not told:
            told.append(way + wait + (f" in {percent(share)} of cases" if share < 1 - _RARE else ""))
    return ", or ".join(told)


def _bad_answers(sides: Sides) -> str:
    failures = [one for one in sides.failures() if one.answer in _ANSWERS]
    if not failures:
        return ""
    told = f"{sides.key.target} {_ways(failures, _answer, timed=False)}"
    # Only a model that refuses chooses not to call them.
    refuses = any(one.answer == signs.REFUSED for one in failures)
    lost = tools_no_longer_called(*_behaviours(sides)) if refuses else ""
    return f"{told}, and {lost}" if lost else told


def _answer(failure: CallFailure) -> str:
    at_cap = failure.answer == signs.CUT_OFF and failure.finish == signs.LENGTH
    return _ANSWERS[failure.answer] + (" at the cap on output tokens" if at_cap else "")


def _empty_results(sides: Sides) -> str:
    took = growth.seconds_a_call(sides.bad, names.TOOL_CALL, sides.key.target)
    wait = f", after {elapsed(took)}" if took and took >= _LONG else ""
    return f"{sides.key.target} raises no error, but returns nothing{wait}"


def _loops(sides: Sides) -> str:
    bad = growth.per_run(sides.bad, names.TOOL_CALL, "calls")
    good = growth.per_run(sides.good, names.TOOL_CALL, "calls")
    if not bad:
        return ""
    tool = max(bad, key=lambda name: bad[name] - good.get(name, 0.0))
    usual = f", against {good.get(tool, 0.0):.1f} in good runs" if sides.good else ""
    return f"Runs keep calling {tool} though it brings nothing new: {bad[tool]:.1f} calls a run{usual}"


def _plan_drift(sides: Sides) -> str:
    broken = Counter(
        (one.target, one.broken_rules.partition(",")[0])
        for run in sides.bad
        for one in run.profile.failures
        if one.broken_rules
    )
    if not broken:
        return ""
    ((tool, rule), _), *_ = broken.most_common(1)
    return f"Runs call {tool} {_RULES.get(rule, 'against their plan')}"


def _run_failures(sides: Sides) -> str:
    closings = [run.closing for run in sides.bad if run.closing]
    if not closings:
        return ""
    stop = _commonest((label(one.attributes.get(names.RUN_STOPPED, "")) for one in closings), len(closings))
    failures = [CallFailure.of(closing, names.RUN, sides.key.target) for closing in closings]
    how = f"are stopped by the guard's {stop} rule" if stop else _ways(failures, _run_error)
    last_calls = (run.profile.failures[-1] for run in sides.bad if run.profile.failures)
    before = _commonest(map(_last_call, last_calls), len(closings))
    return f"Runs {how}" + (f" when {before}" if before else "")


def _run_error(failure: CallFailure) -> str:
    if failure.error_type == "failed":
        return "are marked as failed, with no exception"
    return _error(failure).replace("raises", "raise", 1)


def _last_call(failure: CallFailure) -> str:
    if failure.answer in _ANSWERS:
        return f"{failure.target} {_answer(failure)}"
    return f"{failure.target} {_error(failure)}" if failure.error_type else ""


def _low_scores(sides: Sides) -> str:
    name = sides.key.target
    bad, good = ([run.scores[name] for run in side if name in run.scores] for side in (sides.bad, sides.good))
    if not bad:
        return ""
    usual = f", against {median(good):.2f} in good ones" if good else ""
    return ", and ".join([f"Bad runs score {median(bad):.2f} on {name}{usual}", *_differences(sides)])


def _behaviour(sides: Sides) -> str:
    found = _differences(sides)
    return f"In the bad runs, {', and '.join(found)}" if found else ""


def _differences(sides: Sides) -> list[str]:
    return list(differences(*_behaviours(sides)))[:2]


def _behaviours(sides: Sides) -> tuple[list[Behaviour], list[Behaviour]]:
    good, bad = ([Behaviour.of(run) for run in side if run.closing] for side in (sides.good, sides.bad))
    return good, bad


def _commonest(values: Iterable[str], among: int) -> str:
    """The value that most of so many have, or else nothing."""
    return next((value for value, count in Counter(values).most_common(1) if 2 * count > among), "")


_DESCRIBERS: Final[dict[str, Callable[[Sides], str]]] = {
    tool_errors.MODE.name: _errors,
    model_errors.MODE.name: _errors,
    bad_answers.MODE.name: _bad_answers,
    empty_results.MODE.name: _empty_results,
    runaway_loop.MODE.name: _loops,
    plan_drift.MODE.name: _plan_drift,
    run_failures.MODE.name: _run_failures,
    quality_drop.MODE.name: _low_scores,
    context_overload.MODE.name: lambda sides: growth.of_prompts(sides.bad, sides.good),
    cost_spike.MODE.name: lambda sides: growth.of_cost(sides.bad, sides.good),
    slow_calls.MODE.name: lambda sides: growth.of_time(sides.bad, sides.good, sides.target_kind, sides.key.target),
}
