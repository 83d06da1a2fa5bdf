"""A cure from its lease to its end, against simulated services."""

from itertools import count

import pytest

from reknit.protocol import names
from reknit.supervisor.incidents.report import markdown
from testkit.simulated import behaviours as agent
from testkit.simulated.world import Call, Ending, World
from tests.supervisor.worlds import judged, opened, sick


def holdouts(world):
    return [lease.holdout for lease, _ in world.leases.values()]


def test_the_whole_life_of_a_cure():
    world = sick()
    opened(world)
    assert holdouts(world) == [0.2]
    incident = judged(world)
    assert list(dict.fromkeys(stage.name for stage in incident.stages)) == [
        *("detect", "diagnose", "decide", "heal", "verify", "report")
    ]
    assert (incident.verdict, holdouts(world)) == ("healed", [0.05])
    world.run(1500, step=2)
    assert world.incidents[0].treatments[0].renewals == 2
    assert any("Renewed break_circuit" in notice.body["text"] for notice in world.told("notice"))
    world.fault = False
    assert world.run(600, step=2, until=lambda: not world.leases)
    assert world.incidents[0].state == "probation"
    world.run(610, step=5)
    (incident,) = world.incidents
    assert (incident.state, incident.verdict, incident.treatments[0].charged) == ("closed", "healed", True)
    assert world.told("page") == []
    found = incident.treatments[0].judgement
    assert found.failures_avoided == pytest.approx((found.holdout.share - found.treated.share) * found.treated.units)
    assert found.failures_avoided > 1000


def test_renewal_stops_at_the_cap_and_pages_first():
    world = sick(config=agent.live("tool_errors", {"break_circuit": {"for": "2m"}}, max_cure_time="5m"))
    judged(world)
    assert world.run(300, until=lambda: world.told("page"))
    assert world.leases
    world.run(600)
    (incident,) = world.incidents
    assert (len(incident.treatments), world.leases, len(world.told("page"))) == (1, {}, 1)


def two_knobs(first, second):
    def behave(world, cures):
        share = second if "set_knob" in cures else first if "break_circuit" in cures else 1
        return Ending(tools=[Call(world.chance(share if world.fault else 0.02))])

    return sick(behave, agent.live("tool_errors", "break_circuit", {"set_knob": {"values": {"k": 1}}}, agent.SWITCH))


def test_a_failed_cure_is_reverted_and_the_next_is_tried():
    world = two_knobs(1, 0.02)
    judged(world, count=2)
    assert (world.verdicts, [lease.cure for lease, _ in world.leases.values()]) == (["failed", "healed"], ["set_knob"])
    assert world.told("page") == []


def test_two_failed_cures_page_and_nothing_more_is_tried():
    world = two_knobs(1, 1)
    world.run(900)
    assert (world.verdicts, world.leases, len(world.told("page"))) == (["failed", "failed"], {}, 1)


def test_an_improved_cure_stays_while_one_more_is_tried():
    world = two_knobs(0.5, 0.02)
    judged(world, count=2)
    assert (world.verdicts, len(world.leases)) == (["improved", "healed"], 2)


def test_a_cure_that_failed_is_not_tried_again_at_once():
    world = sick(agent.sick_tool(cured=None))
    judged(world)
    world.fault = False
    world.run(800, step=5)
    world.fault = True
    world.run(60)
    first, second = world.incidents
    assert (first.state, second.cure) == ("closed", None)
    assert "reverted within the last hour" in second.refusal


def test_a_self_resolved_cure_is_lifted_and_refunded():
    world = sick(agent.ends_by_itself)
    incident = judged(world)
    assert (incident.verdict, incident.state, incident.treatments[0].charged) == ("self_resolved", "probation", False)
    assert (world.leases, world.told("page")) == ({}, [])


def test_a_cure_that_relieves_something_shared_comes_back_and_is_compared_before_with_after():
    def behave(world, cures):
        return Ending(models=[Call(world.chance(0.6 if world.fault and not world.leases else 0.02))])

    world = sick(behave, agent.live("model_errors", agent.SWITCH, max_cures_per_hour=1))
    incident = judged(world, count=2)
    again = incident.treatments[1]
    assert (world.verdicts, again.charged, again.judgement.design) == (
        ["self_resolved", "healed"],
        False,
        "before_after",
    )
    assert len(world.incidents) == 1


def test_flapping_pages():
    world = sick(config=agent.live("tool_errors", "break_circuit", max_relapses=1))
    for _ in range(2):
        world.run(60)
        world.fault = False
        assert world.run(900, step=1, until=lambda: not world.leases)
        world.fault = True
    world.run(60)
    (page,) = world.told("page")
    assert "come back 2 times" in page.body["text"]
    assert (len(world.incidents), world.leases) == (1, {})


def test_a_cure_that_stops_working_loses_its_verdict():
    world = sick()
    judged(world)
    world.behaviour = agent.sick_tool(cured=None)
    assert judged(world, count=2).verdict == "failed"


def test_harm_is_watched_for_long_after_healed():
    world = sick(agent.costly(0.9), agent.CHEAPER)
    judged(world)
    world.run(400, step=2)
    world.behaviour = agent.costly(0.3)
    judged(world, count=2)
    assert (world.verdicts, world.leases, len(world.incidents)) == (["healed", "harmful"], {}, 1)


def test_a_service_that_normally_scores_waits_for_its_scores():
    world = World(agent.costly(0.3, score_delay=40, scored=0.3), agent.CHEAPER).warm_up(1500)
    world.fault = True
    assert judged(world).verdict == "harmful"


def test_without_scores_a_person_is_told_of_a_switch():
    world = sick(agent.costly(None), agent.CHEAPER)
    found = judged(world).treatments[0].judgement
    assert found.verdict == "healed"
    assert any("Quality not measured" in note for note in found.notes)
    assert "Quality was not measured" in world.told("notice")[0].body["text"]
    assert found.usd_avoided == pytest.approx(0.045 * found.treated.units, rel=0.2)


@pytest.mark.parametrize(("score", "verdict"), [(0.9, "healed"), (0.6, "contained"), (0.2, "harmful")])
def test_without_a_fallback_only_scores_show_that_users_are_served(score, verdict):
    assert judged(sick(agent.no_fallback(crashes=False, score=score))).verdict == verdict


def looping(stop_all=False):
    def behave(world, cures):
        loops = world.fault and world.chance(0.3)
        stopped = bool(cures) and (loops or stop_all)
        stamps = {names.RUN_LOOPED: loops} | ({names.RUN_STOPPED: "loop"} if stopped else {})
        return Ending(failed=stopped, acted=stopped, attributes=stamps)

    return sick(behave, agent.live("runaway_loop", "limit_runs"))


def test_runs_cut_short_are_contained_with_nobody_held_out_and_the_cure_ends_with_the_fault():
    world = looping()
    found = judged(world).treatments[0].judgement
    assert (found.verdict, found.design, holdouts(world)) == ("contained", "before_after", [0.0])
    assert len(world.told("page")) == 1
    world.fault = False
    assert world.run(300, until=lambda: not world.leases)
    assert world.verdicts == ["contained"]


def test_a_cap_that_stops_every_run_is_harmful():
    assert judged(looping(stop_all=True)).verdict == "harmful"


def test_before_and_after_gives_no_credit_to_a_cure_that_never_acted():
    world = looping()
    opened(world)
    world.fault = False
    assert judged(world).verdict == "self_resolved"


@pytest.mark.parametrize("why", ["holdout: 0", "thin traffic"])
def test_where_no_holdout_can_work_the_incident_says_so(why):
    config = agent.live("tool_errors", "break_circuit", holdout=0 if why == "holdout: 0" else 0.2)
    world = World(agent.sick_tool(0.9), config, rate=1 / 300 if why == "thin traffic" else 5)
    world.warm_up().fault = True
    found = judged(world, 86400).treatments[0].judgement
    assert (found.verdict, found.design, found.holdout.units) == ("healed", "before_after", 0)
    assert "before with after" in found.notes[0]


def test_a_session_is_counted_once():
    runs = count()
    world = World(agent.sick_tool(), agent.CIRCUIT)
    world.session = lambda: f"chat-{next(runs) // 5}"
    world.warm_up().fault = True
    opened(world)
    first = next(runs)
    found = judged(world).treatments[0].judgement
    assert (found.verdict, found.design) == ("healed", "holdout")
    assert found.treated.units + found.holdout.units <= (next(runs) - first) / 5 + 2


def test_a_holdout_costs_a_bounded_number_of_bad_runs():
    world = World(agent.costly(0.9, scored=0.05), agent.CHEAPER).warm_up(400)
    world.fault = True
    assert world.run(300, until=lambda: holdouts(world) == [0.05])
    assert world.verdicts == []


def test_leases_run_out_while_the_source_is_down():
    world = sick(config=agent.live("tool_errors", {"break_circuit": {"for": "2m"}}))
    judged(world)
    world.source.down = True
    world.run(130)
    assert world.leases == {}
    world.source.down = False
    assert world.run(60, until=lambda: world.leases)
    assert len(world.incidents) == 1


@pytest.mark.parametrize("every", [0.5, 3, 11])
def test_restarts_at_every_stage_give_one_incident_and_one_cure(state_store, every):
    world = World(agent.sick_tool(), agent.CIRCUIT, state_store=state_store).warm_up()
    world.endings, world.fault, began = [], True, world.now
    while world.now < began + 44:
        world.run(every)
        world.restart()
    (incident,) = world.incidents
    (treatment,) = incident.treatments
    assert world.verdicts == ["healed"]
    counted = treatment.judgement.treated.units + treatment.judgement.holdout.units
    assert counted <= sum(start >= treatment.started_at for start, _ in world.endings)


def test_learned_sizes_survive_a_restart(state_store):
    world = World(agent.costly(None), {}, state_store=state_store).warm_up(400)
    world.run(200, step=10)
    world.rate = 0
    world.run(100, step=10)
    world.restart()
    world.rate, world.fault = 5, True
    assert opened(world, 10).failure == "cost_spike"


def test_protecting_a_tool_ends_its_cure_at_the_next_start(state_store):
    world = sick(state_store=state_store)
    judged(world)
    world.restart({**agent.CIRCUIT, "protect": ["search"]})
    world.run(1)
    assert world.leases == {}


def test_each_cure_leaves_a_span_linked_to_the_runs_that_caused_it(state_store):
    world = sick(state_store=state_store)
    incident = judged(world)
    world.supervisor.sender.deliver_due()
    (heal,) = (span for span in world.source.own_spans.values() if span.name == names.HEAL_SPAN)
    assert [link.span_id for link in heal.links] == list(incident.run_ids)
    assert (heal.trace_id, heal.attributes[names.LEASE]) == (incident.trace_id, incident.treatments[0].id)
    assert state_store.outbox() == []


def test_the_report_has_the_counts_and_keeps_names_as_text():
    name = "![x](https://a.example/p.png)|<b>\n# h"

    def behave(world, cures):
        return Ending(tools=[Call(world.fault and not cures, target=name)])

    incident = judged(sick(behave))
    report, held = markdown(incident), incident.treatments[0].judgement.holdout
    assert f"| Holdout | {held.units} runs | 100% | {held.low:.0%} to 100% |" in report
    assert "Bad runs avoided" in report
    assert not any(markup in report for markup in ("![x]", "<b>", "\n# h", "https://"))
