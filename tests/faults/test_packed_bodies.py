"""A small body that unpacks to far more than the limit is refused before it is unpacked."""

import gzip
import json
import tracemalloc
import zlib

import grpc
import pytest

from reknit.evidence.dialects import translate
from reknit.evidence.embedded.writer import prepare
from reknit.evidence.otlp import decoding
from reknit.evidence.otlp.errors import TooLarge
from reknit.protocol import names
from reknit.protocol.records import Event
from reknit.server.ingest.intake import MAX_BODY
from testkit.exporting import megabytes, over_grpc, refusal
from testkit.serving import PROTOBUF, own_process
from testkit.telemetry import as_json, guarded_run, span, traces_request

ZEROS = bytes(2**20)


def deflated(mebibytes):
    """A flushed block can be repeated, which is much quicker than packing it all."""
    stream = zlib.compressobj()
    first, again = (stream.compress(ZEROS) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + again * (mebibytes - 1)


def test_over_either_transport_it_is_refused_and_costs_little_memory(tmp_path):
    with own_process(tmp_path) as server, over_grpc(server) as export:
        before = megabytes(server.process, peak=True)
        for compression, body in (("gzip", gzip.compress(ZEROS) * 4096), ("deflate", deflated(4096))):
            assert len(body) < MAX_BODY
            for signal in ("traces", "logs", "metrics"):
                for content_type in (PROTOBUF, "application/json"):
                    response = server.export(signal, body, content_type, content_encoding=compression)
                    assert response.status_code == 413
                    assert b"unpacks to more than 20 MiB" in response.content
        assert megabytes(server.process, peak=True) < before + 150
        for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
            assert refusal(export, bytes(300 * 2**20), compression=compression).code().name == "RESOURCE_EXHAUSTED"
        assert megabytes(server.process, peak=True) < before + 150

        assert server.export("traces", gzip.compress(b"") * 100_000, content_encoding="gzip").status_code == 413

        nearly = traces_request([span("big", {"text": "x" * (MAX_BODY - 1000)})]).SerializeToString()
        in_two = gzip.compress(nearly[:100]) + gzip.compress(nearly[100:], 1) + bytes(512)
        assert server.export("traces", in_two, content_encoding="gzip").status_code == 200
        export(traces_request(guarded_run()).SerializeToString(), compression=grpc.Compression.Gzip)
        assert len(server.get("runs")) == 2


@pytest.mark.parametrize(
    ("decode", "encoding", "start", "item"),
    [
        (decoding.decode_traces, "protobuf", b"", b"\x0a\x00"),
        (decoding.decode_logs, "protobuf", b"", b"\x0a\x80\x00"),  # the same, with each length in two bytes
        (decoding.decode_metrics, "protobuf", b"", b"\x0a\x00"),
        (decoding.decode_traces, "json", b"", b"{},"),
        (decoding.decode_logs, "json", b'"\\\\",', b"[],"),
        (decoding.decode_metrics, "json", b"", b"{},"),
    ],
)
def test_millions_of_empty_items_are_refused_before_they_are_parsed(decode, encoding, start, item):
    ending = b"\xff" if encoding == "protobuf" else b""
    with pytest.raises(TooLarge, match="other items"):  # no such body would parse, so the refusal came first
        decode(start + item * 2_100_000 + ending, encoding)


def test_a_collectors_largest_batch_of_small_attributes_is_within_the_limit():
    spans = [span("work", {f"key.{n}": n for n in range(30)})] * 8192
    body = traces_request(spans[:1]).SerializeToString() * len(spans)
    assert len(body) > 2**20 and len(decoding.decode_traces(body, "protobuf").records) == 8192


def test_punctuation_inside_strings_is_no_item():
    body = as_json(traces_request([span("work", {"prompt": '{"a": [1, "\\"]},' * 600_000})]))
    assert len(decoding.decode_traces(body, "json").records) == 1


def test_a_span_of_very_many_events_is_refused():
    request = traces_request([span()])
    request.resource_spans[0].scope_spans[0].spans[0].MergeFromString(b"\x5a\x00" * 150_000)
    with pytest.raises(TooLarge, match="events and links"):
        decoding.decode_traces(request.SerializeToString(), "protobuf")


@pytest.mark.parametrize(
    ("value", "texts", "reason"),
    [
        ({"stringValue": "cut \ud83d, \ude00 \\ud83d 😀"}, ["good", "cut \ufffd, \ufffd \\ud83d 😀"], "U+FFFD"),
        ({"intValue": 1e21}, ["good"], "cannot be read"),
        ({"intValue": 2**63}, ["good"], "cannot be read"),
    ],
)
def test_a_bad_value_in_json_costs_at_most_its_own_record(value, texts, reason):
    request = json.loads(as_json(traces_request([span("a", {"text": "good"}), span("b")])))
    spans = [one for resource in request["resourceSpans"] for group in resource["scopeSpans"] for one in group["spans"]]
    spans[1]["attributes"] = [{"key": "text", "value": value}]
    decoded = decoding.decode_traces(json.dumps(request).encode(), "json")
    assert [one.attributes["text"] for one in decoded.records] == texts
    assert decoded.rejected == 2 - len(texts)
    assert reason in decoded.reason


def test_a_resources_bad_value_costs_no_record():
    request = json.loads(as_json(traces_request([span()])))
    request["resourceSpans"][0]["resource"]["attributes"].append({"key": "bytes", "value": {"intValue": 1e21}})
    decoded = decoding.decode_traces(json.dumps(request).encode(), "json")
    assert [one.service for one in decoded.records] == [span().service]
    assert "cannot be read" in decoded.reason


@pytest.mark.parametrize("broken", [b"\xed\xa0\xbd", b"\xf0\x9f\x98"], ids=["a lone surrogate", "cut by bytes"])
def test_text_in_protobuf_that_is_not_utf_8_costs_no_record(broken):
    body = traces_request([span("a", {"text": "good 😀"}), span("b", {"text": "cüt XXX"})]).SerializeToString()
    decoded = decoding.decode_traces(body.replace(b"XXX", broken), "protobuf")
    assert [one.attributes["text"] for one in decoded.records] == ["good 😀", "cüt ???"]
    assert "was replaced" in decoded.reason


def test_half_of_an_emoji_costs_no_metrics():
    body = rb'{"resourceMetrics": [{"scopeMetrics": [{"metrics": [{"name": "cut \ud83d"}]}]}]}'
    assert len(decoding.decode_metrics(body, "json").records) == 1


def test_text_that_would_grow_sixfold_in_the_store_is_refused():
    body = traces_request([span("work", {"text": "\x01" * 2 * 2**20})]).SerializeToString()
    with pytest.raises(TooLarge, match="control characters"):
        decoding.decode_traces(body, "protobuf")


def under_a_long_scope():
    request = traces_request([span() for _ in range(200)])
    request.resource_spans[0].scope_spans[0].scope.name = "n" * 2**20
    return request


def with_a_long_event():
    event = Event("e" * 2**20, 0, dict.fromkeys(map(str, range(200)), 1))
    return traces_request([span("work", {"span.type": "inference"}, events=(event,))])


def with_json_in_a_string():
    messages = "[" + "[]," * 400_000 + "[]]"
    return traces_request([span("work", {names.OPERATION: "chat", "gen_ai.output.messages": messages})])


def with_an_emoji_in_each_prompt():
    return traces_request([span("work", {"prompt": "x" * 40_000 + "😀"}) for _ in range(50)])


@pytest.mark.parametrize(
    "make", [under_a_long_scope, with_a_long_event, with_json_in_a_string, with_an_emoji_in_each_prompt]
)
def test_no_part_of_a_request_is_multiplied_on_its_way_to_the_store(make):
    body = make().SerializeToString()
    prepare([translate(span("warm", {names.OPERATION: "chat"}))])
    tracemalloc.start()
    try:
        prepare([translate(one) for one in decoding.decode_traces(body, "protobuf").records])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(body)
