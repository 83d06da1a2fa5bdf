"""The bets are fair, and the differences are not fooled by a share that widens."""

from random import Random

import pytest

from reknit.measures.differences import Difference, payoff
from reknit.supervisor.rollouts.outcomes import MarginBets
from reknit.supervisor.trials.outcomes import Unit
from testkit.simulated.rollouts import Stream, play_stream


def test_a_bet_wins_nothing_on_average_where_its_claim_is_false_whatever_its_guesses():
    random = Random(0)
    for _ in range(2000):
        holdout = random.uniform(0.02, 0.98)
        bound = random.uniform(-0.3, 0.5)
        guesses = {"control": random.uniform(-0.2, 1.2), "effect": random.uniform(-1, 1), "size": random.uniform(0, 60)}
        control = random.uniform(max(0, -bound), min(1, 1 - bound))
        treated = (
            random.uniform(control + bound, 1) if guesses["effect"] < bound else random.uniform(0, control + bound)
        )
        chances = {(1, True): control, (0, True): 1 - control, (1, False): treated, (0, False): 1 - treated}
        won = {(x, held): payoff(x, held, holdout, bound=bound, **guesses) for x, held in chances}
        mean = sum(won[x, held] * chance * (holdout if held else 1 - holdout) for (x, held), chance in chances.items())
        assert mean <= 1 + 1e-9 and min(won.values()) > 0.19


def test_a_share_that_widens_at_a_bad_hour_shows_no_difference():
    difference = Difference()
    for treated, loss in ((10, 0.1), (50, 0.5)):
        for unit in range(100):
            difference.add(loss, unit >= treated, 1 - treated / 100)
    assert difference.value == pytest.approx(0.0)  # the plain means differ by 19 points
    assert difference.is_balanced


def test_the_interval_seldom_misses_however_often_it_is_looked_at():
    missed = 0
    for seed in range(60):
        random = Random(seed)
        difference = Difference()
        intervals = []
        for unit in range(600):
            holdout = 0.9 if unit < 200 else 0.5
            held = random.random() < holdout
            difference.add(random.random() < (0.1 if held else 0.15), held, holdout)
            if difference.fewest and unit % 10 == 0:
                intervals.append(difference.interval(0.5))
        missed += any(not low <= 0.05 <= high for low, high in intervals)
    assert missed <= 4


def test_a_heavy_session_is_bet_on_in_proportion_to_its_runs():
    def lost_by(runs):
        bets = MarginBets()
        for index, size in enumerate([1, 1, 1, 30] * 5):
            unit = Unit([], None, index % 3 > 0, 0.9, 0, 0.0, 0.0)
            bets.add(0.2, unit, size, 0.1, proves=True, holding=False)
        before = bets.no_worse
        bets.add(1.0, Unit([], None, False, 0.9, 0, 0.0, 0.0), runs, 0.1, proves=True, holding=False)
        return 1 - bets.no_worse / before

    assert lost_by(50) == pytest.approx(50 * lost_by(1))


def test_harm_that_falls_on_heavy_sessions_alone_is_not_proved_away():
    stream = Stream(0.8, 0.68, 0.1, heavy=True, only_when_heavy=True)
    assert "proved" not in {play_stream(stream, seed, hopeless=0.05).verdict for seed in range(8)}
