from random import Random

import pytest

from reknit.explain import contrast as contrasts
from reknit.protocol import names
from testkit.planted_causes import accuracy

PROMPT = names.PROMPT_PREFIX + "answer"


def contrast(bad, good, **options):
    """With the two sides mixed in time."""
    runs = [contrasts.ComparedRun(run, side is bad) for side in (bad, good) for run in side]
    Random(1).shuffle(runs)
    return contrasts.contrast(runs, **options)


def told(found):
    return found.counts(found.separators[0])


def test_it_names_the_attribute_with_its_counts():
    bad = [{PROMPT: "v2", "region": "eu"}] * 9 + [{PROMPT: "v1", "region": "eu"}]
    found = contrast(bad, [{PROMPT: "v1", "region": "eu"}] * 30)
    assert told(found) == "reknit.prompt.answer = v2 in 9 of 10 bad runs, and 0 of 30 good ones"


def test_a_number_is_cut_where_it_separates():
    found = contrast([{"docs": n} for n in (31, 18, 25, 40, 22, 19)], [{"docs": n % 7 + 3} for n in range(30)])
    assert found.separators[0].condition == "docs > 9"


def test_two_attributes_that_changed_together_are_both_named():
    found = contrast([{names.VERSION: "2", PROMPT: "v2"}] * 10, [{names.VERSION: "1", PROMPT: "v1"}] * 10)
    assert {one.attribute for one in found.separators if one.is_alike} == {PROMPT, names.VERSION}


def test_ids_clocks_and_restatements_are_no_cause():
    def run(n, failed):
        outcome = {"error.type": "Timeout", "http.statusCode": 500, "mine": 1} if failed else {"answered": True}
        return {"ticket": f"T{n}", "serial": n, names.RUN_COST: 1.0 * failed, names.RUN_MODEL_CALLS: failed, **outcome}

    bad, good = [run(n, True) for n in range(50, 70)], [run(n, False) for n in range(50)]
    runs = [contrasts.ComparedRun(one, one["serial"] >= 50) for one in (*good, *bad)]
    assert not contrasts.contrast(runs, ignore={"mine"}).separators


def test_one_unlucky_session_is_one_observation():
    bad = [{names.SESSION: "s", "browser": "lynx"}] * 20 + [{names.SESSION: f"b{n}", "browser": "x"} for n in range(4)]
    assert not contrast(bad, [{names.SESSION: f"g{n}", "browser": "x"} for n in range(40)]).separators


def test_a_split_that_would_pass_alone_does_not_among_many_candidates():
    bad, good = [{"a": "x"}] * 6, [{"a": "y"}] * 6
    assert contrast(bad, good).separators
    noisy = [[run | {f"k{k}": "pq"[n % 2] for k in range(150)} for n, run in enumerate(side)] for side in (bad, good)]
    assert not contrast(*noisy).separators


def test_with_no_good_runs_nothing_is_named():
    assert contrast([{"a": n % 2} for n in range(50)], []) == contrasts.Contrast(bad=50, good=0)


@pytest.mark.parametrize(("released_at", "is_named"), [(10, False), (30, True), (45, False)])
def test_a_change_is_named_only_if_the_fault_began_with_it(released_at, is_named):
    runs = [contrasts.ComparedRun({names.VERSION: str(1 + (n >= released_at))}, n >= 30) for n in range(60)]
    assert bool(contrasts.contrast(runs, new={(names.VERSION, "2"): 2.0}).separators) == is_named


def test_an_attribute_that_turns_bad_is_counted_from_then_on():
    runs = [contrasts.ComparedRun({"region": "ns"[n % 2]}, n >= 100 and n % 2 == 1) for n in range(140)]
    assert told(contrasts.contrast(runs)) == "region = s in 20 of 20 bad runs, and 0 of 20 good ones"


def test_planted_causes_rank_first_and_none_is_invented():
    assert min(accuracy(60, 100, 0.9)) >= 0.95


def calling(*models):
    return [{names.REQUEST_MODEL: frozenset(models)}]


def test_the_model_of_an_earlier_step_is_no_cause():
    assert not contrast(calling("router") * 16, calling("large", "router") * 130 + calling("router") * 11).separators


def test_nor_is_that_of_a_later_step_which_some_runs_never_reach():
    assert not contrast(
        calling("large", "router") * 40, calling("large", "router") * 40 + calling("router") * 60
    ).separators


def test_any_model_that_a_run_called_can_be_the_cause():
    found = contrast(calling("large", "dear") * 16, calling("large", "cheap") * 141)
    assert told(found) == "gen_ai.request.model = dear in 16 of 16 bad runs, and 0 of 141 good ones"


@pytest.mark.parametrize("recovered", [0, 6])
def test_what_only_the_error_handling_sets_is_no_cause(recovered):
    handled = {names.PROMPT_PREFIX + "apology": "v1", "attempt": 2}
    found = contrast([{"region": "eu", **handled}] * 20, [{"region": "eu"}] * 60 + [handled] * recovered)
    assert not found.separators
    assert found.marks == ("attempt", "reknit.prompt.apology")


def test_a_prompt_that_only_some_runs_use_is_named_by_its_version():
    found = contrast([{PROMPT: "v2"}] * 10, [{PROMPT: "v1"}] * 10 + [{}] * 80)
    assert told(found) == "reknit.prompt.answer = v2 in 10 of 10 bad runs, and 0 of 10 good ones"


def test_another_instrumentor_s_totals_are_no_cause():
    bad, good = ([{"llm.token_count.prompt": n, "max_tokens": n}] * 10 for n in (9000, 100))
    assert [one.attribute for one in contrast(bad, good).separators] == ["max_tokens"]
