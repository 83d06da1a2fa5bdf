"""The bets are fair: under their null, no step is expected to gain. Everything else rests on that."""

from math import comb, exp

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.measures.stats import Bet, DifferenceBet, fault_step, log_fisher, recovery_step, wilson
from reknit.protocol.leases import held_out

shares = st.floats(0, 1)
limits = st.floats(0.001, 0.98)
holdouts = st.floats(0.01, 0.5)


class Stake(Bet):
    def add(self, y):
        self.y = y


@given(limits, shares)
def test_the_detector_gains_nothing_up_to_a_third_of_the_limit(limit, part):
    rate = part * limit / 3
    assert rate * exp(fault_step(1, limit)) + (1 - rate) * exp(fault_step(0, limit)) <= 1 + 1e-9


@given(limits, shares)
def test_recovery_gains_nothing_at_or_over_the_limit(limit, part):
    rate = limit + part * (1 - limit)
    assert rate * exp(recovery_step(1, limit)) + (1 - rate) * exp(recovery_step(0, limit)) <= 1 + 1e-9


@given(shares, holdouts, shares)
def test_a_contrast_is_fair_when_the_side_makes_no_difference(x, holdout, history):
    def stake(method, held, **options):
        contrast = DifferenceBet(Stake(), centre=0.98 * history)
        method(contrast, x, held, holdout, **options)
        assert contrast.bet.y >= -1 - 1e-9
        return contrast.bet.y * (holdout if held else 1 - holdout)

    assert stake(DifferenceBet.holdout_worse, True) + stake(DifferenceBet.holdout_worse, False) == pytest.approx(
        0, abs=1e-9
    )
    assert stake(DifferenceBet.treated_worse, True, by=0.05) + stake(DifferenceBet.treated_worse, False, by=0.05) < 0


def test_a_bet_never_holds_more_than_it_was_given_unless_it_wins():
    bet = Bet()
    for _ in range(5000):
        bet.add(0)
    assert 0.99 < bet.evidence <= 1


def test_the_wilson_interval():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_sides_follow_the_split_and_a_smaller_holdout_is_a_subset():
    large, small = ({unit for unit in range(20_000) if held_out("a", str(unit), share)} for share in (0.2, 0.05))
    other = {unit for unit in range(20_000) if held_out("b", str(unit), 0.2)}
    assert small < large
    assert (len(large), len(small), len(large & other)) == pytest.approx((4000, 1000, 800), rel=0.1)


def test_fishers_chance_is_the_hypergeometric_tail():
    exact = sum(comb(12, k) * comb(30, 14 - k) for k in range(9, 13)) / comb(42, 14)
    assert exp(log_fisher(9, 5, 12, 30)) == pytest.approx(exact)
