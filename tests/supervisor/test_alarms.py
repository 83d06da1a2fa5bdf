"""An alarm is about a change: what must raise one, and what must not."""

from dataclasses import replace
from functools import partial
from itertools import count, permutations, repeat
from math import exp
from statistics import median

import msgspec
import pytest

from reknit.measures.modes import cost_spike, slow_calls
from reknit.protocol import names, signs
from reknit.protocol.leases import Pull
from reknit.supervisor.detection.baseline import Baseline, size_series
from reknit.supervisor.detection.cusums import CusumTests
from reknit.supervisor.detection.healthy_values import HealthyValues
from testkit.simulated import behaviours as agent
from testkit.simulated import scenarios
from testkit.simulated.world import EPOCH, SERVICE, Call, Ending, World
from testkit.telemetry import guarded_run
from tests.supervisor.worlds import judged, opened, sick

CANCELLED = {names.BLAMELESS: signs.CANCELLED, signs.ENDING: signs.CANCELLED}
ABANDONED = {names.BLAMELESS: signs.CANCELLED, signs.ENDING: signs.ABANDONED}


def found(world):
    return [(incident.failure, incident.target) for incident in world.incidents]


def failing(share):
    return lambda world, cures: Ending(tools=[Call(world.chance(share(world)))])


@pytest.mark.parametrize("shares", [(0, 0, 0, 0, 1, 1), (0, 0, 0, 0, 0, 1), (0, 0.2, 0.2, 0.5, 1, 1), (1,) * 6])
@pytest.mark.parametrize("length", [1, 3, 6])
def test_evidence_of_a_rise_has_a_mean_of_at_most_one_over_every_order_of_the_same_units(shares, length):
    tests = CusumTests(0.3, True)
    orders = list(permutations(shares))
    totals = [0.0, 0.0]
    for order in orders:
        scores = [100.0, 100.0]  # far from the floor at zero
        for index in range(len(order) - length, len(order)):
            scores = tests.add(scores, order[index], sum(order[: index + 1]) / (index + 1))
        totals = [total + exp(score - 100) for total, score in zip(totals, scores, strict=True)]
    assert max(totals) / len(orders) <= 1 + 1e-9


@pytest.mark.parametrize("limit", [0.01, 0.05, 0.3, 0.7, 0.99])
def test_evidence_of_being_over_the_limit_gains_nothing_at_the_limit(limit):
    bad, good = (CusumTests(limit, False).add([100.0] * 6, share, 0.5)[2:] for share in (1, 0))
    for up, down in zip(bad, good, strict=True):
        assert up > 100 and limit * exp(up - 100) + (1 - limit) * exp(down - 100) == pytest.approx(1)


@pytest.mark.parametrize(("share", "incidents"), [(0.25, 0), (0.29, 0), (0.42, 1)])
def test_a_steady_rate_is_healthy_however_near_its_limit_and_a_fault_over_it(share, incidents):
    world = World(failing(lambda world: share), {})
    world.run(800, step=5)
    assert len(world.incidents) == incidents


def test_a_rise_to_under_the_limit_becomes_the_healthy_rate_and_an_outage_is_still_found():
    share = 0.0
    world = World(failing(lambda world: share), {}).warm_up(1000)
    share = 0.18
    assert not world.run(400, step=5, until=lambda: world.incidents)
    share = 1.0
    assert opened(world, 5).failure == "tool_errors"


def test_a_clean_record_makes_a_few_failures_enough_and_survives_a_restart(state_store):
    world = World(failing(lambda world: world.fault), {}, rate=1 / 30, state_store=state_store)
    world.run(30 * 400, step=600)
    world.restart()
    world.fault = True
    assert opened(world, 900).before.units <= 5


@pytest.mark.parametrize("seed", range(4))
def test_retries_do_not_hide_a_tool_that_fails_half_its_calls(seed):
    def behave(world, cures):
        calls = [Call(world.fault and world.chance(0.5))]
        while calls[-1].failed and len(calls) < 3:
            calls.append(Call(world.chance(0.5)))
        return Ending(tools=calls)

    assert opened(sick(behave, {}, seed=seed), 60).failure == "tool_errors"


def test_each_run_name_has_its_own_healthy_rate():
    world = World(failing(lambda world: 0.28 if world.run_name() == "import" else 0.0), {}).warm_up(1500)
    for name in ("import", "answer") * 3:
        world.run_name = lambda name=name: name
        world.run(60, step=2)
    assert world.incidents == []


def hanging(attributes, seconds):
    def behave(world, cures):
        if world.fault:
            return Ending(models=[Call(seconds=seconds, attributes=attributes)], attributes=attributes)
        return Ending(models=[Call(seconds=world.random.uniform(1, 4))])

    return behave


@pytest.mark.parametrize("config", [{}, {"failures": {"slow_calls": {"over_seconds": 30}}}], ids=["learned", "set"])
@pytest.mark.parametrize("attributes", [CANCELLED, {names.BLAMELESS: signs.CANCELLED}], ids=["sign", "older guard"])
def test_a_call_that_hangs_until_it_is_cancelled_is_slow_even_under_the_threshold(attributes, config):
    world = World(hanging(attributes, 5), config).warm_up(150)
    world.fault = True
    world.run(30)
    assert found(world) == [("slow_calls", "large")]


@pytest.mark.parametrize(("attributes", "seconds"), [(CANCELLED, 0.5), (ABANDONED, 20)], ids=["left early", "dropped"])
def test_a_caller_who_leaves_is_no_fault_of_the_model(attributes, seconds):
    world = sick(hanging(attributes, seconds), {})
    world.run(60, step=1)
    assert world.incidents == []


@pytest.mark.parametrize("broken", ["tenant", "others"])
def test_a_heavy_session_neither_hides_its_own_outage_nor_drowns_that_of_the_rest(broken):
    def session():
        world.current = "tenant" if world.chance(0.8) else "others"
        return "tenant" if world.current == "tenant" else f"chat-{world.now}"

    def behave(world, cures):
        failed = world.fault and world.current == broken
        return Ending(tools=[Call(failed)], failed=failed)

    world = World(behave, {})
    world.session = session
    world.warm_up(300).fault = True
    world.run(30)
    assert found(world) == [("tool_errors", "search")]
    assert world.incidents[0].before.share > 0.5


def by_name(world, cures):
    times = 15 if world.run_name().startswith("nightly") else 1
    times *= 4 if world.fault else 1
    return Ending(models=[Call(seconds=0.5 * times)], tokens=400 * times, cost=0.001 * times)


def test_a_nightly_batch_is_not_a_swollen_chat_and_has_a_threshold_of_its_own():
    world = World(by_name, {}).warm_up()
    world.run_name = lambda: "nightly"
    world.run(45, step=1)
    assert world.incidents == []
    world.fault = True
    incident = opened(world)
    assert (incident.failure, incident.threshold) == ("context_overload", 9000)


def test_calls_are_judged_by_their_runs_name_where_only_its_own_span_has_it():
    world = World(by_name, {})
    add = world.source.add

    def without_name(span, now):
        kept = {key: value for key, value in span.attributes.items() if key != names.RUN_NAME or span.closes_run}
        add(replace(span, attributes=kept), now)

    world.source.add = without_name
    world.warm_up().run_name = lambda: "nightly"
    world.run(45, step=1)
    assert world.incidents == []


def test_run_names_that_differ_by_an_id_are_learned_as_one():
    numbers = count(1000)
    world = World(lambda world, cures: Ending(tools=[Call(seconds=5 if world.fault else 0.1)]), {})
    world.run_name = lambda: f"GET /orders/{next(numbers)}"
    world.warm_up().fault = True
    assert opened(world, 20).failure == "slow_calls"


@pytest.mark.parametrize(("ids", "target"), [(count(1000), "order #"), (repeat(2024), "order 2024")])
def test_runs_whose_names_differ_by_an_id_are_one_target_of_an_alarm_and_its_cure(ids, target):
    def behave(world, cures):
        return Ending(models=[Call()], cost=0.1 if world.fault and not cures else 0.01)

    world = World(behave, agent.CHEAPER)
    world.run_name = lambda: f"order {next(ids)}"
    world.warm_up().fault = True
    incident = judged(world)
    assert (incident.failure, incident.target, incident.verdict) == ("cost_spike", target, "healed")


@pytest.mark.parametrize("healthy_runs", [12, 40, 95])
@pytest.mark.parametrize("calls", [1, 6])
def test_a_large_rise_on_thin_traffic_is_found_from_few_values(healthy_runs, calls):
    def behave(world, cures):
        times = world.random.uniform(0.5, 1.5) * (72 if len(world.endings) >= healthy_runs else 1)
        return Ending(cost=0.01 * times) if calls == 1 else Ending(tools=[Call(seconds=0.1 * times)] * calls)

    world = World(behave, {}, rate=3 / 60)
    world.endings = []
    incident = opened(world, 4000)
    assert incident.failure == ("cost_spike" if calls == 1 else "slow_calls")
    assert len(world.endings) < healthy_runs + 20


@pytest.mark.parametrize("seed", range(6))
def test_a_tail_that_the_first_values_missed_is_learned_rather_than_alarmed_at(seed):
    def behave(world, cures):
        return Ending(tokens=30_000 if len(world.endings) > 12 and world.chance(0.15) else 500)

    world = World(behave, {}, seed=seed)
    world.endings = []
    world.run(60, step=2)
    assert world.incidents == []


def test_sizes_that_format_1_stored_for_all_runs_serve_the_run_names_that_it_knew():
    series = {"blocks": [[1.0] * 99 + [2.0]], "pending": [[5.0, 1.0]], "count": 100, "p99": 2.0}
    stored = {
        "series": dict.fromkeys(["size slow_calls/tool search", "size cost_spike/run chat", "duration chat"], series)
    }
    baseline = msgspec.json.decode(msgspec.json.encode(stored), type=Baseline)
    baseline = msgspec.json.decode(msgspec.json.encode(baseline), type=Baseline)
    measure = slow_calls.OF_TOOLS
    assert baseline.threshold(size_series(measure, "search", "chat"), measure) == 3
    assert baseline.threshold(size_series(measure, "search", "nightly"), measure) is None
    assert baseline.threshold(size_series(cost_spike.BY_RUN, "chat", "chat"), cost_spike.BY_RUN) == 3
    assert (baseline.get("duration chat").seen, baseline.mean("duration chat")) == (101, 1.01)


@pytest.mark.parametrize("seed", range(2))
def test_quick_failures_that_lead_a_batch_and_slow_runs_that_trail_a_burst_are_no_fault(seed):
    world = World(agent.near_each_limit(0.9), agent.FIXED_SIZES, seed=seed, rate=1, length=8).warm_up(150)
    for _ in range(2):
        world.rate = 200
        world.run(2, step=0.5)
        world.rate = 1
        world.run(60, step=0.5)
    assert world.incidents == []


def test_a_batchs_second_night_is_not_judged_by_the_quickest_runs_of_its_first():
    def behave(world, cures):
        failed = world.chance(0.27)
        return Ending(failed=failed, slowness=0.1 if failed else 1)

    world = World(behave, {}, rate=1, length=5).warm_up(30)
    world.run_name = lambda: "batch"
    for _ in range(3):
        world.rate = 100
        world.run(2.8, step=0.5)
        world.rate = 0
        world.run(30, step=1)
    assert world.incidents == []


def test_a_batch_that_really_fails_at_once_is_found_though_nothing_follows_it():
    world = sick(lambda world, cures: Ending(failed=world.fault, slowness=0.01 if world.fault else 1), {}, length=5)
    world.rate = 300
    world.run(0.5)
    world.rate = 0
    assert opened(world, 30).failure == "run_failures"


@pytest.mark.parametrize(("late", "clock_behind", "incidents"), [(7 * 86400, 0, 0), (600, 0, 1), (86400, 86400, 1)])
def test_telemetry_that_arrives_late_is_history_unless_a_clock_explains_it(late, clock_behind, incidents):
    world = World(agent.sick_tool(), {}, rate=0)
    world.supervisor.report(Pull(agent="a", service="shop", environment="default", sent_at=world.now - clock_behind))
    for runs in (1, 100):
        for span in (span for _ in range(runs) for span in guarded_run(tool_fails=True, start=world.now - late)):
            world.source.add(replace(span, received=world.now), world.now)
        world.run(10)
    assert len(world.incidents) == incidents
    assert any("as history" in warning for warning in world.supervisor.warnings()) == (not incidents)


@pytest.mark.parametrize(("runs", "open_runs"), [(5, 1), (120, 1), (5, 8)])
def test_a_run_that_is_still_open_is_no_silence_for_an_hour(runs, open_runs):
    world = World(agent.sick_tool(), {}).warm_up(runs)
    world.rate = 0
    world.run(2)
    world.hung = open_runs
    assert not world.run(3500, step=10, until=lambda: world.incidents)
    assert world.run(200, step=10, until=lambda: world.incidents)


@pytest.mark.parametrize("child", [{}, {"runs_open": 1}, {"runs_started": 40}], ids=["idle", "forked in a run", "busy"])
def test_a_job_that_said_goodbye_is_not_silent_though_its_children_did_not(child):
    world = World(agent.sick_tool(), {}).warm_up()
    world.rate = 0
    world.run(2, step=1)
    world.supervisor.report(Pull(agent="child", service=SERVICE, environment="default", **child))
    world.pull(leaving=True)
    world.pulling = False
    world.run(7200, step=20)
    assert world.incidents == []


def test_one_workers_goodbye_does_not_excuse_the_others():
    world = World(agent.sick_tool(), {}).warm_up()
    world.supervisor.report(Pull(agent="other", service=SERVICE, environment="default", runs_started=9, leaving=True))
    world.run(15)
    world.rate = 0
    world.pulling = False
    assert opened(world).failure == "telemetry_silence"


def test_status_says_what_is_still_being_learned():
    world = World(agent.sick_tool(), {}, rate=1)
    world.run(6)
    assert "cannot alarm until more values are seen: slow_calls on search in answer (" in " ".join(
        world.supervisor.learning()
    )
    world.run(40)
    learning = " ".join(world.supervisor.learning())
    assert "cannot alarm" not in learning and "a large rise" in learning and "cost_spike on answer" in learning
    world.run(100)
    assert world.supervisor.learning() == []


def test_a_total_outage_at_two_runs_a_minute_is_cured_within_minutes_of_a_clean_record():
    times = [scenarios.time_to_cure(seed, rate=1 / 30, fault=1, history=300, judge=False)[0] for seed in range(9)]
    assert sorted(times)[7] <= 300


@pytest.mark.parametrize(("seconds", "incidents"), [(20, [("run_failures", "answer")]), (0.1, [])])
def test_runs_that_hang_outside_any_call_until_they_are_cancelled_have_failed(seconds, incidents):
    def behave(world, cures):
        if world.fault:
            return Ending(slowness=seconds, attributes={names.BLAMELESS: signs.CANCELLED})
        return Ending(models=[Call()])

    world = sick(behave, {}, length=1)
    world.run(60, step=1)
    assert found(world) == incidents


def quick_failures(share):
    def behave(world, cures):
        failed = world.chance(share)
        return Ending(failed=failed, slowness=0.001 if failed else 1)

    return behave


@pytest.mark.parametrize("length", [8, 100])
@pytest.mark.parametrize("pull_every", [0.5, 10])
def test_a_new_service_is_not_judged_by_the_quick_failures_that_end_first(length, pull_every):
    world = World(quick_failures(0.25), {}, rate=400 / length, length=length)
    world.reports_open_runs = True
    world.pulling = False
    while world.now < EPOCH + 3 * length:
        world.pull()
        world.run(pull_every, step=0.5)
    assert world.incidents == []


@pytest.mark.parametrize(("share", "seconds"), [(1.0, 5), (0.6, 60)])
def test_a_new_service_that_really_fails_is_found(share, seconds):
    world = World(quick_failures(share), {}, rate=10, length=8)
    world.reports_open_runs = True
    assert opened(world, seconds).failure == "run_failures"


def test_with_no_history_a_fault_in_half_the_runs_takes_about_a_hundred():
    def runs_needed(seed):
        world = World(failing(lambda world: 0.5), {}, seed=seed)
        world.endings = []
        assert world.run(200, step=1, until=lambda: world.incidents)
        return len(world.endings)

    assert median(map(runs_needed, range(9))) <= 120


@pytest.mark.parametrize("sessions", ["pool", "heavy"])
def test_where_runs_stand_in_for_sessions_so_does_their_healthy_record(sessions):
    def behave(world, cures):
        empty = world.chance(0.6 if world.fault else 0.1)
        return Ending(tools=[Call(attributes={signs.RESULT: signs.EMPTY if empty else signs.OK})])

    for seed in range(4):
        world = World(behave, {}, seed=seed)
        pool = partial(world.random.randrange, 12 if sessions == "pool" else 10**9)
        world.session = lambda world=world, pool=pool: (
            "t" if sessions == "heavy" and world.chance(0.85) else f"s{pool()}"
        )
        world.warm_up(130).fault = True
        assert opened(world, 30).failure == "empty_results"


def swollen(names_swollen):
    def behave(world, cures):
        tokens = 6000 if world.current == "batch" else 400
        tokens *= 8 if world.fault and world.current in names_swollen else 1
        if trim := cures.get("trim_context"):
            tokens = min(tokens, trim.params["max_tokens"])
        return Ending(models=[Call()], tokens=tokens, attributes={"name": world.current})

    def run_name():
        world.current = world.random.choice(["chat", "chat", "chat", "voice", "batch"])
        return world.current

    world = World(behave, agent.live("context_overload", "trim_context"))
    world.run_name = run_name
    world.warm_up(600).fault = True
    world.endings = []
    return world


def prompts_of(world, name):
    return {ending.tokens for _, ending in world.endings if ending.attributes["name"] == name}


def test_trimming_a_swollen_chat_spares_a_healthy_batch_on_the_same_model():
    world = swollen({"chat"})
    assert judged(world).verdict == "healed"
    assert (prompts_of(world, "chat"), prompts_of(world, "batch")) == ({3200, 480}, {6000})


def test_a_run_name_that_swells_later_is_trimmed_too_but_never_below_its_healthy_size():
    names_swollen = {"chat"}
    world = swollen(names_swollen)
    judged(world)
    names_swollen |= {"voice", "batch"}
    world.run(30)
    assert (min(prompts_of(world, "batch")), 480 in prompts_of(world, "voice")) == (6000, True)


def test_the_block_in_which_slowness_began_does_not_make_it_the_healthy_size():
    measure = slow_calls.MODE.measures[0]
    values = HealthyValues()
    for number in range(600):
        values.add_size(8.0 if number >= 280 and number % 2 else 1.0, number, measure.size, measure.limit)
    assert values.threshold(measure.size) == 1.5
