"""The generated worlds themselves: that they are repeatable, that their short cuts change nothing, and their truth."""

import time
from collections import Counter
from dataclasses import replace

import pytest

from reknit.guard import runs, state
from reknit.measures.modes import MODES
from reknit.protocol import names
from testkit.worlds.choices import Choices, draw
from testkit.worlds.clock import EPOCH
from testkit.worlds.effects import EFFECTS
from testkit.worlds.faults import FAULTS
from testkit.worlds.play import Outcome, play
from testkit.worlds.table import Table
from testkit.worlds.truth import truth_of

TOOL = {"fault_name": "tool errors", "cure": "break_circuit"}
SLOW = {"fault_name": "slow model"}


def spans_of(world):
    return [span for _, span in world.source.arrived]


def test_the_seeds_draw_every_option_independently():
    worlds = [draw(seed) for seed in range(600)]
    assert {world.fault_name for world in worlds} == FAULTS.keys()
    for choice in ("rate", "long_runs", "sessions", "on_error", "scores", "fault_share", "event"):
        options = {getattr(world, choice) for world in worlds}
        pairs = {(getattr(world, choice), world.effect_name) for world in worlds}
        assert len(options) > 1
        assert len(pairs) >= 0.9 * len(options) * len(EFFECTS), choice


def test_each_failure_mode_has_a_fault():
    assert {mode for fault in FAULTS.values() for mode in fault.modes} == MODES.keys()


@pytest.mark.parametrize(
    ("choices", "kind"),
    [
        (Choices(), "works"),
        (Choices(effect_name="does nothing"), "nothing"),
        (Choices(effect_name="is ignored", fault_name="cost spike"), "nothing"),
        (Choices(effect_name="hangs", harm_share=0.75, has_deadline=True), "worse"),
        (Choices(effect_name="fails fast", on_error="apologises", **SLOW), "worse"),
        (Choices(effect_name="blanks", on_error="retries", **TOOL), "worse"),
        (Choices(effect_name="hurts one group", sessions="heavy tenant", **TOOL), "worse"),
        (Choices(effect_name="takes more steps", **SLOW), "worse"),
        (Choices(effect_name="takes more steps", on_error="retries"), "works"),  # dearer, but it serves more
        (Choices(effect_name="refuses", harm_share=0.5), "nothing"),  # the failure has only moved
        (Choices(effect_name="refuses", harm_share=0.5, fault_share=1.0), "partial"),
    ],
    ids=lambda value: getattr(value, "effect_name", value),
)
def test_the_truth_of_a_cure(choices, kind):
    assert truth_of(choices).kind == kind


def test_a_group_that_never_got_the_cure_was_not_hurt():
    choices = Choices(effect_name="hurts one group", sessions="heavy tenant")
    assert truth_of(choices, spares_group=True).kind == "works"


def test_users_get_through_the_guard_what_the_truth_says():
    choices = Choices(effect_name="hangs", harm_share=0.5, has_deadline=True, early_leavers=0.03, fault_share=1.0)
    outcome, world = play(choices, horizon=100)
    # Those that began last have ended only if they went well.
    visits = [visit for visit in world.visits if visit.began < world.loop.time() - choices.deadline]
    treated = [visit for visit in visits if visit.treated]
    healthy = [visit for visit in visits if visit.began < world.fault_began - choices.deadline]
    assert treated
    assert not any(visit.served for visit in treated if visit.is_harmed)
    assert sum(visit.served for visit in healthy) / len(healthy) == pytest.approx(
        outcome.truth.healthy.served, abs=0.08
    )
    assert outcome.truth.cured.served == pytest.approx(outcome.truth.healthy.served / 2, abs=0.08)


def test_runs_overlap_and_are_cancelled_on_the_simulated_clock():
    choices = Choices(fault_name="model hangs", fault_share=1.0, has_deadline=True, rate=1.0)
    _, world = play(choices, horizon=10)
    spans = spans_of(world)
    assert all(EPOCH <= span.start <= span.received for span in spans)
    lengths = Counter(round(span.duration) for span in spans if span.kind == names.RUN)
    assert lengths[choices.deadline] > 1
    assert runs.time_ns is time.time_ns
    assert state.stand_in is None


@pytest.mark.parametrize(
    "choices",
    [
        Choices(seed=1, effect_name="fails fast", harm_share=0.3, scores="late", event="crash", event_runs=25),
        Choices(seed=2, effect_name="hangs", harm_share=0.3, fault_share=1.0, event="deploy", event_runs=10),
    ],
    ids=lambda choices: choices.event,
)
def test_the_short_cuts_change_nothing(choices):
    quick, quick_world = play(choices, horizon=60)
    full, full_world = play(choices, horizon=60, full=True)
    assert quick.truth is not None
    assert quick == full
    assert any(choices.event in what for _, what in quick_world.log)
    assert [*map(without_its_line, spans_of(quick_world))] == [*map(without_its_line, spans_of(full_world))]


def without_its_line(span):
    """An error's message and place name the line that raised it, which a short cut does change."""
    attributes = {key: value for key, value in span.attributes.items() if key != names.ERROR_PLACE}
    return replace(span, message="", attributes=attributes)


def outcome_of(verdict, **choices):
    drawn = Choices(**choices)
    return Outcome(choices=drawn, runs=0, false_alarm=False, truth=truth_of(drawn), verdicts=(verdict,))


def test_each_world_counts_in_its_own_figure():
    table = Table(
        [
            outcome_of("healed", seed=1, effect_name="blanks"),
            outcome_of("failed", seed=2, effect_name="does nothing"),
            outcome_of("inconclusive", seed=3),
            outcome_of("healed", seed=4, effect_name="answers wrongly"),
            outcome_of("healed", seed=5, effect_name="does nothing", fault_runs=20),
            outcome_of("self_resolved", seed=6, fault_runs=20),
            Outcome(choices=Choices(seed=7), runs=0, false_alarm=False),
        ]
    )
    counted = {
        "false_healed": ([1], 2),
        "taken_back": ([1], 1),
        "healed_without_scores": ([3], 1),
        "says_unchecked": ([4], 1),
        "passing_false_healed": ([5], 1),
        "uncured": ([7], 5),
    }
    assert {name: (getattr(table, name).wrong_seeds, getattr(table, name).total) for name in counted} == counted
    assert str(table.runs_to_take_back) == "never (of 1)"
