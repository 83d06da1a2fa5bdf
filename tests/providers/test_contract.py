"""google-genai, boto3 and aiobotocore under the contract, and under a budget's cap."""

import pytest

import reknit
from reknit.protocol import names
from tests.frameworks import stacks
from tests.providers.contract import *  # noqa: F403
from tests.providers.drivers import Converse, Gemini, Invoke, Vertex

WAYS = [(kind, awaited, streams) for kind in (Gemini, Converse, Invoke) for awaited in (0, 1) for streams in (0, 1)]


@pytest.fixture(params=[*WAYS, (Vertex, 0, 1), (Vertex, 1, 0)], ids=lambda way: f"{way[0].__name__}-{way[1]}{way[2]}")
def driver(request, cloud):
    kind, awaited, streams = request.param
    return kind(cloud.url, awaited, streams)


every_stream = pytest.mark.parametrize("driver", [way for way in WAYS if way[2]], indirect=True)
uncapped = pytest.mark.parametrize("driver", [way for way in WAYS if way[0] is not Invoke], indirect=True)


@pytest.mark.parametrize(("patch", "kind"), [("google-genai", Gemini), ("bedrock", Converse)])
def test_its_row_of_the_table_of_stacks_is_true(guarded, cloud, patch, kind):
    stacks.assert_row_is_true(patch, kind(cloud.url).ask, guarded, cloud)


@every_stream
def test_an_error_inside_a_stream_fails_its_call(guarded, cloud, driver):
    cloud.breaks_off = True
    with pytest.raises(Exception, match=r"overloaded|broke off"):
        driver.ask()
    [call] = guarded.flushed("model")
    assert call.failed and call[names.ESTIMATED] and names.BLAMELESS not in call


@uncapped
def test_an_answer_that_the_budget_cut_short_never_passes_as_whole(guarded, cloud, driver):
    cloud.output = 50_000
    with (
        pytest.raises(reknit.BudgetExceeded, match=r"cut short|may cost"),
        reknit.run("ticket", budget=reknit.Budget(usd=0.1)),
    ):
        driver.ask()
    assert sum(call[names.COST] for call in guarded.flushed("model")) < 0.105
