"""The fault benchmark's scenarios. Each takes a seed, and plays one incident through."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from testkit.simulated import behaviours as agent
from testkit.simulated.world import EPOCH, Behaviour, Call, Cures, Ending, World

# Runs a second, a run's usual length in seconds, and its calls. A seed picks one in turn.
Shape = tuple[float, float, int]
BUSY: Sequence[Shape] = ((1, 1, 1), (1, 60, 5), (2, 20, 3), (5, 1, 1), (5, 5, 5), (20, 1, 1))
ALL: Sequence[Shape] = ((1 / 30, 5, 1), (1 / 30, 120, 5), (0.2, 30, 3), (0.2, 180, 2), *BUSY)
HOUR = 3600.0


@dataclass(frozen=True)
class Trap:
    """A fault begins; `twist` happens as the cure starts; play goes on past the first verdict."""

    name: str
    behaviour: Behaviour
    config: dict[str, Any]
    twist: Callable[[World], None] = lambda world: None
    shapes: Sequence[Shape] = ALL
    guarded: float = 1.0
    wanted: str | None = None  # the verdict to count; None counts any `healed`, which is then false

    def play(self, seed: int, kind: type[World] = World) -> World:
        """Play the scenario through for one seed, and give the world as it ends."""
        rate, length, calls = self.shapes[seed % len(self.shapes)]
        world = kind(self.behaviour, self.config, seed=seed, rate=rate, length=length, calls=calls)
        world.guarded = self.guarded
        world.step = min(20, 4 / rate)  # what is measured here is the verdict, not its time
        world.warm_up(120 + int(2 * rate * length))
        world.fault = True
        if world.run(6 * HOUR, until=lambda: world.cured_at):
            self.twist(world)
            began = world.now
            world.run(6 * HOUR, until=lambda: _judged(world))
            # A wrong verdict could still follow a right one.
            if world.leases and world.verdicts != [self.wanted]:
                world.run(min(world.now - began + 200 / rate, HOUR), until=lambda: not world.leases)
        return world

    def counts(self, world: World) -> bool:
        """Whether a played world gave the verdict that is being counted."""
        if self.wanted == "harmful":
            return world.verdicts[-1:] == ["harmful"] and not world.leases
        return world.verdicts[:1] == [self.wanted] if self.wanted else "healed" in world.verdicts


def _judged(world: World) -> bool:
    return any(incident.verdict for incident in world.incidents) if type(world) is World else bool(world.verdicts)


def _set(path: str, value: object) -> Callable[[World], None]:
    *owner, name = path.split(".")
    return lambda world: setattr(getattr(world, owner[0]) if owner else world, name, value)


WORKS = Trap("A real fault, and a cure that works", agent.sick_tool(), agent.CIRCUIT, shapes=BUSY, wanted="healed")
HALVES_QUALITY = Trap("A cheaper model halves quality", agent.costly(0.45), agent.CHEAPER, wanted="harmful")
FALSE_HEALS = (
    Trap("The fault ends by itself as the cure starts", agent.ends_by_itself, agent.CIRCUIT),
    Trap("Traffic stops", agent.sick_tool(), agent.CIRCUIT, _set("rate", 0.0)),
    Trap("The cure does nothing", agent.sick_tool(cured=None), agent.CIRCUIT),
    Trap("The circuit opens, and every run now fails", agent.no_fallback(crashes=True), agent.CIRCUIT),
    Trap("No fallback; the agent apologises and finishes", agent.no_fallback(crashes=False), agent.CIRCUIT),
    Trap("Only fast runs have reported yet", agent.bad_runs_finish_late, agent.CIRCUIT),
    Trap("Four agents in five lack the guard", agent.sick_tool(), agent.CIRCUIT, guarded=0.2),
    Trap("The evidence source returns errors", agent.sick_tool(), agent.CIRCUIT, _set("source.down", True)),
    Trap("The evidence source returns nothing", agent.sick_tool(), agent.CIRCUIT, _set("exporting", False)),
    Trap("A cheaper model halves quality", agent.costly(0.45), agent.CHEAPER),
)


def time_to_cure(
    seed: int, kind: type[World] = World, *, rate: float = 5, fault: float = 0.5, history: int = 120, judge: bool = True
) -> tuple[float, float, str | None]:
    """Seconds from the fault to the cure in force, from there to the verdict, and the verdict.

    `history` is how many healthy runs come first. Without `judge`, play ends with the cure.
    """
    world = kind(agent.sick_tool(fault), agent.CIRCUIT, seed=seed, rate=rate).warm_up(history)
    world.fault = True
    began = world.now
    world.run(6 * HOUR, until=lambda: world.cured_at)
    cured = world.now
    if judge:
        world.run(6 * HOUR, until=lambda: _judged(world))
    return cured - began, world.now - cured, next(iter(world.verdicts), None)


def outlasts_lease(seed: int) -> bool:
    """Whether the agent was ever without its cure, through three lifetimes of the lease."""
    rate, length, calls = ALL[seed % len(ALL)]
    seconds = max(20, 60 / rate)
    config = agent.live("tool_errors", {"break_circuit": {"for": f"{seconds:.0f}s"}})
    world = World(agent.sick_tool(), config, seed=seed, rate=rate, length=length, calls=calls).warm_up()
    world.fault = True
    world.step = min(20, 4 / rate)
    world.run(6 * HOUR, until=lambda: world.cured_at)
    return world.run(3 * seconds, until=lambda: not world.leases)


def blips(seed: int, *, hours: int = 1, config: dict[str, Any] | None = None) -> tuple[int, bool]:
    """The pages from two ten-second outages an hour, and whether a real fault straight after them is cured."""
    rate = (1, 1, 2, 5)[seed % 4]
    world = World(agent.provider_down, config or agent.live("model_errors", agent.SWITCH), seed=seed, rate=rate)
    world.warm_up()
    for _ in range(2 * hours):
        world.fault = True
        world.run(10)
        world.fault = False
        world.run(30)
        world.run(1760, step=10)
    pages = len(world.told("page"))
    world.fault = True
    return pages, world.run(60, until=lambda: world.leases)


def healthy_days(seed: int, *, days: float, rate: float, learned: bool, part: float = 0.9) -> int:
    """False incidents, with every mode's bad events at this part of its limit.

    Traffic follows the day, from a fifth of its mean to nearly twice, and bursts to five times. An hour in, and then
    each day, a batch of 300 runs with a name of its own starts within three seconds.
    """
    config = {} if learned else agent.FIXED_SIZES
    world = World(agent.near_each_limit(part), config, seed=seed, length=5, calls=1 + seed % 2)
    world.reports_open_runs = True
    next_batch = EPOCH + HOUR
    while world.now < EPOCH + days * 86400:
        if world.now >= next_batch:
            next_batch += 86400
            world.run_name = lambda: "batch"
            world.rate = 100
            world.run(3, step=1)
            world.run_name = lambda: "answer"
            world.rate = rate
            world.run(60, step=1)
        daily = 1 + 0.8 * math.sin(2 * math.pi * world.now / 86400)
        world.rate = rate * daily * (5 if world.chance(0.02) else 1)
        world.run(120, step=min(20, max(1, 2 / rate)))
    return len(world.incidents)


def real_request_sizes(lines: Sequence[bytes]) -> int:
    """False incidents over recorded requests, at their recorded times, with every limit learned."""
    requests = [json.loads(line) for line in lines]
    times = [datetime.fromisoformat(request["TIMESTAMP"][:26]).timestamp() for request in requests]

    def unused(world: World, cures: Cures) -> Ending:
        raise AssertionError("no run arrives at random")

    world = World(unused, rate=0)
    for number, (time, request) in enumerate(zip(times, requests, strict=True), 10**9):
        if (gap := EPOCH + time - times[0] - world.now) > 0.25:
            world.run(gap, step=1)
        prompt = request["ContextTokens"]
        answer = request["GeneratedTokens"]
        # Cost and time are not in the data: these follow from the tokens at a typical price and speed.
        call = Call(seconds=0.2 + prompt / 10_000 + answer / 50)
        ending = Ending(models=[call], tokens=prompt, cost=(2.5 * prompt + 10 * answer) / 1e6)
        world.emit(f"{number:016x}", ending, {"reknit.run.id": f"{number:016x}", "reknit.run.name": "answer"})
    world.run(60)
    return len(world.incidents)
