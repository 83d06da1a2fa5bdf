"""Design a rollout's trial from the service's latest runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Final

from reknit.measures.stats import Mean
from reknit.protocol.run_names import without_ids
from reknit.store.rollouts import Rollout, RolloutChange
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import SUCCESS, ObservedRun, fixed_sessions
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.adoption import CodeWatch
from reknit.supervisor.rollouts.counts import COMMON_LATER_RUNS, RolloutCounts
from reknit.supervisor.rollouts.outcomes import LossTest
from reknit.supervisor.rollouts.pauses import ControlLevel
from reknit.supervisor.trials.comparison import BY_SIGNS, WITH_SCORES, price_of
from reknit.supervisor.trials.design import session_length

_MOST_SESSIONS: Final = 0.9  # whose runs all fall within their unit
_EARLIER_RUNS: Final = 50  # the most that the time before counts for, in guessing a level
_RARE_SCORE: Final = 0.01  # of runs
_NEW_SCORE: Final = 100  # runs, from which a score is waited for, however many went without it before
_MAX_RUN_NAMES: Final = 100


def design_rollout(rollout: Rollout, aggregator: RunAggregator, now: float) -> RolloutCounts:
    """A rollout's empty counts. The time before sets only the stakes and the estimate, and is no evidence."""
    recent = [run for run in aggregator.recent if run.closing]
    runs = [run for run in recent if changes.concerns(rollout.change, run)]
    run_names = sorted({without_ids(run.name) for run in runs})[:_MAX_RUN_NAMES]
    kept = list(aggregator.finished_since(0.0))
    window = session_length(kept, _MOST_SESSIONS)
    counts = RolloutCounts(
        lease_id=rollout.id,
        change=rollout.change,
        margin=rollout.margin,
        goal=rollout.goal,
        judge_share=rollout.judge_share,
        guarded=rollout.randomised,
        by_run=False,
        narrow=False,
        run_names=run_names,
        window=window,
        has_long_sessions=_share_outlasting(window, rollout.change, kept) > COMMON_LATER_RUNS,
        usual_score=None,
        began=now,
        resume_from=now,
        saved_at=now,
        code=CodeWatch.after(rollout.change, runs, now),
        run_timeouts={name: aggregator.run_timeout(name) for name in run_names},
        score_timeout=aggregator.score_timeout(),
    )
    expect_scores(counts, aggregator.baseline)
    _note_levels(counts, runs, aggregator.baseline)
    counts.had_fixed_sessions = fixed_sessions(runs)
    if runs and not counts.had_fixed_sessions:
        counts.first_unit_rate = len({run.unit for run in runs}) / max(1.0, now - min(run.began for run in recent))
    return counts


def expect_scores(counts: RolloutCounts, baseline: Baseline) -> None:
    """Have the trial wait for each score that the service gives, from when it is seen to give it."""
    scorings = [baseline.scoring[name] for name in {*(counts.run_names or baseline.scoring), ""} & {*baseline.scoring}]
    given = sum((Counter(scoring.scores) for scoring in scorings), Counter[str]())
    runs = max(1.0, sum(scoring.runs for scoring in scorings))
    fewest = min(_RARE_SCORE * runs, _NEW_SCORE)
    counts.known_scores = {name: min(1.0, count / runs) for name, count in sorted(given.items()) if count >= fewest}
    if counts.usual_score:
        return
    name, share = baseline.usual_score(counts.run_names or baseline.scoring) or (None, 0.0)
    if name and share >= _RARE_SCORE:
        counts.usual_score = name
        counts.scored_share = share


def _share_outlasting(window: float, change: RolloutChange, runs: Sequence[ObservedRun]) -> float:
    """The share of sessions that use what is changed once their units are complete."""
    began: dict[str, float] = {}
    for run in runs:
        began[run.unit] = min(run.began, began.get(run.unit, run.began))
    later = {run.unit for run in runs if run.began > began[run.unit] + window and changes.concerns(change, run)}
    return len(later) / max(1, len(began))


def _note_levels(counts: RolloutCounts, runs: Sequence[ObservedRun], baseline: Baseline) -> None:
    losses = {
        BY_SIGNS: [counts.loss_of(run, baseline).loss for run in runs],
        SUCCESS: [float(run.failed) for run in runs if run.failed is not None],
    }
    if score := counts.usual_score:
        losses[score] = [1 - run.scores[score] for run in runs if score in run.scores]
        losses[WITH_SCORES] = [counts.loss_of(run, baseline, scored=True).loss for run in runs]
    for name, values in losses.items():
        if values:
            earlier = Mean(len(values), sum(values))
            counts.tests[name] = LossTest.after(earlier.at_most(_EARLIER_RUNS))
            counts.pauses.levels[name] = ControlLevel(usual=earlier, lately=earlier.value or 0.0)
    for price_name, test in counts.price_tests.items():
        prices = [price for run in runs if (price := price_of(run, price_name)) is not None]
        test.usual = sum(prices) / max(1, len(prices))
