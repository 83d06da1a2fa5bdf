"""Whether a run served its user, whichever failure mode is in question.

A failure, such as an error that nothing made up for, always means that it did not. A weak sign, such as an empty search
or a user who left, shows in healthy runs too, so its healthy share is learned and only the excess counts.
"""

from collections.abc import Iterable, Mapping
from typing import Final

from reknit.measures.modes import empty_results
from reknit.measures.stats import Mean, wilson
from reknit.protocol import names, signs
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.baseline import Baseline, loss_series
from reknit.supervisor.detection.runs import Key, ObservedRun

FAILURES: Final = "\nfailures"  # the outcome that any failure makes up; no score is called that
LOW_SCORE: Final = 0.5

_UNHEALTHY: Final = 0.1  # of runs, lost to a stream with no healthy record
_MOST: Final = 0.8
_ENDS_BY_TOOL: Final = 0.2  # of healthy runs; from here on, ending on a call for a tool is how the agent answers
_LONG_RECORD: Final = 1000  # runs
_CALL_FAILURES: Final = {signs.FAILED: "failed", signs.ERROR: "returned an error"}
_RUN_FAILURES: Final = {
    signs.LOOPED: "the run looped",
    signs.LEFT_PLAN: "the run left its plan",
    signs.FAILED: "the run failed",
}
_CAUSED_BY_CALLS: Final = (signs.MODEL_FAILED, signs.TOOL_FAILED, signs.ERROR_RESULT)


def failures(run: ObservedRun, *, but_refusals: bool = False) -> list[str]:
    """What certainly kept a finished run from serving its user, in words.

    A run's span says whether anything did. Where an earlier guard has left that out, its last calls decide.
    With `but_refusals`, a call that an open circuit refused is no failure.
    """
    attributes = run.attributes
    if attributes.get(signs.RUN_SERVED) is True:
        return []
    why = attributes.get(signs.RUN_UNSERVED)
    if why == signs.BAD_ANSWER or (why == signs.CANCELLED and names.BLAMELESS in attributes):
        return []
    found = []
    if attributes.get(names.RUN_LOOPED) is True:
        found.append(_RUN_FAILURES[signs.LOOPED])
    if attributes.get(names.RUN_DRIFTED) is True:
        found.append(_RUN_FAILURES[signs.LEFT_PLAN])
    if run.failed or names.RUN_STOPPED in attributes:
        found.append(_RUN_FAILURES[signs.FAILED])
    failed = {target: call for target, call in run.last_calls.items() if call.sign in _CALL_FAILURES}
    if why == signs.CANCELLED:
        # It gave up on a call and went on, as some agents do with every stream. That hides no failed tool.
        failed = {target: call for target, call in failed.items() if call.kind == names.TOOL_CALL}
    for target, call in failed.items():
        if not (but_refusals and call.refused):
            found.append(f"{target} {_CALL_FAILURES[call.sign]}")
    if not (found or failed) and why not in (None, signs.CANCELLED):
        found.append("a call failed" if why in _CAUSED_BY_CALLS else _RUN_FAILURES.get(why, "the run failed"))
    return found


def weak_signs(run: ObservedRun) -> dict[str, float]:
    """Each weak sign that a finished run could have shown, in words, and how far it did, from 0 to 1."""
    attributes = run.attributes
    why = attributes.get(signs.RUN_UNSERVED)
    cancelled = why == signs.CANCELLED or attributes.get(names.BLAMELESS) == signs.CANCELLED
    if signs.RUN_SERVED not in attributes:
        cancelled |= any(call.sign == signs.CANCELLED for call in run.last_calls.values())
    bad_answer = why == signs.BAD_ANSWER
    name = without_ids(run.name)
    found: dict[str, float] = {f"{name} was cancelled": cancelled, f"{name} gave a bad answer": bad_answer}
    if (unfinished := ended_on_tool_call(run)) is not None:
        found[_unfinished_sign(run.name)] = unfinished
    for target, call in run.last_calls.items():
        if call.kind == names.MODEL_CALL:
            # A later answer from another model may be a stand-in for this one's, or only the next step.
            unanswered = call.sign != signs.OK and not (cancelled or bad_answer)
            found[f"{target} gave no good answer"] = unanswered and attributes.get(signs.RUN_SERVED) is True
        elif call.results:
            found[empty_sign(target)] = call.empty_results / call.results
    return found


def signs_against(run: ObservedRun, *, scored: bool, by_tool: bool | None) -> dict[str, float]:
    """The weak signs that a verdict holds against a run.

    With `scored`, its scores are in and count too. `by_tool` is what `answers_by_tool` says of such runs.
    """
    shown = weak_signs(run) | (low_scores(run) if scored else {})
    if by_tool is not False:
        shown.pop(_unfinished_sign(run.name), None)
    return shown


def answers_by_tool(run_name: str, baseline: Baseline) -> bool | None:
    """Whether ending on a call for a tool is how such runs answer. None until enough healthy ones have shown."""
    usual = baseline.mean(sign_series(_unfinished_sign(run_name)))
    return None if usual is None else usual >= _ENDS_BY_TOOL


def ended_on_tool_call(run: ObservedRun) -> bool | None:
    """Whether a run that ended well left off at a call for a tool. None for any other, or if that was not read."""
    if run.attributes.get(names.KIND) == names.MODEL_CALL:  # a call outside any run: the agent's next is another run
        return None
    return run.answers.ended_on_tool_call if _ended_well(run) else None


def _unfinished_sign(run_name: str) -> str:
    """The weak sign that a run's last answer was a call for a tool, as when an agent reaches its own step limit."""
    return f"{without_ids(run_name)} ended before its final answer"


def _ended_well(run: ObservedRun) -> bool:
    return run.failed is False and run.attributes.get(signs.RUN_SERVED) is not False


def signs_apart_from(fault: Key, run: ObservedRun, shown: Mapping[str, float]) -> Mapping[str, float]:
    """Those of a run's weak signs that a fault cannot have brought about.

    A tool that often fails or is slow still finds what it usually does, in the calls that it answers.
    """
    if not run.suffered(fault):
        return shown
    if fault.measure == empty_results.MEASURE.id:
        return {}
    return {name: share for name, share in shown.items() if name == empty_sign(fault.called)}


def empty_sign(target: str) -> str:
    """The weak sign that a tool, named as in a run's last calls, found nothing."""
    return f"{target} returned nothing"


def skipped_tools(run: ObservedRun) -> bool | None:
    """Whether a run that ended well used no tool. None for any other, which may not have got as far."""
    return not run.used_tool if _ended_well(run) and run.calls else None


def skipped_tools_series(run_name: str) -> str:
    """The name of the series from which the healthy share of such runs that use no tool is learned."""
    return sign_series(f"{without_ids(run_name)} used no tool")


def low_scores(run: ObservedRun) -> dict[str, float]:
    """The weak signs in a run's scores."""
    return {low_score_sign(name): value < LOW_SCORE for name, value in run.scores.items()}


def low_score_sign(name: str) -> str:
    """The weak sign that a score of this name is low."""
    return f"the score {name} was low"


def sign_series(sign: str) -> str:
    """The name of the series from which a weak sign's healthy share is learned."""
    return f"sign {sign}"


def cost_series(run_name: str) -> str:
    """The name of the series of such runs' costs."""
    return f"cost {without_ids(run_name)}"


def learn_service(run: ObservedRun, baseline: Baseline, now: float) -> None:
    """Learn from a finished run how well users are served in healthy times, and at what cost."""
    if baseline.frozen:
        return
    for series, loss in _losses(run).items():
        baseline.add(series, loss, now)
    if (skipped := skipped_tools(run)) is not None:
        baseline.add(skipped_tools_series(run.name), skipped, now)
    if run.cost is not None:
        baseline.add(cost_series(run.name), run.cost, now)


def unlearn_fault(key: Key, limit: float, runs: Iterable[ObservedRun], baseline: Baseline) -> None:
    """Forget the healthy levels that were learned under a stream's fault, as when a service began with it.

    A cure would otherwise be `healed` for serving users as badly as the fault did.
    """
    spared: dict[str, dict[str, Mean]] = {}
    for run in runs:
        if run.closing and not run.suffered(key):
            of_name = spared.setdefault(without_ids(run.name), {})
            for series, loss in _losses(run).items():
                of_name.setdefault(series, Mean()).add(loss)
    for name, of_name in spared.items():
        failed = loss_series(FAILURES, name)
        rate = baseline.rate(key, name)
        # A stream's rate is learned only while it looks well, so under a fault it falls behind the other series.
        if rate.share < limit and rate.runs >= min(_MOST * baseline.get(failed).count, _LONG_RECORD):
            continue
        for series, losses in of_name.items():
            lost_anyway = wilson(losses.total, losses.count)[1]
            if baseline.get(series).mean - lost_anyway >= _UNHEALTHY:
                baseline.series.pop(series)
                baseline.forget_losses(name)


def _losses(run: ObservedRun) -> dict[str, float]:
    """How far a finished run failed its user in each way, by the series in which that is learned."""
    shown_signs = weak_signs(run) | low_scores(run)
    by_sign = {sign_series(sign): shown for sign, shown in shown_signs.items()}
    return {loss_series(FAILURES, run.name): bool(failures(run)), **by_sign}
