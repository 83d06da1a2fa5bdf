"""A simulated service with rollouts under the real supervisor, and a rollout's own tests on a bare stream."""

import heapq
import random
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from math import pi, sin
from typing import Any
from unittest.mock import patch

from reknit.measures.stats import Mean
from reknit.protocol import names
from reknit.protocol.records import Span
from reknit.store.rollouts import Rollout, RolloutChange
from reknit.store.state import StateStore
from reknit.supervisor.rollouts.controls import RolloutControls
from reknit.supervisor.rollouts.counts import RolloutCounts
from reknit.supervisor.rollouts.outcomes import LossTest
from reknit.supervisor.rollouts.verdict import FIRST_SHARE, HARMFUL, judge, next_share
from reknit.supervisor.trials.comparison import BY_SIGNS, WITH_SCORES
from reknit.supervisor.trials.outcomes import Loss, Unit
from testkit.simulated.world import SERVICE, Call, Cures, Ending, World
from testkit.worlds.store import QuickStateStore

SMALL_MODEL = RolloutChange(kind="model", name="large", value="small")
HORIZON = 6000  # sessions, after which time has run out
_DAY = 1000  # sessions
_HEAVY = 5  # runs, from which a session is heavy
_HEAVY_SHARE = 0.66  # of runs, that are in such sessions
_JUDGING_SECONDS = 5.0
_EARLIER = 50  # runs before the rollout


class RolloutWorld(World):
    """A world whose runs ask for the model `large`. `ending` says how a run goes, given whether it has the change."""

    def __init__(
        self,
        ending: Callable[["RolloutWorld", bool], Ending],
        config: Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        rate: float = 5.0,
        state_store: StateStore | None = None,
        **more: Any,
    ) -> None:
        state_store = state_store or QuickStateStore()
        super().__init__(self._behave, config, seed=seed, rate=rate, state_store=state_store, **more)
        self.ending = ending
        self.step = max(self.step, 5 / rate)
        self.rollout_id = ""
        self.judge: Callable[[bool], float] | None = None  # grades a run that a rollout picks, given its side
        self._later_scores: list[tuple[float, dict[str, Any]]] = []  # of the run that is starting, with their delays

    @property
    def controls(self) -> RolloutControls:
        """An operator's actions."""
        return RolloutControls(self.supervisor, "operator")

    @property
    def rollout(self) -> Rollout:
        """The latest rollout, as it is stored."""
        return self.state_store.rollout(self.rollout_id)

    def start(self, change: RolloutChange = SMALL_MODEL, **terms: Any) -> Rollout:
        """Start a rollout, whose id follows from the seed."""
        with patch("secrets.token_hex", lambda size: self._ids.randbytes(size).hex()):
            rollout = self.controls.start(change, service=SERVICE, **terms)
        self.rollout_id = rollout.id
        return rollout

    def until_verdict(self, runs: int = HORIZON) -> Rollout:
        """Play until the rollout has a verdict, or for about so many runs."""
        self.run(runs / self.rate, until=lambda: self.rollout.verdict)
        return self.rollout

    def score_later(self, name: str, value: float, seconds: float, **attributes: Any) -> None:
        """Give the run that is starting another score, so many seconds from now."""
        self._later_scores.append((seconds, {names.SCORE_NAME: name, names.SCORE_VALUE: value, **attributes}))

    def emit(self, run_id: str, ending: Ending, common: dict[str, Any]) -> None:
        """Also has the judge grade the share of runs that a rollout asks for, a few seconds later."""
        super().emit(run_id, ending, common)
        if self.judge and any(self.chance(lease.judge_share) for lease, _ in self.leases.values()):
            grade = self.judge(bool(common.get(names.TREATED)))
            self.score_later("groundedness", grade, _JUDGING_SECONDS, **{names.JUDGE_PICKED_BY: names.ROLLOUT})
        while self._later_scores:
            seconds, score = self._later_scores.pop()
            attributes = {**common, names.KIND: names.SCORE, **score}
            serial = next(self._serial)
            at = self.now + seconds
            ids = {"trace_id": run_id * 2, "span_id": f"{serial:016x}", "parent_id": run_id}
            span = Span(
                service=SERVICE, name="score", start=at, duration=0.0, attributes=attributes, received=at, **ids
            )
            heapq.heappush(self._in_flight, (at, serial, span))

    def _behave(self, world: World, cures: Cures) -> Ending:
        ending = self.ending(self, any(lease.keeps_sides for lease in cures.values()))
        if not ending.models:
            switch = cures.get("switch_model")
            sent = switch.params["models"]["large"] if switch else "large"
            ending.models = [Call(attributes={names.REQUEST_MODEL: sent})]
        return ending


@dataclass(frozen=True)
class Stream:
    """How often runs succeed on each side, and what makes that hard to see."""

    old: float
    new: float
    margin: float
    cycle: float = 0.0  # both sides swing by this much over a day
    heavy: bool = False  # sessions have up to 50 runs, which often fail together
    only_when_heavy: bool = False  # the whole drop, counted by run, falls on the heavy sessions
    score_delay: int = 0  # success shows only in a score, which comes so many sessions later


@dataclass
class Played:
    """How a rollout ended, with each session's side and loss."""

    verdict: str | None = None
    runs: int = 0
    treated_runs: int = 0
    share: float = FIRST_SHARE
    sessions: list[tuple[bool, float]] = field(default_factory=list)


class Sessions:
    """The sessions of one stream and seed."""

    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream = stream
        self._random = random.Random(f"{stream} {seed}")
        self._age = self._random.random() * _DAY

    def draw(self, share: float) -> tuple[bool, int, float]:
        """The next session: whether it is treated, its runs, and the share of those that failed."""
        stream = self._stream
        chance = self._random.random
        self._age += 1
        treated = chance() < share
        runs = min(50, int(self._random.paretovariate(1.1))) if stream.heavy else 1
        drop = (stream.old - stream.new) * treated
        if stream.only_when_heavy:
            drop *= (runs >= _HEAVY) / _HEAVY_SHARE
        success = stream.old - drop + (stream.cycle * sin(2 * pi * self._age / _DAY) if stream.cycle else 0.0)
        if runs == 1 or chance() < 0.5:
            return treated, runs, float(chance() >= success)
        return treated, runs, sum(chance() >= success for _ in range(runs)) / runs


@cache
def _unit(treated: bool, share: float) -> Unit:
    return Unit([], None, not treated, 1 - share, 0, 0.0, 0.0)


@cache
def _losses(loss: float, runs: int) -> list[Loss]:
    return [Loss(loss, loss, None)] * runs


def play_stream(stream: Stream, seed: int, *, hopeless: float = 0.0) -> Played:
    """Feed a stream to a rollout's counts, with its own rules for widening and for the verdict.

    It stops early if the capital for `proved` falls under `hopeless`.
    """
    sessions = Sessions(stream, seed)
    score = "quality" if stream.score_delay else None
    design = {"guarded": True, "by_run": False, "narrow": False, "run_names": [], "window": 0.0, "began": 0.0}
    counts = RolloutCounts(lease_id="", change=SMALL_MODEL, margin=stream.margin, usual_score=score, **design)
    earlier = Mean(_EARLIER, sum(sessions.draw(0.0)[2] for _ in range(_EARLIER)))
    outcomes = (WITH_SCORES, score) if score else (BY_SIGNS,)
    test = LossTest.after(earlier)
    counts.tests |= dict.fromkeys(outcomes, test)  # they have the same losses
    played = Played()
    waiting = deque[tuple[Unit, list[Loss]]]()
    for _ in range(HORIZON):
        treated, runs, loss = sessions.draw(played.share)
        played.runs += runs
        played.treated_runs += runs * treated
        played.sessions.append((treated, loss))
        unit = _unit(treated, played.share)
        waiting.append((unit, _losses(loss, runs)))
        if score:
            counts.add_losses(BY_SIGNS, unit, _losses(0.0, 1))
        if len(waiting) <= stream.score_delay:
            continue
        unit, losses = waiting.popleft()
        counts.add_losses(outcomes[0], unit, losses)
        # The rules are slow, and say nothing until a bet has won something.
        by_session = test.by_session
        by_run = test.by_run or by_session
        if (by_session.is_no_worse and by_run.is_no_worse) or by_session.harm >= HARMFUL or by_run.harm >= HARMFUL:
            played.verdict = judge(counts)[0]
        if played.verdict or by_session.no_worse < hopeless or by_run.no_worse < hopeless:
            break
        if treated:
            played.share = next_share(counts, played.share)
    return played


def play_world(stream: Stream, seed: int) -> Played:
    """The same stream of single runs through the whole supervisor: spans, starts, leases and alarms."""

    def ending(world: RolloutWorld, treated: bool) -> Ending:
        failed = not world.chance(stream.new if treated else stream.old)
        if world.rollout_id:
            played.runs += 1
            played.treated_runs += treated
        return Ending(failed=failed)

    played = Played()
    world = RolloutWorld(ending, seed=seed, rate=2.0)
    world.warm_up()
    world.start(margin=stream.margin)
    played.verdict = world.until_verdict().verdict
    return played
