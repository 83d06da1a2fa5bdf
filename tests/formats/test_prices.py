import pytest

from reknit import Price
from reknit.formats import Usage


@pytest.mark.parametrize(("input", "expected"), [(1000, 0.003), (2000, 0.012)])
@pytest.mark.parametrize("tiered", [False, True])
def test_an_uncached_call_costs_the_same_by_either_method(input, expected, tiered):
    dear = Price(input=5, output=20, cache_read=1)
    cheap = Price(input=2, output=10, tiers=((1000, dear),) if tiered else ())
    price = cheap if tiered or input == 1000 else dear
    input_rate, output_rate = price.rates(input, None)
    assert (
        pytest.approx(input * input_rate + 100 * output_rate) == price.of(Usage(input, 100)) == pytest.approx(expected)
    )
