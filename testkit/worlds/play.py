"""Play one world until its outcome is settled, and set Reknit's verdicts beside the truth."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

from reknit import integrations
from reknit.guard import state
from reknit.store.database import Database
from reknit.store.incidents import AppliedCure
from reknit.store.state import StateStore
from testkit.worlds.choices import Choices
from testkit.worlds.clock import EPOCH, simulated
from testkit.worlds.faults import TOKEN_VARIABLE
from testkit.worlds.store import QuickStateStore
from testkit.worlds.truth import Truth, truth_of
from testkit.worlds.world import World

HORIZON = 600  # runs after the cure, by when a verdict must have come
_WARM_UP_RUNS = 130
_SHORTEST_STEP = 0.25  # seconds, as between a guard's exports
_LONGEST_STEP = 20.0
_TIMED_RUNS = 120  # after the fault or the cure. That is far past every target, so later turns may be rarer
_SILENCE_SECONDS = 900.0  # allowed for noticing a dead process, and for judging a restart that does nothing


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """What came of one world."""

    choices: Choices
    runs: int
    false_alarm: bool  # an incident opened before the fault
    truth: Truth | None = None  # None if no cure was applied
    verdicts: tuple[str, ...] = ()  # each that was given, in order
    healed_because: str | None = None  # the sentence of the first `healed`
    fault_was_over: bool = False  # before any run got the cure
    had_second_fault: bool = False
    taken_back: bool = False  # no cure is in force at the end
    treated_runs: int = 0
    settled: bool = True  # False if the horizon came first
    fault_to_cure: float | None = None
    cure_to_verdict: float | None = None

    @property
    def healed(self) -> bool:
        """Whether any verdict was `healed`."""
        return "healed" in self.verdicts


def play(choices: Choices, *, full: bool = False, horizon: int = HORIZON) -> tuple[Outcome, World]:
    """Play a world, and give its outcome and the world as it ended.

    Args:
        choices: The world.
        full: Take no short cut: the client speaks HTTP, spans go through OTLP, and state is kept in SQLite.
        horizon: The runs after the cure for which a verdict is awaited.
    """
    with closing(Database("sqlite://")) if full else nullcontext() as database:
        state_store = StateStore(database) if database else QuickStateStore()
        with _unconnected_guards(), simulated(choices.seed) as runner:
            loop = runner.get_loop()
            state.stand_in = lambda settings: state.GuardState(settings, loop.time)
            return runner.run(_play(choices, state_store, full, horizon))


@contextmanager
def _unconnected_guards() -> Iterator[None]:
    """Inside, `state.stand_in` may be set, so that a `reknit.Guard` starts no thread and opens no socket."""
    integrations.install()
    with patch.object(state, "stand_in"), patch.dict(os.environ, {TOKEN_VARIABLE: "dummy"}):
        yield


async def _play(choices: Choices, state_store: StateStore, full: bool, horizon: int) -> tuple[Outcome, World]:
    world = World(choices, state_store, full=full)
    with closing(world):
        warm_up = _WARM_UP_RUNS / choices.rate + choices.run_seconds + choices.score_delay
        await world.run(warm_up, lambda: min(warm_up / 12, _LONGEST_STEP))
        if world.incidents:
            return Outcome(choices=choices, runs=len(world.visits), false_alarm=True), world
        world.begin_fault()
        trial = _Trial(world)
        to_notice = _SILENCE_SECONDS if choices.fault.strikes == "process" and choices.effect.ends_fault else 0
        await world.run(_seconds_for(choices, horizon / 2) + to_notice, trial.step, trial.is_cured_or_over)
        if world.cured_at is None:
            return Outcome(choices=choices, runs=len(world.visits), false_alarm=False), world
        settled = await world.run(_seconds_for(choices, horizon), trial.step, trial.is_settled)
        return trial.outcome(settled=settled), world


def _seconds_for(choices: Choices, runs: float) -> float:
    """The time for so many runs to begin, at ten a second at most, and for the slowest to end and be scored."""
    silence = _SILENCE_SECONDS if choices.fault.strikes == "process" and not choices.effect.ends_fault else 0
    return runs / min(choices.rate, 10) + choices.client_timeout + 1.5 * choices.score_delay + silence


class _Trial:
    """Watches a world from its fault on, as an operator would: by its incidents alone."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._choices = world.choices
        self._verdicts: dict[tuple[str, str], AppliedCure] = {}  # by lease and verdict, as each first stood
        self._truth: Truth | None = None  # found at the first `healed`, if it can no longer change

    def step(self) -> float:
        """The seconds until the next turn: about one run's gap, so that idle time costs nothing."""
        world = self._world
        gap = 5.0 if world.is_dead else 1 / self._choices.rate
        stage_began = world.cured_at or world.fault_began or 0.0
        if world.loop.time() - stage_began > _TIMED_RUNS / min(self._choices.rate, 5):
            gap *= 5
        return min(max(gap, _SHORTEST_STEP), _LONGEST_STEP)

    def is_cured_or_over(self) -> bool:
        """Whether a cure is in force, or the fault has passed so long ago that none will be."""
        world = self._world
        if world.cured_at is not None:
            return True
        return world.fault_ended is not None and world.loop.time() > world.fault_ended + _seconds_for(self._choices, 20)

    def is_settled(self) -> bool:
        """Whether more play could change no figure."""
        cures = self._cures()
        for cure in cures:
            if cure.judgement.verdict:
                self._verdicts.setdefault((cure.id, cure.judgement.verdict), cure)
        if self._truth is None and self._first("healed") and not self._has_spared_group():
            self._truth = self._find_truth()
        # Only a harmful cure has more to come after `healed`: it may yet be taken back.
        if self._truth is not None and (self._truth.kind != "worse" or self._choices.fault_runs is not None):
            return True
        if self._world.leases or any(cure.ended_at is None for cure in cures):
            return False
        # A cure that was lifted for any other reason comes back with the fault.
        return self._world.fault_ended is not None or cures[-1].judgement.verdict in ("harmful", "failed")

    def outcome(self, *, settled: bool) -> Outcome:
        """The world's outcome, once play has ended."""
        world = self._world
        assert world.cured_at is not None and world.fault_began is not None
        healed = self._first("healed")
        judged_at = [cure.verdict_at for cure in self._verdicts.values() if cure.verdict_at is not None]
        treated = [visit for visit in world.visits if visit.treated]
        first_treated = treated[0].began if treated else world.loop.time()
        return Outcome(
            choices=self._choices,
            runs=len(world.visits),
            false_alarm=False,
            truth=self._truth or self._find_truth(),
            verdicts=tuple(verdict for _, verdict in self._verdicts),
            healed_because=healed.judgement.reason if healed else None,
            fault_was_over=world.fault_ended is not None and world.fault_ended <= max(first_treated, world.cured_at),
            had_second_fault=any(what == "event: second fault" for _, what in world.log),
            taken_back=not world.leases and all(cure.ended_at is not None for cure in self._cures()),
            treated_runs=len(treated),
            settled=settled,
            fault_to_cure=world.cured_at - world.fault_began,
            cure_to_verdict=min(judged_at) - EPOCH - world.cured_at if judged_at else None,
        )

    def _cures(self) -> list[AppliedCure]:
        return [cure for incident in self._world.incidents for cure in incident.treatments]

    def _first(self, verdict: str) -> AppliedCure | None:
        return next((cure for (_, given), cure in self._verdicts.items() if given == verdict), None)

    def _find_truth(self) -> Truth:
        return truth_of(self._choices, spares_group=self._has_spared_group())

    def _has_spared_group(self) -> bool:
        """Whether the fixed sessions that the cure would hurt have been held out so far.

        If they stay so, nobody was hurt. If the cure is widened to them after `healed`, that verdict was false.
        """
        is_fixed_group = self._choices.effect.one_group and self._choices.sessions != "new"
        return is_fixed_group and not any(visit.treated and visit.in_group for visit in self._world.visits)
