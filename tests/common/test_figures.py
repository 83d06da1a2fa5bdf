"""Shares, sums, counts and times as text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit.common.figures import counted, dollars, elapsed, percent
from reknit.common.time import format_duration


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (percent, 0, "0%"),
        (percent, 0.0004, "<0.1%"),
        (percent, 0.025, "2.5%"),
        (percent, 0.05, "5%"),
        (percent, 0.424, "42%"),
        (percent, 0.996, "99.6%"),
        (percent, 0.9996, ">99.9%"),
        (percent, 1, "100%"),
        (percent, -0.004, "-0.4%"),
        (dollars, None, "unknown"),
        (dollars, 0, "$0.00"),
        (dollars, 1e-9, "<$0.000001"),
        (dollars, 0.0123, "$0.0123"),
        (dollars, -1234.5, "-$1,234.50"),
        (elapsed, 0.0004, "0.4 ms"),
        (elapsed, 0.25, "250 ms"),
        (elapsed, 0.9999, "1.0 s"),
        (elapsed, 180, "3 min"),
        (format_duration, -3, "0 s"),
    ],
)
def test_a_figure_as_text(write, value, text):
    assert write(value) == text


@settings(derandomize=True, database=None)
@given(st.floats(0, 1, exclude_min=True, exclude_max=True))
def test_some_is_never_none_and_most_is_never_all(share):
    assert percent(share) not in ("0%", "0.0%", "100%", "100.0%")


def test_a_count_agrees_with_its_noun():
    assert [counted(count, "run") for count in (0, 1, 1200)] == ["0 runs", "1 run", "1,200 runs"]
