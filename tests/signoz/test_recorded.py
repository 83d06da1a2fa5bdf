"""A real SigNoz's replies to Reknit's own requests, which the stand-in must agree with."""

import json

import httpx2

from reknit.evidence.protocol import Point
from reknit.protocol import names
from testkit.signoz import openapi
from testkit.signoz.sources import simulated
from tests.signoz import scenario

RECORDING = json.loads((scenario.RECORDED / "queries.json").read_text())


def test_the_real_replies_and_the_stand_ins_give_the_same_answers():
    exchanges = iter(RECORDING["exchanges"])

    def replay(request):
        """Requests may change without a new recording, so long as they come in the same order."""
        exchange = next(exchanges)
        assert json.loads(request.content)["requestType"] == exchange["request"]["requestType"]
        return httpx2.Response(200, json=exchange["reply"])

    with simulated(now=RECORDING["now"]) as source:
        run = scenario.send(source)
        simulated_answers = scenario.ask(source, run)
    with simulated(now=RECORDING["now"]) as source:
        source.client._http._transport = httpx2.MockTransport(replay)
        real = scenario.ask(source, run)
    assert simulated_answers == real
    assert (len(real["feed"]), real["series"]) == (35, [Point(time=RECORDING["now"], events=10, bad=4)])
    assert real["run"][0].attributes[names.RUN_COST] == 0.0123  # SigNoz rounds
    assert real["quirks"] == [0, 0, 1]


def test_the_recorded_requests_are_valid_by_the_openapi_file(shared):
    for exchange in RECORDING["exchanges"]:
        assert openapi.mistakes(shared, "POST", "/api/v5/query_range", exchange["request"]) == []
