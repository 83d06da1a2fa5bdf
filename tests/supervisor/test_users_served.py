"""A verdict is about what users got: a cure that moves the failure elsewhere is not `healed`."""

from dataclasses import replace
from itertools import count, permutations

import pytest

from reknit.protocol import names, signs
from reknit.protocol.leases import Lease, Start, held_out
from reknit.supervisor.detection import served
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.incidents.report import markdown
from testkit.simulated import behaviours as agent
from testkit.simulated.world import Call, Ending, World
from testkit.telemetry import span
from testkit.worlds.choices import Choices, draw
from testkit.worlds.play import play
from tests.supervisor.worlds import judged, opened, sick

TOOL = {"fault_name": "tool errors", "fault_share": 0.6, "cure": "break_circuit"}
SLOW = {"fault_name": "slow model", "fault_share": 1.0}
MOVED = {
    "users time out": Choices(effect_name="hangs", harm_share=0.75, has_deadline=True, scores="every run"),
    "it fails fast": Choices(effect_name="fails fast", on_error="apologises", **SLOW),
    "an empty fallback": Choices(effect_name="blanks", on_error="retries", **TOOL),
    "an error in disguise": Choices(effect_name="blanks", variant=3, on_error="retries", **TOOL),
    "a heavy session fails": Choices(effect_name="hurts one group", sessions="heavy tenant", variant=1, **TOOL),
    "more steps": Choices(effect_name="takes more steps", scores="every run", **SLOW),
    "the switch is ignored": Choices(effect_name="is ignored", fault_name="cost spike", fault_share=1.0),
}
SLOW_MODEL = agent.live("slow_calls", agent.SWITCH)


def test_a_second_fault_does_not_excuse_a_cure_for_slowness_that_is_slower():
    outcome, _ = play(draw(2000018))
    assert set(outcome.verdicts) == {"failed"}


def test_a_cure_that_seems_to_serve_fewer_than_its_holdout_is_not_healed_and_its_price_pages_twice_at_most():
    outcome, world = play(draw(2000618), horizon=350)
    assert "healed" not in outcome.verdicts
    assert 0 < sum(incident.failure == "cost_spike" for incident in world.incidents) <= 2


def test_an_outside_action_answers_for_a_fault_that_begins_under_it():
    outcome, _ = play(draw(2000599))
    assert set(outcome.verdicts) == {"improved"}


def notices(world):
    return [notice.body["text"] for notice in world.told("notice")]


@pytest.mark.parametrize("case", MOVED)
def test_a_cure_that_moves_the_failure_is_taken_back(case):
    outcome, world = play(MOVED[case])
    assert set(outcome.verdicts) in ({"harmful"}, {"failed"})
    assert not any(incident.in_force for incident in world.incidents)


def test_with_no_scores_the_verdict_says_what_it_could_not_see():
    _, world = play(Choices(effect_name="answers wrongly"))
    [incident] = world.incidents
    found = incident.treatments[0].judgement
    assert found.verdict == "healed"
    assert "Answers were not checked" in found.reason
    assert found.unchecked == ("whether answers are right",)
    assert "Not checked: whether answers are right." in markdown(incident)


def test_with_no_scores_a_fallback_sends_a_notice():
    world = sick()
    judged(world)
    assert "check the answers" in notices(world)[0]


def slow_model(cured):
    def behave(world, cures):
        return cured(world) if cures else Ending(models=[Call(seconds=2 if world.fault else 0.3)])

    return sick(behave, SLOW_MODEL)


def test_runs_that_are_cancelled_count_with_a_guard_that_stamps_no_signs():
    def cured(world):
        return Ending(models=[Call()], attributes={names.BLAMELESS: "cancelled"} if world.chance(0.5) else {})

    found = judged(slow_model(cured)).treatments[0].judgement
    assert found.verdict == "harmful"
    assert "answer was cancelled" in found.reason


def test_users_who_leave_as_often_as_ever_are_no_fault_of_the_cure():
    def behave(world, cures):
        stamps = {names.BLAMELESS: "cancelled"} if world.chance(0.3) else {}
        return replace(agent.sick_tool()(world, cures), attributes=stamps)

    assert judged(sick(behave)).verdict == "healed"


@pytest.mark.parametrize(("empty_under_cure", "healed"), [(0.3, True), (1.0, False)])
def test_an_empty_result_counts_as_far_as_it_exceeds_the_healthy_share(empty_under_cure, healed):
    def behave(world, cures):
        failed = world.fault and not cures and world.chance(0.5)
        empty = not failed and world.chance(empty_under_cure if cures else 0.3)
        return Ending(tools=[Call(failed, attributes={signs.RESULT: signs.EMPTY} if empty else {})])

    assert (judged(sick(behave)).verdict == "healed") == healed


def test_quicker_calls_in_a_slower_run_have_failed():
    world = slow_model(lambda world: Ending(models=[Call(seconds=0.3)] * 12))
    found = judged(world).treatments[0].judgement
    assert (found.verdict, world.leases) == ("failed", {})
    assert "no quicker" in found.reason
    assert (found.treated.steps, found.holdout.steps) == (12, 1)


def test_where_users_were_not_served_a_dearer_cure_heals_and_states_its_price():
    def behave(world, cures):
        return replace(agent.provider_down(world, cures), cost=0.03 if cures else 0.01)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    found = judged(world).treatments[0].judgement
    assert found.verdict == "healed"
    assert "A run costs $0.0300, 3.0 times as much as in healthy times." in found.reason
    world.run(30)
    assert sum("over the limit of 20% for cost_spike" in text for text in notices(world)) == 1


@pytest.mark.parametrize(("answered", "verdict"), [("small-2024-07-18", "healed"), ("large-2024-11-20", "failed")])
def test_a_saving_counts_only_if_the_reply_names_the_cheaper_model(answered, verdict):
    def behave(world, cures):
        reply = {names.REQUEST_MODEL: "small", names.RESPONSE_MODEL: answered} if cures else {}
        return replace(agent.costly(None)(world, cures), models=[Call(attributes=reply)])

    assert judged(sick(behave, agent.CHEAPER)).verdict == verdict


def test_a_cure_whose_requests_are_refused_has_failed():
    def behave(world, cures):
        refused = {names.REFUSED_LEASES: ",".join(lease.id for lease in cures.values())}
        return replace(agent.costly(None)(world, cures), attributes=refused)

    found = judged(sick(behave, agent.CHEAPER)).treatments[0].judgement
    assert (found.verdict, "provider refused" in found.reason) == ("failed", True)


def test_a_service_with_no_guard_is_offered_none_of_a_guards_cures():
    world = World(agent.sick_tool(), agent.CIRCUIT)
    add = world.source.add

    def from_another_instrumentor(span, now):
        add(
            replace(span, attributes={key: value for key, value in span.attributes.items() if key != names.RUN_ID}), now
        )

    world.source.add = from_another_instrumentor
    world.pulling = False
    world.warm_up().fault = True
    incident = opened(world)
    assert (incident.cure, incident.proposal) == (None, None)
    assert "break_circuit needs a guard in support" in incident.refusal


def pool_of_four(**options):
    world = World(agent.sick_tool(1.0), agent.CIRCUIT, **options)
    world.session = lambda: f"worker-{world.random.randrange(4)}"
    world.warm_up().fault = True
    return world


@pytest.mark.parametrize("blip", [4, 30])
def test_with_a_fixed_pool_of_sessions_the_circuit_closes_after_a_blip(blip):
    world = pool_of_four()
    world.run(blip)
    assert [lease.by_run for lease, _ in world.leases.values()] == [True]
    world.fault = False
    assert world.run(120, until=lambda: not world.leases)
    assert world.told("page") == []


def test_guards_that_cannot_split_by_run_are_compared_before_with_after(monkeypatch):
    under = Start.under
    monkeypatch.setattr(Start, "under", lambda *start: replace(under(*start), by_run=()))
    monkeypatch.setattr(Lease, "holds_out", lambda lease, _, session: held_out(lease.id, session, lease.holdout))
    found = judged(pool_of_four()).treatments[0].judgement
    assert (found.verdict, found.design) == ("healed", "before_after")


def test_thin_traffic_gets_a_probe_so_that_the_cure_ends_with_the_fault():
    world = sick(agent.sick_tool(0.9), rate=1 / 300)
    world.step = 120
    assert judged(world, 86400).treatments[0].judgement.design == "before_after"
    assert [lease.holdout for lease, _ in world.leases.values()] == [0.05]


def test_a_heavy_session_that_comes_after_the_verdict_and_fails_under_the_cure():
    def behave(world, cures):
        return replace(agent.sick_tool()(world, cures), failed=bool(cures) and world.current == "tenant")

    def session():
        world.current = "tenant" if world.verdicts and world.chance(0.7) else f"chat-{world.now}"
        return world.current

    world = World(behave, agent.CIRCUIT)
    world.session = session
    world.warm_up().fault = True
    judged(world, count=2)
    assert (world.verdicts, world.leases) == (["healed", "harmful"], {})


def test_a_restart_that_ends_a_silence_is_kept_though_half_the_runs_then_fail(monkeypatch):
    monkeypatch.setenv("REKNIT_CURE_TOKEN", "token")
    config = agent.live("telemetry_silence", {"call_webhook": {"url": "http://127.0.0.1:9/"}})
    world = sick(lambda world, cures: Ending(failed=world.fault and world.chance(0.5)), config, rate=2)
    world.exporting, world.fault, world.step = False, False, 5
    opened(world)
    world.exporting, world.fault = True, True
    assert judged(world).verdict == "improved"


def test_healed_stands_through_a_second_fault_that_strikes_both_sides():
    def behave(world, cures):
        stamps = {names.RUN_DRIFTED: bool(world.verdicts) and world.chance(0.5)}
        return replace(agent.sick_tool()(world, cures), attributes=stamps)

    world = sick(behave)
    judged(world)
    world.run(120)
    assert (world.verdicts, world.incidents[0].verdict, world.incidents[1].failure) == (
        ["healed"],
        "healed",
        "plan_drift",
    )


@pytest.mark.parametrize("seed", [2, 6, 10])
def test_healed_stands_when_scores_fall_on_both_sides_and_the_holdouts_lost_runs_have_none(seed):
    def behave(world, cures):
        if not cures and world.fault and world.chance(0.6):
            return Ending(tools=[Call(True)], failed=True)
        is_wrong = bool(world.verdicts) and world.now > world.cured_at + 60 and world.chance(0.6)
        return Ending(tools=[Call(short_circuit=names.FALLBACK if cures else None)], score=float(not is_wrong))

    world = sick(behave, seed=seed, rate=10)
    judged(world)
    world.run(150, step=1)
    assert world.verdicts == ["healed"]


def test_runs_from_before_any_agent_had_the_lease_do_not_count_against_its_coverage():
    world = sick(rate=20)
    world.pulling = False
    opened(world)
    world.run(8)
    world.pulling = True
    judged(world)
    assert world.verdicts == ["healed"]


def test_healed_is_withdrawn_when_answers_go_bad_under_a_total_outage():
    def behave(world, cures):
        stamps = {signs.RUN_SERVED: False, signs.RUN_UNSERVED: signs.BAD_ANSWER} if cures and world.verdicts else {}
        return replace(agent.provider_down(world, cures), attributes=stamps)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    [applied] = judged(world, count=2).treatments
    assert (world.verdicts, applied.earlier_trials[0].verdict) == (["healed", "failed"], "healed")


def search_with_fallback(is_empty, fault=0.5):
    def behave(world, cures):
        if not cures:
            failed = world.fault and world.chance(fault)
            return Ending(tools=[Call(failed, attributes={} if failed else {signs.RESULT: signs.OK})], failed=failed)
        result = signs.EMPTY if is_empty(world) else signs.OK
        return Ending(tools=[Call(short_circuit=names.FALLBACK, attributes={signs.RESULT: result})])

    return behave


@pytest.mark.parametrize(("is_empty", "verdict"), [(False, "healed"), (True, "harmful")])
def test_runs_whose_names_hold_ids_are_judged(is_empty, verdict):
    numbers = count(1000)
    world = World(search_with_fallback(lambda world: is_empty), agent.CIRCUIT)
    world.run_name = lambda: f"order {next(numbers)}"
    world.warm_up().fault = True
    assert judged(world).verdict == verdict


def test_a_run_name_that_first_comes_under_the_cure_is_measured_too():
    world = sick(search_with_fallback(lambda world: world.run_name() == "report"))
    assert judged(world).verdict == "healed"
    world.run_name = lambda: "report"
    assert world.run(300, until=lambda: "harmful" in world.verdicts)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("empty", [0, 0.5])
def test_a_fault_that_was_there_from_the_first_run_is_not_the_healthy_level(empty, seed):
    world = World(search_with_fallback(lambda world: world.chance(empty)), agent.CIRCUIT, seed=seed)
    world.fault = True
    judged(world)
    assert ("healed" in world.verdicts) == (not empty)


@pytest.mark.parametrize(("usual", "under_cure", "healed"), [(0, 3, False), (1, 3, False), (3, 3, True), (0, 0, True)])
def test_every_result_of_a_run_counts_and_not_only_the_last(usual, under_cure, healed):
    def behave(world, cures):
        if world.fault and not cures and world.chance(0.5):
            return Ending(tools=[Call(True)], failed=True)
        empty = under_cure if cures else usual
        results = [signs.EMPTY] * empty + [signs.OK] * (4 - empty)
        return Ending(tools=[Call(attributes={signs.RESULT: result}) for result in results])

    assert (judged(sick(behave)).verdict == "healed") == healed


@pytest.mark.parametrize("calls", [1, 8])
@pytest.mark.parametrize("empty", [0.4, 1.0])
def test_with_no_history_the_calls_that_the_tool_answered_say_how_often_it_finds_nothing(empty, calls):
    def behave(world, cures):
        def call():
            if not cures and world.chance(0.5):
                return Call(True)
            return Call(attributes={signs.RESULT: signs.EMPTY if world.chance(empty) else signs.OK})

        tools = [call() for _ in range(calls)]
        return Ending(tools=tools, failed=any(one.failed for one in tools))

    assert judged(World(behave, agent.CIRCUIT)).verdict == "healed"


@pytest.mark.parametrize("cancelled_under_cure", [0, 0.4])
def test_users_who_gave_up_under_a_fault_from_the_first_run_are_not_the_healthy_level(cancelled_under_cure):
    def behave(world, cures):
        failed = not cures and world.chance(0.4)
        gave_up = world.chance(cancelled_under_cure) if cures else failed
        stamps = {names.BLAMELESS: signs.CANCELLED, signs.RUN_UNSERVED: signs.CANCELLED} if gave_up else {}
        return Ending(tools=[Call(failed)], attributes=stamps)

    for seed in range(2):
        world = World(behave, agent.CIRCUIT, seed=seed)
        judged(world)
        assert ("healed" in world.verdicts) == (not cancelled_under_cure)


@pytest.mark.parametrize(
    ("usual", "under_cure", "score", "verdict"),
    [(1, 0, None, "contained"), (1, 0, 0.9, "healed"), (0.5, 0.5, None, "healed"), (0, 0, None, "healed")],
)
def test_a_backup_that_calls_no_tool_is_not_vouched_for_without_scores(usual, under_cure, score, verdict):
    def behave(world, cures):
        finish = signs.TOOL_CALLS if world.chance(under_cure if cures else usual) else "stop"
        failed = world.fault and not cures
        return Ending(models=[Call(failed, attributes={signs.FINISH: finish})], failed=failed, score=score)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    found = judged(world).treatments[0].judgement
    assert found.verdict == verdict
    assert ("used no tool" in found.reason) == bool(world.told("page")) == (verdict == "contained")


@pytest.mark.parametrize(
    ("usual", "under_cure", "verdicts"),
    [(0.0, 0.5, {"harmful", "failed"}), (0.05, 0.05, {"healed"}), (1.0, 1.0, {"healed"}), (0.5, 0.8, {"healed"})],
)
def test_a_backup_under_which_the_agent_stops_quietly_at_its_step_limit_is_taken_back(usual, under_cure, verdicts):
    def behave(world, cures):
        last = signs.TOOL_CALLS if world.chance(under_cure if cures else usual) else signs.STOP
        failed = world.fault and not cures and world.chance(0.6)
        calls = [Call(failed, attributes={signs.FINISH: finish}) for finish in (signs.TOOL_CALLS, last)]
        return Ending(models=calls, failed=failed)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    found = judged(world).treatments[0].judgement
    assert found.verdict in verdicts
    assert ("ended before its final answer" in found.reason) == ("healed" not in verdicts)
    assert any("ended on a call for a tool" in check for check in found.unchecked) == (usual >= 0.2)


def test_answers_with_no_finish_reason_do_not_show_how_the_agent_usually_ends():
    def behave(world, cures):
        failed = world.fault and not cures and world.chance(0.6)
        read = {signs.FINISH: signs.TOOL_CALLS} if cures else {}
        return Ending(models=[Call(failed, attributes=read)], failed=failed)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    assert judged(world).treatments[0].judgement.verdict == "healed"


@pytest.mark.parametrize(
    ("calls", "stopped"),
    [
        ([(0, 1, signs.TOOL_CALLS), (2, 6, "tool"), (3, 5, signs.STOP)], True),  # the tool's own summariser
        ([(0, 1, signs.TOOL_CALLS), (2, 6, "tool"), (3, 5, signs.STOP), (7, 8, signs.STOP)], False),
        ([(0, 9, "tool"), (1, 2, signs.TOOL_CALLS), (3, 4, "tool"), (5, 6, signs.STOP)], False),  # an agent in a tool
        ([(0, 9, "tool"), (1, 2, signs.TOOL_CALLS), (3, 4, "tool")], True),
    ],
)
def test_a_model_inside_the_last_tool_does_not_answer_for_the_agent(calls, stopped):
    for order in permutations(calls):
        run = ObservedRun("run", closing=span("run", {}))
        for start, end, finish in order:
            call = replace(span("call", {signs.FINISH: finish}), start=start, duration=end - start)
            run.note_call(call, names.TOOL_CALL if finish == "tool" else names.MODEL_CALL)
        assert served.ended_on_tool_call(run) is stopped


def test_a_call_for_embeddings_does_not_hide_that_the_agent_stopped_at_its_step_limit():
    def behave(world, cures):
        failed = world.fault and not cures and world.chance(0.6)
        search = [Call(attributes={signs.FINISH: signs.TOOL_CALLS}), Call(target="text-embedding-3-small")]
        ending = search if cures else [Call(failed, attributes={signs.FINISH: signs.STOP})]
        return Ending(models=[*search, *ending], failed=failed)

    world = sick(behave, agent.live("model_errors", agent.SWITCH))
    found = judged(world).treatments[0].judgement
    assert found.verdict in ("harmful", "failed")
    assert "ended before its final answer" in found.reason


@pytest.mark.parametrize(("breaks", "verdict"), [(True, "improved"), (False, "healed")])
def test_a_rare_run_name_that_the_cure_breaks_is_not_outvoted(breaks, verdict):
    names_given = []

    def run_name():
        names_given.append("extract" if world.chance(0.05) else "chat")
        return names_given[-1]

    def behave(world, cures):
        failed = breaks and names_given[-1] == "extract" if cures else world.fault and world.chance(0.6)
        return Ending(models=[Call(failed)], failed=failed)

    world = World(behave, agent.live("model_errors", agent.SWITCH))
    world.run_name = run_name
    world.warm_up().fault = True
    world.run(120, step=1)
    assert world.verdicts[-1] == verdict
    assert len(world.verdicts) <= 2
    assert any("runs of extract are not served" in page.body["text"] for page in world.told("page")) == breaks


def test_a_stream_that_every_run_drops_hides_no_failed_tool():
    def behave(world, cures):
        tools = [Call(world.fault and not cures and world.chance(0.5)), Call(bool(cures), target="read")]
        return Ending(tools=tools, attributes={signs.RUN_SERVED: False, signs.RUN_UNSERVED: signs.CANCELLED})

    assert judged(sick(behave)).treatments[0].judgement.verdict in ("harmful", "failed")


@pytest.mark.parametrize(("one_in", "acted"), [(2, True), (5, False)])
def test_the_bad_streak_that_raised_the_alarm_does_not_make_a_useless_cure_improved(one_in, acted):
    numbers = count()

    def behave(world, cures):
        looped = world.fault and (not cures or next(numbers) % one_in == 0)
        return Ending(attributes={names.RUN_LOOPED: looped}, acted=acted)

    world = World(behave, agent.live("runaway_loop", "limit_runs"), rate=1).warm_up()
    world.fault = True
    world.run(1000, until=lambda: world.verdicts)
    assert world.verdicts == ["failed"]


def test_a_verdict_waits_for_the_scores_of_failed_runs_only_where_those_are_scored():
    def seconds_to_verdict(scores_failures):
        def behave(world, cures):
            failed = world.chance(1 if world.fault and not cures else 0.02)
            score = None if failed and (world.fault or not scores_failures) else 0.9
            return Ending(models=[Call(failed)], failed=failed, score=score, score_delay=30)

        world = World(behave, agent.live("model_errors", agent.SWITCH)).warm_up(400)
        world.fault = True
        incident = judged(world)
        assert incident.verdict == "healed"
        return incident.verdict_at - incident.cured_at

    assert seconds_to_verdict(False) < 45 < seconds_to_verdict(True)
