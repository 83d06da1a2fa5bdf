import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.evidence.otlp import decoding
from reknit.evidence.otlp.errors import Malformed
from reknit.protocol.records import Event, Link, Log
from testkit.telemetry import START, as_json, guarded_run, logs_request, span, traces_request

scalars = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(max_size=8)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner), max_leaves=6
)


def one_span(**fields):
    raw = {"traceId": "AB" * 16, "spanId": "Cd" * 8, **fields}
    return decoding.decode_traces(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [raw]}]}]}).encode(), "json")


@given(st.dictionaries(st.text(max_size=5), values, max_size=4), st.booleans())
def test_both_encodings_give_back_what_was_sent(attributes, error):
    extras = {"events": (Event("e", START, attributes),), "links": (Link("ab" * 16, "cd" * 8),)}
    sent = span("a", attributes, parent=span(), error=error, message="why", **extras)
    log = Log(service="shop", time=START, severity=9, body="b", trace_id=sent.trace_id, attributes=attributes)
    for decode, request, record in [
        (decoding.decode_traces, traces_request([sent]), sent),
        (decoding.decode_logs, logs_request([log]), log),
    ]:
        assert decode(request.SerializeToString(), "protobuf").records == [record]
        assert decode(as_json(request, str.upper), "json").records == [record]


def test_json_may_have_unknown_fields_nulls_and_integers_either_way():
    attributes = [{"key": "a", "value": {"intValue": "12"}}, {"key": "b", "value": {"intValue": 12}}, {"key": "c"}]
    times = {"startTimeUnixNano": "1000000000", "endTimeUnixNano": 3000000000}
    odd = {"future": {"x": [1]}, "events": None, "parentSpanId": "", "status": {"code": "STATUS_CODE_ERROR"}}
    (found,) = one_span(attributes=attributes, **times, **odd).records
    assert (found.trace_id, found.span_id, found.parent_id) == ("ab" * 16, "cd" * 8, None)
    assert (found.attributes, found.duration, found.error) == ({"a": 12, "b": 12, "c": None}, 2, True)
    assert found.service == "unknown_service"


@pytest.mark.parametrize("span_id", ["", "xyz", "zz" * 8, "00" * 8, "ab" * 9, "é" * 16, None])
def test_a_span_with_a_bad_id_is_rejected(span_id):
    decoded = one_span(spanId=span_id)
    assert (decoded.records, decoded.rejected) == ([], 1)


def test_a_value_nested_past_the_limit_is_rejected_with_its_span_alone():
    def nested(depth):
        return [nested(depth - 1)] if depth else 1

    request = traces_request(
        [span("fits", {"a": nested(decoding.MAX_DEPTH)}), span("deep", {"a": nested(decoding.MAX_DEPTH + 1)})]
    )
    for decoded in (
        decoding.decode_traces(request.SerializeToString(), "protobuf"),
        decoding.decode_traces(as_json(request), "json"),
    ):
        assert ([one.name for one in decoded.records], decoded.rejected) == (["fits"], 1)
        assert "nested more than" in decoded.reason


def test_json_that_holds_something_else_gets_a_warning():
    decoded = decoding.decode_traces(b'{"resource_spans": [{}]}', "json")
    assert (decoded.records, decoded.rejected) == ([], 0)
    assert "resourceSpans" in decoded.reason


REQUEST = traces_request(guarded_run())
BODIES = {"protobuf": REQUEST.SerializeToString(), "json": as_json(REQUEST)}


@given(st.sampled_from(list(BODIES)), st.integers(0, 900), st.binary(min_size=1, max_size=4))
def test_a_damaged_body_is_read_or_called_malformed(encoding, place, damage):
    body = BODIES[encoding][:place] + damage + BODIES[encoding][place + len(damage) :]
    for decode in (decoding.decode_traces, decoding.decode_logs, decoding.decode_metrics):
        with suppress(Malformed):
            assert len(decode(body, encoding).records) <= 3
