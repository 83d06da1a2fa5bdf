import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from reknit.server.ingest.intake import MAX_BODY
from testkit.exporting import over_grpc, refusal
from testkit.telemetry import guarded_run, span, traces_request


@pytest.fixture
def export(server):
    with over_grpc(server) as export:
        yield export


def test_a_repeat_over_either_transport_counts_once(server, export):
    spans = guarded_run()
    body = traces_request([*spans, span(span_id="00" * 8)]).SerializeToString()
    assert export(body, compression=grpc.Compression.Gzip).partial_success.rejected_spans == 1
    server.send(spans)
    assert [run["spans"] for run in server.get("runs")] == [3]
    assert not export(b"").HasField("partial_success")


def test_bad_requests_get_the_codes_that_say_not_to_retry(server, export):
    body, codes = traces_request(guarded_run()).SerializeToString(), grpc.StatusCode
    assert refusal(export, body, None).code() == codes.UNAUTHENTICATED
    assert refusal(export, body, "viewer").code() == codes.PERMISSION_DENIED
    assert refusal(export, b"\xff\xff").code() == codes.INVALID_ARGUMENT
    assert refusal(export, bytes(MAX_BODY + 1)).code() == codes.RESOURCE_EXHAUSTED
    assert server.get("runs") == []


def test_a_store_that_fails_says_when_to_retry(server, export):
    with server.services.database.write() as connection:
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
    error = refusal(export, traces_request([span("big", {"text": "x" * 100_000})]).SerializeToString())
    assert error.code() == grpc.StatusCode.UNAVAILABLE
    retry = RetryInfo()
    Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"]).details[0].Unpack(retry)
    assert retry.retry_delay.seconds == 1
