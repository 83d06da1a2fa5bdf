from itertools import chain as then
from itertools import cycle, repeat

import pytest
from langgraph.checkpoint.memory import InMemorySaver

import reknit
from reknit.rewind import Change, NotFound, Rewind, RewindError
from reknit.rewind.search import significance
from testkit import planted
from tests.rewind.graphs import chain, logging, on

CAREFUL = Change(knobs={"careful": True})


def is_right(state):
    return state["value"] == 1


def crew(saver, work):
    nodes = {**logging([], "plan"), "work": lambda state: {"value": int(work())}, **logging([], "review")}
    graph = chain(nodes).compile(saver)
    graph.invoke({}, on())
    return Rewind(graph, gate=is_right)


@pytest.mark.parametrize("shape", planted.SHAPES)
def test_the_planted_node_is_blamed(shape):
    world, graph, thread = planted.failed_run(shape, 1, False, InMemorySaver())
    found = Rewind(graph, gate=planted.gate).search(thread, planted.CANDIDATES.values())
    assert found.blamed.partition("#")[0] == world.faulty
    assert found.cheapest.change == planted.CANDIDATES[world.cure]


def test_the_cheapest_of_two_fixes_wins_with_its_counts_and_nothing_is_saved(db, ask):
    rewind = crew(db.saver, lambda: (ask() == "gpt-4o") | reknit.knob("careful", False))
    rows = db.rows()
    found = rewind.search("t", [Change(model="gpt-4o"), CAREFUL])
    assert (found.outcome, found.blamed, found.cheapest.change) == ("fixed", "work#1", CAREFUL)
    assert [(one.passed, one.trials) for one in (found.cheapest, found.control, found.replay)] == [
        (10, 10),
        (0, 5),
        (0, 5),
    ]
    assert [(one.before, one.finding) for one in found.tried if one.finding != "control"] == [
        *[("review#1", "no_effect")] * 2,
        *[("work#1", "fix")] * 2,
    ]
    assert db.rows() == rows


def test_lucky_passes_are_no_fix(sqlite):
    # The knob is read, and changes nothing: the node goes wrong once in five, just not in the knob's first trials.
    luck = then([False, True, False, True, True, True], cycle([True] * 6 + [False] + [True] * 3 + [False]))
    found = crew(sqlite.saver, lambda: [reknit.knob("careful", False), next(luck)][1]).search("t", [CAREFUL])
    lucky = next(one for one in found.tried if one.before == "work#1" and one.change == CAREFUL)
    assert lucky.passed >= 0.8 * lucky.trials and lucky.finding == "unproven"
    assert (found.outcome, found.blamed, found.suspect) == ("no_fix", None, "work#1")


@pytest.mark.parametrize("first_failure", [3, 7])
def test_a_change_that_still_fails_at_times_only_helps(sqlite, first_failure):
    luck = then([True] * (first_failure - 1), [False], repeat(True))
    found = crew(sqlite.saver, lambda: reknit.knob("careful", False) and next(luck)).search("t", [CAREFUL])
    assert (found.outcome, found.blamed, found.cheapest) == ("improved", "work#1", None)
    assert "helps" in [one.finding for one in found.tried] and "not shown to be a fix" in found.summary


def test_a_dearer_fix_beats_a_cheaper_change_that_only_helps(sqlite, ask):
    luck = cycle([True] * 6 + [False] + [True] * 3)
    rewind = crew(sqlite.saver, lambda: ask() == "gpt-4o" or (reknit.knob("careful", False) and next(luck)))
    found = rewind.search("t", [CAREFUL, Change(model="gpt-4o")])
    assert (found.outcome, found.cheapest.change) == ("fixed", Change(model="gpt-4o"))
    assert "10 of 10 trials passed (95% interval 72% to 100%)" in found.summary


def test_a_writing_tool_that_the_gate_calls_is_held_back_and_decides_nothing(sqlite):
    deployed = []
    gate = reknit.tool(name="deploy")(lambda state: deployed.append(state))
    graph = chain(logging([], "work")).compile(sqlite.saver)
    graph.invoke({}, on())
    with pytest.raises(RewindError, match=r"no verdict.*--allow deploy"):
        Rewind(graph, gate=gate).search("t", [CAREFUL])
    fork = Rewind(graph, gate=gate).fork("t", "work")
    assert (fork.verdict.passed, fork.original_verdict.passed, deployed) == (None, None, [])


def test_a_failure_that_does_not_reproduce_blames_nobody(sqlite):
    luck = then([False], repeat(True))
    found = crew(sqlite.saver, lambda: next(luck)).search("t", [CAREFUL])
    assert (found.outcome, found.blamed, found.replay.passed, found.tried) == ("not_reproduced", None, 10, ())


def test_a_value_put_right_blames_the_step_that_wrote_it(sqlite):
    found = crew(sqlite.saver, lambda: False).search("t", [Change(state={"value": 1})])
    assert (found.cheapest.before, found.blamed) == ("review#1", "work#1")


def test_the_cap_is_for_the_whole_search(sqlite, ask, provider):
    found = crew(sqlite.saver, lambda: ask() == "gpt-4o").search("t", [Change(model="gpt-4o")], max_usd=0.006)
    assert (found.outcome, found.blamed) == ("no_fix", None) and "cap" in found.cut_short
    assert found.usage.model_calls == len(provider.requests) - 1 < 10


def test_a_write_that_cannot_be_replayed_blocks_the_search(sqlite):
    found = crew(sqlite.saver, reknit.tool(name="charge")(lambda: False)).search("t", [CAREFUL])
    assert found.outcome == "blocked" and "--allow charge" in found.summary


def test_without_a_gate_a_fix_is_a_run_that_no_longer_raises(sqlite):
    graph = chain({"divide": lambda state: {"value": 1 // reknit.knob("by", 0)}}).compile(sqlite.saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({}, on())
    assert Rewind(graph).search("t", [Change(knobs={"by": 1})]).blamed == "divide#1"


def test_bad_searches_are_refused(sqlite):
    rewind = crew(sqlite.saver, lambda: True)
    with pytest.raises(RewindError, match="passes the gate"):
        rewind.search("t", [CAREFUL])
    with pytest.raises(RewindError, match="one pass may be luck"):
        rewind.search("t", [CAREFUL], trials=1)
    with pytest.raises(RewindError, match="candidates"):
        rewind.search("t", [])
    with pytest.raises(NotFound, match="log, value, text"):
        rewind.search("t", [Change(state={"nope": 1})])
    with pytest.raises(NotFound, match="plan, work, review"):
        rewind.search("t", [CAREFUL], nodes=["nope"])


def test_significance_matches_known_values():
    assert significance.p_value(5, 5, 0, 5) == pytest.approx(1 / 252)
    assert significance.p_value(3, 4, 1, 4) == pytest.approx(17 / 70)  # the lady tasting tea
    assert significance.p_value(5, 5, 5, 5) == 1
    assert [significance.is_futile(*counts) for counts in ((0, 0), (0, 1), (0, 2), (2, 5), (1, 4))] == [0, 0, 1, 0, 1]
