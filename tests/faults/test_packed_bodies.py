"""A small body that unpacks to far more than the limit is refused before it is unpacked."""

import gzip
import json
import zlib

import grpc
import pytest

from reknit.evidence.otlp import decoding
from reknit.evidence.otlp.errors import TooLarge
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

        nearly = traces_request([span("big", {"text": "x" * (MAX_BODY - 1000)})]).SerializeToString()
        assert server.export("traces", gzip.compress(nearly, 1), content_encoding="gzip").status_code == 200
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
