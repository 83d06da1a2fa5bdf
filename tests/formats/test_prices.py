import pytest

from reknit import Price
from reknit.formats import FORMATS, Usage
from reknit.formats.prices import listed_price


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


def test_geminis_audio_and_images_have_their_own_prices():
    def details(**tokens):
        return [{"modality": modality, "tokenCount": count} for modality, count in tokens.items()]

    counts = {"promptTokenCount": 1000, "cachedContentTokenCount": 200, "candidatesTokenCount": 111}
    counts["promptTokensDetails"] = details(TEXT=100, AUDIO=900)
    counts["cacheTokensDetails"] = details(AUDIO=200)
    counts["candidatesTokensDetails"] = details(TEXT=1, AUDIO=10, IMAGE=100)
    price = Price(input=1, cache_read=0.5, input_audio=4, output=2, output_audio=20, output_image=30)
    expected = 100 * 1 + 200 * 0.5 + 700 * 4 + 1 * 2 + 10 * 20 + 100 * 30
    assert price.of(FORMATS["gemini"].read_usage(counts)) == pytest.approx(expected / 1e6)
    assert listed_price("gemini-2.5-flash-image", "gcp.gemini").output_image == 30


def test_a_chats_audio_has_its_listed_price_and_else_that_of_text():
    counts = {"prompt_tokens": 1000, "prompt_tokens_details": {"audio_tokens": 900}}
    counts |= {"completion_tokens": 100, "completion_tokens_details": {"audio_tokens": 80}}
    usage = FORMATS["chat"].read_usage(counts)
    assert listed_price("gpt-audio", "openai").of(usage) == pytest.approx((250 + 900 * 32 + 200 + 80 * 64) / 1e6)
    assert Price(input=1, output=2).of(usage) == pytest.approx(1200 / 1e6)
