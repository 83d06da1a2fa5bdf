"""No one value or name loses a batch of telemetry. The receiver is the real supervisor."""

import enum
import json
import logging
from fractions import Fraction
from numbers import Integral

import pytest
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource

import reknit
from reknit.guard.telemetry import otlp_json
from reknit.guard.telemetry.spans import LiveSpan
from testkit.helpers import eventually
from testkit.serving import in_process

LONE = "a\ud800b"


class Tier(enum.Enum):
    GOLD = 1


@Integral.register
class Unsigned:
    """Like NumPy's uint64."""

    def __int__(self):
        return 2**64 - 1


class Unprintable:
    def __str__(self):
        raise RuntimeError


def test_no_value_or_name_loses_a_run(tmp_path, monkeypatch):
    circular = []
    circular.append(circular)
    values = [float("nan"), 10**5000, Fraction(10**400), Unsigned(), Unprintable(), Tier.GOLD, circular, [[None, LONE]]]
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        monkeypatch.setenv("REKNIT_AGENT_TOKEN", served.tokens["agent"])
        with reknit.Guard(service="odd", version=LONE, logs="WARNING") as guard:
            with guard.run("awkward") as run:
                run.set(**{f"value{number}": value for number, value in enumerate(values)}, **{LONE: 1})
                span = trace.get_current_span()
                span.set_attribute(Tier.GOLD, 1)
                span.add_event(LONE, {1: 1}, timestamp=1.8e18)
                span.set_status(trace.StatusCode.ERROR, LONE)
                reknit.tool(name=LONE)(lambda: None)()
                reknit.knob(LONE, 1)
                logging.getLogger("shop").warning("declined", extra={LONE: 1})
            assert guard.flush(30)
        spans = eventually(lambda: served.services.evidence.run(run.id)).spans
    by_name = {span.name: span for span in spans}
    assert by_name.keys() == {"awkward", "execute_tool a?b"}
    assert by_name["awkward"].attributes["value1"] == "<int>"
    assert by_name["awkward"].attributes["value3"] == str(2**64 - 1)


def test_a_warning_that_quotes_an_awkward_name_stops_no_pull(guarded):
    reknit.knob(LONE, 1)
    eventually(lambda: any("a?b" in warning for pull in guarded.pulls for warning in pull.warnings))


@pytest.mark.parametrize(("size", "requests"), [(10, 1), (3 * 2**20, 3)])
def test_a_large_batch_goes_in_several_requests(size, requests):
    spans = [LiveSpan(name, {"documents": "x" * size}) for name in "abc"]
    bodies = otlp_json.encode_in_parts("traces", Resource.get_empty(), spans)
    sent = [json.loads(body)["resourceSpans"][0]["scopeSpans"][0]["spans"] for body in bodies]
    assert [span["name"] for part in sent for span in part] == ["a", "b", "c"]
    assert len(bodies) == requests
