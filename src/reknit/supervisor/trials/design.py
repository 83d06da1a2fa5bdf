"""Heal: design a cure's trial, and scale its deadline and lease to the traffic."""

import secrets
from collections.abc import Sequence
from math import log
from typing import Final

from reknit.measures.stats import Mean, recovery_step, wilson
from reknit.store.incidents import AppliedCure, CureSpec, Incident, Judgement
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.detector import Alarm
from reknit.supervisor.detection.runs import SUCCESS, ObservedRun, fixed_sessions
from reknit.supervisor.trials.counts import Counts, Outcome
from reknit.supervisor.trials.verdict import PROOF, RECOVERED_ON_TRIAL

_THIN: Final = 3600.0  # traffic is thin if a holdout would need longer than this to show its six bad units
_SOONEST = 120.0
_LATEST = 4 * 3600.0  # deadlines
_LONGEST_WINDOW: Final = 600.0
_SHORTEST_LEASE: Final = 600.0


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
    by_run = incident.target_kind == "session" or fixed_sessions(runs)
    # The recent runs may span an idle night, and an alarm's few runs tend to be a burst.
    rate = max(_rate(runs, by_run), _rate(alarm.runs, by_run) / 2, 1e-6)
    share = max(incident.before.share or 0.0, incident.limit)
    if by_run or not spec.kind.may_hold_out or _THIN * rate * holdout * share < 6:
        holdout = 0.0

    run_names = sorted({run.name for run in (*runs, *alarm.runs)})[:100]
    usual_score, scored = aggregator.baseline.usual_score(run_names) or (None, 1.0)
    window = 0.0 if by_run else _session_length(runs)
    if holdout:
        units = max(8 / share, RECOVERED_ON_TRIAL / recovery_step(0, incident.limit)) / holdout
    else:
        units = log(3 * PROOF) / log(1 + 0.9 * incident.limit / (1 - incident.limit))
    units = max(units, 40 / scored)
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
        started_at=now,
        deadline=now + deadline,
        expires_at=now + seconds,
        seconds=seconds,
        judgement=Judgement(design="holdout" if holdout else "before_after"),
    )
    guarded = spec.kind.applied_by == "guard"
    counts = Counts(
        lease_id=applied.id,
        limit=incident.limit,
        guarded=guarded,
        by_run=by_run,
        late=alarm.measure.target_kind == "score" or alarm.measure.signal == "logs",
        narrow=spec.kind.narrow and incident.target_kind in ("tool", "model"),
        run_names=run_names,
        window=window,
        stops_runs=spec.kind.stops_runs,
        usual_score=usual_score,
        has_endings=not runs or any(run.closing for run in runs),
        began=now if guarded else None,
        resume_from=now,
    )
    scores = dict.fromkeys(name for run in runs for name in run.scores)
    counts.outcomes = {name: _outcome(name, runs, alarm, counts.stops_runs) for name in (SUCCESS, *list(scores)[:10])}
    return applied, counts


def _rate(runs: Sequence[ObservedRun], by_run: bool) -> float:
    """Units a second."""
    began = [run.began for run in runs if run.began != float("inf")]
    if len(began) < 2:
        return 0.0
    return (len({run.id if by_run else run.unit for run in runs}) - 1) / max(max(began) - min(began), 0.1)


def _session_length(runs: Sequence[ObservedRun]) -> float:
    """From a session's first run to its last, for most sessions. A fault may spare the first turns."""
    began: dict[str, list[float]] = {}
    for run in runs:
        if run.session and run.began != float("inf"):
            began.setdefault(run.session, []).append(run.began)
    lengths = sorted(max(times) - min(times) for times in began.values())
    return min(lengths[3 * len(lengths) // 4] + 0.5, _LONGEST_WINDOW) if lengths else 0.0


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
    # Without history, the runs that escaped the fault stand in for it. Without those, nothing may be lost.
    return Outcome(
        healthy=(well.value or 0.0) if well.count >= 5 else 0.0, before=wilson(failing.total, failing.count)[1]
    )
