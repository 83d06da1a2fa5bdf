"""Heal: design a cure's trial, and scale its deadline and lease to the traffic."""

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import log
from typing import Final

from reknit.measures.stats import Mean, recovery_step, wilson
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.store.incidents import AppliedCure, CureSpec, Incident, Judgement
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import SUCCESS, ObservedRun, fixed_sessions
from reknit.supervisor.detection.served import failures, low_scores, weak_signs
from reknit.supervisor.trials.comparison import PRICE_SERIES, price_of
from reknit.supervisor.trials.counts import PRICE_MODES, Counts
from reknit.supervisor.trials.outcomes import Outcome
from reknit.supervisor.trials.verdict import PROOF, RECOVERED_ON_TRIAL

_THIN: Final = 3600.0  # traffic is thin if a holdout would need longer than this to show its six bad units
_SOONEST = 120.0
_LATEST = 4 * 3600.0  # deadlines
_LONGEST_WINDOW: Final = 600.0
_SHORTEST_LEASE: Final = 600.0
_UNITS_TO_HOLD: Final = 60  # about what it takes to show that an outcome is near its healthy level
_HEAVY_SHARE: Final = 0.1  # of runs, in one session
_HEAVY_RUNS: Final = 12  # and more of them than a conversation has
_EARLIER_LOSSES: Final = 30  # the most units that the time before counts for, so that the holdout can outweigh it
_EARLIER_PRICES: Final = 10


def design_trial(
    spec: CureSpec,
    incident: Incident,
    alarm: Alarm,
    aggregator: RunAggregator,
    *,
    holdout: float,
    longest: float,
    lag: float,
    now: float,
) -> tuple[AppliedCure, Counts]:
    """A cure's record and its trial's empty counts. `holdout` is the share wanted, and `longest` caps the lease."""
    runs = [run for run in aggregator.recent if alarm.key in run.tallies] or list(alarm.runs)
    in_heavy_session = any(run.heavy for run in alarm.bad_runs)
    by_run = incident.target_kind == "session" or in_heavy_session or too_few_sessions(runs)
    # The recent runs may span an idle night, and an alarm's few runs tend to be a burst.
    rate = max(_rate(runs, by_run), _rate(alarm.runs, by_run) / 2, 1e-6)
    before = alarm.before if alarm.before.share is not None else incident.before
    share = max(before.share or 0.0, incident.limit)
    full_holdout = holdout if spec.kind.may_hold_out else 0.0
    holdout = full_holdout if _THIN * rate * full_holdout * share >= 6 else 0.0

    run_names = sorted({without_ids(run.name) for run in (*runs, *alarm.runs)})[:100]
    usual_score, scored = aggregator.baseline.usual_score(run_names) or (None, 1.0)
    window = 0.0 if by_run else session_length(runs)
    if holdout:
        units = max(8 / share, RECOVERED_ON_TRIAL / recovery_step(0, incident.limit, incident.healthy)) / holdout
    else:
        units = log(3 * PROOF) / log(1 + 0.9 * incident.limit / (1 - incident.limit))
    units = max(units, _UNITS_TO_HOLD / scored)
    wait = (
        max(map(aggregator.run_timeout, run_names or [""]))
        + window
        + lag
        + (aggregator.score_timeout() if usual_score else 0)
    )
    deadline = min(max(3 * units / rate, _SOONEST), _LATEST) + wait
    seconds = min(spec.seconds or max(_SHORTEST_LEASE, 1.5 * deadline), longest)

    applied = AppliedCure(
        id=secrets.token_hex(8),
        incident_id=incident.id,
        cure=spec.cure,
        params=spec.params,
        holdout=holdout,
        by_run=by_run and bool(full_holdout),
        started_at=now,
        deadline=now + deadline,
        expires_at=now + seconds,
        seconds=seconds,
        judgement=Judgement(design="holdout" if holdout else "before_after", run_ids=example_runs(alarm)),
    )
    guarded = spec.kind.applied_by == "guard"
    counts = Counts(
        lease_id=applied.id,
        key=alarm.key,
        limit=incident.limit,
        healthy=incident.healthy,
        guarded=guarded,
        by_run=by_run,
        late=alarm.measure.target_kind == "score" or alarm.measure.signal == "logs",
        narrow=spec.kind.narrow and incident.target_kind in ("tool", "model"),
        run_names=run_names,
        window=window,
        stops_runs=spec.kind.stops_runs,
        full_holdout=full_holdout,
        aim=PRICE_MODES.get(incident.failure),
        usual_score=usual_score,
        scored_share=scored,
        scores_lost_runs=any(run.scores and run.failed is not False for run in aggregator.recent),
        has_endings=not runs or any(run.closing for run in runs),
        began=now if guarded else None,
        resume_from=now,
        run_timeouts={name: aggregator.run_timeout(name) for name in run_names},
        score_timeout=aggregator.score_timeout(),
    )
    scores = dict.fromkeys(name for run in runs for name in run.scores)
    counts.outcomes = {name: _outcome(name, runs, alarm, counts.stops_runs) for name in (SUCCESS, *list(scores)[:10])}
    served = _note_service_before(counts, runs, alarm, aggregator.baseline)
    _note_prices_before(counts, alarm, aggregator.baseline)
    judgement = replace(applied.judgement, before=replace(before, served=served))
    return replace(applied, judgement=judgement), counts


def too_few_sessions(runs: Sequence[ObservedRun]) -> bool:
    """Whether sessions cannot stand for the traffic: a fixed few carry it all, or one carries much of it."""
    most = max(Counter(run.unit for run in runs).values(), default=0)
    return fixed_sessions(runs) or most >= max(_HEAVY_RUNS, _HEAVY_SHARE * len(runs))


def example_runs(alarm: Alarm) -> tuple[str, ...]:
    """The ids of some runs that showed a fault."""
    return tuple(run.id for run in alarm.bad_runs[-10:])


def _note_service_before(counts: Counts, runs: Sequence[ObservedRun], alarm: Alarm, baseline: Baseline) -> float | None:
    """Fix how well users were served under the fault, and in what ways they were not. Gives the share served."""
    spared = _mean(bool(failures(run)) for run in runs if run.closing and not run.suffered(alarm.key))
    counts.by_signs.healthy = _stand_in(spared)
    for run in runs:
        if run.closing and not run.attributes.get(names.TREATED):
            counts.note_usual(run, weak_signs(run) | low_scores(run), baseline)
    ended = [run for run in alarm.runs if run.closing]
    for outcome, scored in ((counts.by_signs, False), (counts.with_scores, True)):
        losses = _mean(counts.loss_of(run, baseline, scored=scored).harm for run in ended)
        # A silent service is not seen to serve anyone.
        _set_before(outcome, Mean(_EARLIER_LOSSES, _EARLIER_LOSSES) if alarm.measure.is_absence else losses)
    served = _mean(1 - counts.loss_of(run, baseline, scored=True).loss for run in ended)
    struck = [run for run in ended if run.suffered(alarm.key)]
    reasons = Counter(reason for run in struck for reason in counts.loss_of(run, baseline).reasons)
    counts.fault_reasons = [reason for reason, count in reasons.most_common(20) if count >= len(struck) / 4]
    return served.value


def _note_prices_before(counts: Counts, alarm: Alarm, baseline: Baseline) -> None:
    for name, price in counts.prices.items():
        price.earlier = _mean(price_of(run, name) for run in alarm.runs).at_most(_EARLIER_PRICES)
        run_names = [run.name for run in alarm.runs if run.closing] or counts.run_names
        price.healthy = _mean(baseline.mean(PRICE_SERIES[name](run_name)) for run_name in run_names).value


def _mean(values: Iterable[float | None]) -> Mean:
    known = [value for value in values if value is not None]
    return Mean(len(known), float(sum(known)))


def _stand_in(spared: Mean) -> float:
    """Without history, the runs that escaped the fault stand in for it. Without those, nothing may be lost."""
    return (spared.value or 0.0) if spared.count >= 5 else 0.0


def _set_before(outcome: Outcome, losses: Mean) -> None:
    outcome.before = wilson(losses.total, losses.count)[1]
    outcome.earlier = losses.at_most(_EARLIER_LOSSES)


def _rate(runs: Sequence[ObservedRun], by_run: bool) -> float:
    """Units a second."""
    began = [run.began for run in runs if run.began != float("inf")]
    if len(began) < 2:
        return 0.0
    return (len({run.id if by_run else run.unit for run in runs}) - 1) / max(max(began) - min(began), 0.1)


def session_length(runs: Sequence[ObservedRun], most: float = 0.75) -> float:
    """From a session's first run to its last, for this share of sessions. A fault may spare the first turns."""
    began: dict[str, list[float]] = {}
    for run in runs:
        if run.session and run.began != float("inf"):
            began.setdefault(run.session, []).append(run.began)
    lengths = sorted(max(times) - min(times) for times in began.values())
    return min(lengths[int(most * len(lengths))] + 0.5, _LONGEST_WINDOW) if lengths else 0.0


def _outcome(name: str, runs: Sequence[ObservedRun], alarm: Alarm, stops_runs: bool) -> Outcome:
    def loss(run: ObservedRun) -> float | None:
        if name == SUCCESS:
            return run.failed
        return 1 - run.scores[name] if name in run.scores else None

    well = Mean()
    failing = Mean()
    for run in runs:
        if (value := loss(run)) is not None and not run.suffered(alarm.key):
            well.add(value)
    for run in alarm.runs:
        if (value := loss(run)) is not None:
            failing.add(max(value, name == SUCCESS and stops_runs and run.suffered(alarm.key)))
    outcome = Outcome(healthy=_stand_in(well))
    _set_before(outcome, failing)
    return outcome
