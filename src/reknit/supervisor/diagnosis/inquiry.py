"""The diagnosis of one incident: made when it opens, and again as its bad runs double."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from reknit.explain.contrast import ComparedRun, Contrast, contrast
from reknit.explain.splits import FEWEST
from reknit.measures.modes import bad_answers, empty_results, slow_calls
from reknit.measures.predicates import keys
from reknit.measures.stats import confidence_over
from reknit.protocol import names, signs
from reknit.protocol.run_names import without_ids
from reknit.store.changes import Change, ChangeKind
from reknit.store.diagnoses import Diagnosis
from reknit.supervisor.changes.timeline import Timeline
from reknit.supervisor.changes.versions import FINGERPRINTED, attribute_of, versions_of
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.diagnosis import doubts, growth
from reknit.supervisor.diagnosis.failures import Sides, what_fails
from reknit.supervisor.diagnosis.origin import LATELY, Circumstances, Peers, change_behind, with_origin

_MOST_EARLIER: Final = 200  # runs from before the onset, and
_MOST_LATER: Final = 200  # since; they bound a diagnosis's cost, whatever the traffic
_LOOK_BACK: Final = 600.0
_MOST_CHANGES: Final = 12
_ENOUGH_BAD: Final = 50
_FEWEST_EARLIER: Final = 5  # runs without a model or a tool, for it to be new
_LATEST_RUNS: Final = 20  # before a fault, among which a change is worth telling however long ago it was
# The odds that a change among the runs is the cause. Of two that came together, the one that says more is named.
_ODDS: Final[dict[ChangeKind, float]] = {"prompt": 2.2, "model": 2.2, "answering_model": 1.9, "release": 1.8}
_USUAL_ODDS: Final = 2.0
_OLDER: Final = 0.1  # times those odds, for a change from before the first run


@dataclass(frozen=True, slots=True)
class Finding:
    """A diagnosis, with the contrast behind it and the confidence that the stream is over its limit."""

    diagnosis: Diagnosis
    contrast: Contrast
    confidence: float


class Inquiry:
    """Gathers the runs that bear on one alarm, and diagnoses it from them."""

    def __init__(
        self, alarm: Alarm, recent: Iterable[ObservedRun], timeline: Timeline, peers: Callable[[], Peers]
    ) -> None:
        self._alarm = alarm
        self._timeline = timeline
        self._peers = peers
        runs = sorted(dict.fromkeys([*recent, *alarm.runs]), key=lambda run: run.began)
        own = [run for run in runs if alarm.key in run.tallies]
        first = min((run.began for run in alarm.runs), default=alarm.onset)
        self._since = min(first, alarm.onset)  # the onset is when its first run was seen, not when that began
        later = [run for run in own if run.began >= first]
        earlier = [run for run in own if run.began < first]
        self._runs = dict.fromkeys([*_thinned(earlier, first), *later[:_MOST_LATER]])
        self._room = _MOST_LATER - len(later)
        # A new model or tool has no good runs of its own, so the service's earlier ones stand in.
        before_any = [run for run in runs if own and run.began < own[0].began] if len(earlier) < _FEWEST_EARLIER else []
        self._without_target = before_any[-_MOST_EARLIER:] if len(before_any) >= _FEWEST_EARLIER else []
        self._bad = sum(self._is_bad(run) for run in self._runs)
        self._diagnosed_at_bad = self._bad
        self._changes_seen: Sequence[Change] = []

    @property
    def is_due(self) -> bool:
        """Whether enough has been learned since the last diagnosis to make another."""
        has_grown = self._bad >= 2 * self._diagnosed_at_bad or (self.is_over and self._bad > self._diagnosed_at_bad)
        return has_grown or self._changes_seen != self._timeline.changes

    @property
    def is_over(self) -> bool:
        """Whether more runs would add nothing."""
        return self._room <= 0 or self._bad >= _ENOUGH_BAD

    def add(self, run: ObservedRun) -> None:
        """Take in a later run of the stream that no cure has touched."""
        if run not in self._runs and not self.is_over:
            self._runs[run] = None
            self._room -= 1
            self._bad += self._is_bad(run)

    def conclude(self) -> Finding:
        """Diagnose the fault from the runs so far."""
        alarm = self._alarm
        self._diagnosed_at_bad = self._bad
        self._changes_seen = self._timeline.changes
        runs = sorted(self._runs, key=lambda run: run.began)
        changes = self._timeline.with_unconfirmed()
        first = min((run.began for run in (*self._without_target[:1], *runs[:1])), default=alarm.onset)
        # An older change is still a suspect while runs without it go on, as in a slow rollout.
        new = {
            (attribute_of(one), one.after): _ODDS.get(one.kind, _USUAL_ODDS) * (1 if one.at > first else _OLDER)
            for one in changes[-_MOST_CHANGES:]
        }
        changed = {attribute for attribute, _ in new}
        compared = [
            ComparedRun({key: value for key, value in _traits(run, new, False).items() if key in changed}, False)
            for run in self._without_target
        ]
        rollbacks = [one for one in changes[-_MOST_CHANGES:] if one.is_rollback]
        for run in runs:
            traits = _traits(run, new, self._is_bad(run))
            for rollback in (one for one in rollbacks if run.began < one.at):
                _set_apart(traits, attribute_of(rollback), rollback.after)
            compared.append(ComparedRun(traits, self._is_bad(run)))
        found = contrast(compared, new=new, ignore=set(keys(alarm.measure.bad)))
        sides = self._sides(runs)
        known = self._circumstances(sides, found, changes)
        diagnosis = with_origin(what_fails(alarm.measure.failure, sides), found, known)
        confidence = alarm.confidence
        for best in found.separators[:1]:
            # A fault that is diluted in the whole stream may be certain among the runs that share its cause.
            within = confidence_over(best.bad, best.bad + best.good, alarm.measure.limit)
            confidence = max(confidence, min(1 - best.chance, within))
        return Finding(diagnosis, found, confidence)

    def _is_bad(self, run: ObservedRun) -> bool:
        return bool(run.share(self._alarm.key))

    def _sides(self, runs: Sequence[ObservedRun]) -> Sides:
        """Bad runs are compared with good ones of their own kind."""
        alarm = self._alarm
        bad = [run for run in runs if self._is_bad(run)]
        bad = [run for run in bad if run.began >= self._since] or bad
        good = [run for run in runs if not self._is_bad(run)] or self._without_target
        run_names = {without_ids(run.name) for run in bad}
        alike = [run for run in good if without_ids(run.name) in run_names]
        return Sides(alarm.key, alarm.measure.target_kind, bad, alike or good)

    def _circumstances(self, sides: Sides, found: Contrast, changes: Sequence[Change]) -> Circumstances:
        runs = sorted([*self._without_target, *self._runs], key=lambda run: run.began)
        onset = min((run.began for run in sides.bad), default=self._alarm.onset)
        earlier = [run for run in runs if run.began < onset]
        lately_from = min([onset - LATELY, *(run.began for run in earlier[-_LATEST_RUNS:])])
        lately = [change for change in changes if change.at >= lately_from]
        # A fault that has always struck some runs has no runs before it, but its good ones show as much.
        seen_from = earlier[-_FEWEST_EARLIER].began if len(earlier) >= _FEWEST_EARLIER else onset
        well = [run for run in earlier if not self._is_bad(run)]
        suspect = self._suspect(sides, found, changes, lately)
        if suspect:  # the alarm's own onset may take in a stray failure from before the change
            onset = min(
                (run.began for run in self._runs if self._is_bad(run) and run.began >= suspect.at), default=onset
            )
        since = suspect.at if suspect else onset
        good_since = sum(run.began >= since and not self._is_bad(run) for run in self._runs)
        return Circumstances(
            target_kind=sides.target_kind,
            target=sides.key.target,
            onset=onset,
            changes=changes,
            lately=lately,
            suspect=suspect,
            unfamiliar=None if found.separators or lately else doubts.unfamiliar_kind(well, sides.bad),
            idle=doubts.idle_before(onset, since, runs),
            watched=self._timeline.watched_since(seen_from) if found.good >= _FEWEST_EARLIER else (),
            has_controls=any(good_since - one.good >= FEWEST for one in found.separators[:1]),
            failures=sides.failures_inside() or sides.failures(),
            is_targets_doing=self._is_targets_doing(sides),
            peers=self._peers() if sides.target_kind in ("model", "tool") else Peers(),
        )

    def _suspect(
        self, sides: Sides, found: Contrast, changes: Sequence[Change], lately: Sequence[Change]
    ) -> Change | None:
        if found.separators:
            return change_behind(found.separators[0], changes)
        if found.possible and (possible := change_behind(found.possible, changes)):
            return possible
        latest = reversed(lately[-_MOST_CHANGES:])
        runs = list(self._runs)
        return next((one for one in latest if not doubts.is_ruled_out(one, runs, sides.bad, sides.key)), None)

    def _is_targets_doing(self, sides: Sides) -> bool:
        failure = self._alarm.measure.failure
        if failure == slow_calls.MODE.name:
            return sides.target_kind == "tool" or not growth.tokens_grew(sides.key.target, sides.bad, sides.good)
        if failure == bad_answers.MODE.name:
            answers = [one.answer for one in sides.failures()]
            return 2 * sum(answer in (signs.FILTERED, signs.EMPTY) for answer in answers) > len(answers)
        return failure == empty_results.MODE.name


def _thinned(earlier: Sequence[ObservedRun], onset: float) -> list[ObservedRun]:
    """The latest runs, and some from the minutes before them: a fault may be older than its alarm."""
    half = _MOST_EARLIER // 2
    older = [run for run in earlier[:-half] if run.began > onset - _LOOK_BACK]
    return [*older[:: 1 + len(older) // half], *earlier[-half:]]


def _set_apart(traits: dict[str, Any], attribute: str, version: str) -> None:
    """Mark a version's use before a rollback to it. It may have been well then, and not be now."""
    if (value := traits.get(attribute)) is not None:
        values = value if isinstance(value, frozenset) else (str(value),)
        traits[attribute] = frozenset(f"{one} (before the rollback)" if one == version else one for one in values)


def _traits(run: ObservedRun, new: Iterable[tuple[str, str]], is_bad: bool) -> dict[str, Any]:
    """The attributes of a run's own span, and the versions that it used. What followed a failure may be its effect."""
    versions: dict[str, set[str]] = {}
    for version in versions_of(run, before_error=is_bad):
        attribute = attribute_of(version)
        is_unsettled = version.is_provisional and (attribute, version.value) not in new
        if version.kind in (*FINGERPRINTED, "release", "model", "answering_model") and not is_unsettled:
            versions.setdefault(attribute, set()).add(version.value)
    if run.closing:  # so that runs from before the first release compare with it
        versions.setdefault(names.VERSION, {"none"})
    models = run.models_at_error if is_bad and run.models_at_error is not None else run.models
    versions.setdefault(names.REQUEST_MODEL, set()).update(models)
    return {**run.attributes, **{attribute: frozenset(values) for attribute, values in versions.items()}}
