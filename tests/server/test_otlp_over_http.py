import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from reknit.evidence.otlp.limits import MAX_RECORDS
from reknit.protocol.records import Log
from reknit.server.ingest.intake import MAX_BODY
from testkit.serving import PROTOBUF
from testkit.telemetry import START, as_json, guarded_run, logs_request, metrics_request, span, traces_request

JSON = "application/json"
PACKERS = {"identity": bytes, "gzip": gzip.compress, "deflate": zlib.compress}


def test_every_encoding_and_compression_stores_the_same_run(server):
    for content_type in (PROTOBUF, JSON, "Application/JSON; charset=utf-8"):
        for compression, pack in PACKERS.items():
            spans = guarded_run()
            request = traces_request(spans)
            body = request.SerializeToString() if content_type == PROTOBUF else as_json(request, str.upper)
            response = server.export("traces", pack(body), content_type, content_encoding=compression)
            expected = (PROTOBUF, b"") if content_type == PROTOBUF else (JSON, b"{}")
            assert (response.status_code, response.headers["content-type"], response.content) == (200, *expected)
            run = server.get(f"runs/{spans[-1].span_id}")["run"]
            assert (run["trace_id"], run["spans"], run["input_tokens"]) == (spans[0].trace_id, 3, 100)


def test_the_specifications_own_examples_are_accepted(server, shared):
    for name, signal in {"trace": "traces", "logs": "logs", "events": "logs", "metrics": "metrics"}.items():
        response = server.export(signal, (shared / "data/otlp_spec_examples" / f"{name}.json").read_bytes(), JSON)
        assert (response.status_code, response.json()) == (200, {})
    assert server.get("status")["ready"]
    detail = server.get("runs/5B8EFFF798038103D269B633813FC60C")
    assert [one["span_id"] for one in detail["spans"]] == ["eee19b7ec3c1b174"]
    assert [one["body"] for one in detail["logs"]] == ["Example log record"]


def test_one_request_sent_many_times_at_once_counts_once(server):
    request = traces_request(guarded_run(cost=0.25))
    with ThreadPoolExecutor(8) as pool:
        assert {reply.status_code for reply in pool.map(lambda _: server.export("traces", request), range(24))} == {200}
    assert [(run["spans"], run["cost_usd"]) for run in server.get("runs")] == [(3, 0.25)]
    assert [(row["runs"], row["priced_usd"]) for row in server.get("spend")] == [(1, 0.25)]


def test_an_empty_request_succeeds_and_is_no_sign_of_life(server):
    for signal in ("traces", "logs", "metrics"):
        assert server.export(signal, b"").status_code == 200
        assert server.export(signal, b"{}", JSON).status_code == 200
    assert server.get("status")["services"] == []


def test_a_span_without_an_id_is_rejected_alone(server):
    request = traces_request([*guarded_run(), span("nameless", span_id="00" * 8), span("short", trace_id="abcd")])
    partial = ExportTraceServiceResponse.FromString(server.export("traces", request).content).partial_success
    assert partial.rejected_spans == 2
    assert "nameless" in partial.error_message
    assert server.export("traces", as_json(request), JSON).json()["partialSuccess"]["rejectedSpans"] == "2"
    assert [run["spans"] for run in server.get("runs")] == [3]


def test_bad_requests_get_their_status_in_their_own_encoding_and_lose_nothing(server):
    server.send(guarded_run())
    good = traces_request(guarded_run()).SerializeToString()
    crowd = traces_request([])
    crowd.resource_spans.add().scope_spans.add().spans.MergeFrom(
        [traces_request([span()]).resource_spans[0].scope_spans[0].spans[0]] * (MAX_RECORDS + 1)
    )
    cases = [
        (400, b"\xff\xff\xff", PROTOBUF, "identity"),
        (400, good[:-9], PROTOBUF, "identity"),
        (400, good, PROTOBUF, "gzip"),
        (400, gzip.compress(good)[:-9], PROTOBUF, "gzip"),
        (400, zlib.compress(good)[:-9], PROTOBUF, "deflate"),
        (400, b'{"resourceSpans": [', JSON, "identity"),
        (400, b'{"resourceSpans": 3}', JSON, "identity"),
        (400, b"[]", JSON, "identity"),
        (400, b'{"resourceSpans": [{"scopeSpans": [{"scope": {"name": "\xff"}}]}]}', JSON, "identity"),
        (400, b'{"x":' + b"[" * 200_000 + b"]" * 200_000 + b"}", JSON, "identity"),
        (413, bytes(MAX_BODY + 1), PROTOBUF, "identity"),
        (413, iter([bytes(2**20)] * 21), PROTOBUF, "identity"),  # with no declared length
        (413, crowd, PROTOBUF, "identity"),
        (415, good, "text/plain", "identity"),
        (415, good, PROTOBUF, "br"),
    ]
    for number, (status, body, content_type, compression) in enumerate(cases):
        response = server.export("traces", body, content_type, content_encoding=compression)
        assert response.status_code == status, number
        protobuf = content_type == PROTOBUF
        assert Status.FromString(response.content).message if protobuf else response.json()["message"]
    assert len(server.get("runs")) == 1


@pytest.mark.parametrize("signal", ["logs", "metrics"])
def test_malformed_logs_and_metrics_are_refused_too(server, signal):
    assert server.export(signal, b"\xff\xff").status_code == 400
    for value in ("x", [3], [{"resource": {"attributes": 1}}]):
        assert server.export(signal, json.dumps({f"resource{signal.title()}": value}), JSON).status_code == 400


def test_odd_values_are_stored_and_can_be_read_back(server):
    odd = {"reknit.kind": "model", "gen_ai.usage.input_tokens": [1], "gen_ai.usage.cost_usd": float("nan")}
    spans = [
        span("a\0b", odd | {"reknit.run.id": "x" * 5000, "session.id": {"a": 1}}, service="s\0" * 3000),
        span("b", {"reknit.kind": ["run"], "reknit.run.cost_usd": float("inf"), "bytes": b"\xff"}),
        span("c", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 2**63 - 1, "gen_ai.system": 7}),
        replace(span("d"), start=(2**64 - 10**10) / 1e9),
    ]
    server.send(spans)
    runs = server.get("runs")
    assert len(runs) == 4
    assert all(len(server.get(f"runs/{run['id']}")["spans"]) == 1 for run in runs)


def test_a_full_disk_is_told_to_retry_and_the_retry_counts_once(server):
    def allow(pages):
        with server.services.database.write() as connection:
            connection.exec_driver_sql(f"PRAGMA max_page_count = {pages}")

    server.send(guarded_run())
    request = traces_request(guarded_run(stamp={"text": "x" * 100_000}))
    allow(1)
    response = server.export("traces", request)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert "full" in Status.FromString(response.content).message
    assert len(server.get("runs")) == 1
    allow(10**6)
    assert server.export("traces", request).status_code == 200
    assert [run["spans"] for run in server.get("runs")] == [3, 3]


def test_status_is_ready_only_once_each_signal_has_arrived(server):
    assert "reknit.init" in server.get("status")["problems"][0]
    server.send(guarded_run())
    server.export("logs", logs_request([Log(service="shop", time=START, body="hello")]))
    status = server.get("status")
    assert not status["ready"]
    assert [problem.split(".")[0] for problem in status["problems"]] == ["No metrics have arrived"]
    server.export("metrics", metrics_request())
    assert server.get("status")["ready"]


def test_status_says_why_telemetry_was_refused(server):
    server.export("traces", b"", Authorization="Bearer stale")
    (warning,) = server.get("status")["warnings"]
    assert "401" in warning
    assert "stale" not in warning
