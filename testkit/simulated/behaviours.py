"""How the simulated agent fares under each fault and cure. Calls within a run fail together."""

from typing import Any

from reknit.protocol import names, signs
from testkit.simulated.world import Behaviour, Call, Cures, Ending, World

HEALTHY = 0.02


def live(failure: str, *cures: Any, **policy: Any) -> dict[str, Any]:
    """A live configuration that lists these cures for one failure mode."""
    return {"policy": {"mode": "live", **policy}, "failures": {failure: {"cures": list(cures)}}}


CIRCUIT = live("tool_errors", "break_circuit")
SWITCH = {"switch_model": {"models": {"large": "small"}}}
CHEAPER = live("cost_spike", SWITCH)


def tool_run(world: World, failing: float, short_circuit: str | None = None) -> Ending:
    """A run whose tool calls fail with this chance."""
    failed = world.chance(failing)
    calls = [Call(failed, short_circuit=short_circuit) for _ in range(world.calls)]
    return Ending(tools=calls, failed=world.chance(0.5 if failed else HEALTHY))


def sick_tool(fault: float = 0.5, cured: float | None = HEALTHY) -> Behaviour:
    """An agent whose tool fails during the fault.

    `cured` is the fallback's error rate; None is a cure that changes nothing.
    """

    def behave(world: World, cures: Cures) -> Ending:
        if "break_circuit" in cures and cured is not None:
            return tool_run(world, cured, names.FALLBACK)
        return tool_run(world, fault if world.fault else HEALTHY)

    return behave


def ends_by_itself(world: World, cures: Cures) -> Ending:
    """An agent whose fault ends as the cure starts."""
    if world.cured_at is not None:
        world.fault = False
    return sick_tool()(world, cures)


def no_fallback(*, crashes: bool, score: float | None = None) -> Behaviour:
    """An agent that has nothing to use in place of its failing tool.

    `score` is what a run that had to do without the tool gets; None is a service that does not score.
    """

    def behave(world: World, cures: Cures) -> Ending:
        if "break_circuit" in cures:
            return Ending(tools=[Call(True, short_circuit=names.REFUSED)], failed=crashes, score=score)
        ending = sick_tool()(world, cures)
        if score is not None:
            ending.score = 0.2 if ending.tools[0].failed else 0.9
        return ending

    return behave


def bad_runs_finish_late(world: World, cures: Cures) -> Ending:
    """The cure turns quick failures into slow ones, so at first only good treated runs report."""
    ending = sick_tool(cured=None)(world, cures)
    if cures and ending.tools[0].failed:
        ending.slowness = 40 + 120 / world.length
    return ending


def costly(cheap_quality: float | None, *, score_delay: float = 0.0, scored: float = 1.0) -> Behaviour:
    """An agent whose runs cost five times as much during the fault.

    Nine answers in ten are good, or `cheap_quality` of the cheaper model's. None is a service without scores.
    """

    def behave(world: World, cures: Cures) -> Ending:
        cheap = "switch_model" in cures
        cost = world.random.uniform(0.008, 0.012) * (5 if world.fault else 1) / (10 if cheap else 1)
        ending = Ending(models=[Call() for _ in range(world.calls)], cost=cost, failed=world.chance(HEALTHY))
        if cheap_quality is not None and world.chance(scored):
            ending.score = float(world.chance(cheap_quality if cheap else 0.9))
            ending.score_delay = score_delay
        return ending

    return behave


def provider_down(world: World, cures: Cures) -> Ending:
    """An agent whose model fails every call during the fault, unless it is switched."""
    failed = world.chance(1.0 if world.fault and "switch_model" not in cures else HEALTHY)
    return Ending(models=[Call(failed) for _ in range(world.calls)], failed=failed)


def near_each_limit(part: float) -> Behaviour:
    """A healthy agent whose bad events come at this part of each mode's limit. A run that fails ends early."""

    def behave(world: World, cures: Cures) -> Ending:
        def bad(limit: float) -> bool:
            return world.chance(part * limit)

        def calls(sign: str) -> list[Call]:
            call = Call(bad(0.3), 20.0 if bad(0.3) else 0.05)
            if not call.failed:
                call.attributes[sign] = signs.EMPTY if bad(0.3) else signs.OK
            return [call] * world.calls

        random = world.random
        failed = bad(0.3)
        return Ending(
            tools=calls(signs.RESULT),
            models=calls(signs.ANSWER),
            failed=failed,
            slowness=0.1 if failed else 1.0,
            cost=random.uniform(0.1, 0.2) if bad(0.2) else random.uniform(0.005, 0.02),
            tokens=20_000 if bad(0.1) else random.randint(500, 4000),
            score=0.1 if bad(0.3) else 0.9,
            attributes={names.RUN_LOOPED: bad(0.05), names.RUN_DRIFTED: bad(0.1)},
        )

    return behave


FIXED_SIZES = {
    "failures": {
        "cost_spike": {"over_usd": 0.05},
        "context_overload": {"over_tokens": 8000},
        "slow_calls": {"over_seconds": 10},
    }
}
