"""A seeded slice of `python -m benchmarks.worlds`. `--replay SEED` tells the story of a world that fails here."""

import pytest

from testkit.worlds.choices import draw
from testkit.worlds.play import play
from testkit.worlds.table import Table

SEEDS = range(32)
pytestmark = pytest.mark.xdist_group("worlds")  # so that they are played once


@pytest.fixture(scope="module")
def table():
    return Table([play(draw(seed))[0] for seed in SEEDS])


def test_a_useless_or_harmful_cure_is_seldom_healed(table):
    assert table.false_healed.value < 0.01, table.false_healed.wrong_seeds


def test_a_harmful_cure_is_taken_back(table):
    assert table.taken_back.value >= 0.98, table.taken_back.wrong_seeds


def test_a_working_cure_is_healed(table):
    assert table.healed_with_scores.value >= 0.95, table.healed_with_scores.wrong_seeds
    assert table.healed_without_scores.value >= 0.95, table.healed_without_scores.wrong_seeds


def test_a_lasting_fault_gets_its_cure(table):
    assert table.uncured.value <= 0.2, table.uncured.wrong_seeds


def test_no_incident_opens_before_the_fault(table):
    assert table.false_alarms.wrong_seeds == []
