"""Design a rollout's trial from the service's latest runs."""

from collections.abc import Sequence
from typing import Final

from reknit.measures.stats import Mean
from reknit.protocol.run_names import without_ids
from reknit.store.rollouts import Rollout
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import SUCCESS, ObservedRun, fixed_sessions
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.counts import RolloutCounts
from reknit.supervisor.rollouts.outcomes import LossTest
from reknit.supervisor.trials.comparison import BY_SIGNS, WITH_SCORES, price_of
from reknit.supervisor.trials.design import session_length

_MOST_SESSIONS: Final = 0.9  # whose runs all fall within their unit
_EARLIER_RUNS: Final = 50  # the most that the time before counts for, in guessing a level
_RARE_SCORE: Final = 0.01  # of runs
_MAX_RUN_NAMES: Final = 100


def design_rollout(rollout: Rollout, aggregator: RunAggregator, now: float) -> RolloutCounts:
    """A rollout's empty counts. The time before sets only the stakes and the estimate, and is no evidence."""
    recent = [run for run in aggregator.recent if run.closing]
    runs = [run for run in recent if changes.concerns(rollout.change, run)]
    run_names = sorted({without_ids(run.name) for run in runs})[:_MAX_RUN_NAMES]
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
        window=session_length(list(aggregator.finished_since(0.0)), _MOST_SESSIONS),
        usual_score=None,
        began=now,
        resume_from=now,
        saved_at=now,
        old_seen_at=now,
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
    """Have the trial wait for the score that the service gives most, from when it is seen to give one."""
    if counts.usual_score:
        return
    name, share = baseline.usual_score(counts.run_names or baseline.scoring) or (None, 0.0)
    if name and share >= _RARE_SCORE:
        counts.usual_score = name
        counts.scored_share = share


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
            counts.tests[name] = LossTest.after(Mean(len(values), sum(values)).at_most(_EARLIER_RUNS))
    counts.usual_loss = sum(losses[BY_SIGNS]) / max(1, len(runs))
    counts.control_loss_lately = counts.usual_loss
    for price_name, test in counts.price_tests.items():
        prices = [price for run in runs if (price := price_of(run, price_name)) is not None]
        test.usual = sum(prices) / max(1, len(prices))
