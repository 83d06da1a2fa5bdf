"""More arrives than can be stored: senders are told to come back, and detection goes on."""

import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.parse import urlsplit

import pytest

from reknit.evidence.embedded import feed
from reknit.measures.modes import BUILT_IN
from reknit.server.ingest import intake
from testkit.batches import BATCH, batches
from testkit.exporting import over_grpc, refusal
from testkit.helpers import eventually
from testkit.serving import PROTOBUF, in_process
from testkit.telemetry import guarded_run, span, traces_request
from tests.evidence.sources import embedded


@pytest.fixture
def server(tmp_path):
    with in_process(tmp_path) as served:
        yield served


def test_a_fault_is_detected_while_a_flood_is_being_refused(server):
    server.services.intake.max_waiting = 2 * 2**20  # three of the flood's batches
    stop, answers = threading.Event(), []

    def flood():
        for body in batches():
            if stop.is_set():
                return
            response = server.export("traces", body)
            answers.append((response.status_code, response.headers.get("retry-after")))
            stop.wait(0.05)

    with ThreadPoolExecutor(8) as pool:
        floods = [pool.submit(flood) for _ in range(8)]
        try:
            eventually(lambda: (503, "1") in answers)
            runs = [guarded_run(service="desk", tool_fails=True, start=time.time()) for _ in range(30)]
            fault = traces_request([one for run in runs for one in run])
            eventually(lambda: server.export("traces", fault).status_code == 200)
            (incident,) = eventually(lambda: server.get("incidents"))
            detected_at = len(answers)
            eventually(lambda: (503, "1") in answers[detected_at:])
        finally:
            stop.set()
    for one in floods:
        one.result()
    assert (incident["service"], incident["failure"], incident["target"]) == ("desk", "tool_errors", "search")
    counts = Counter(answers)
    assert counts.keys() == {(200, None), (503, "1")}
    with server.services.database.read() as connection:
        stored = connection.exec_driver_sql('SELECT count(*) FROM spans WHERE record LIKE \'{"service":"shop"%\'')
        assert stored.scalar() == counts[200, None] * BATCH


def test_nothing_is_acknowledged_before_it_is_stored_and_what_was_refused_can_be_sent_again(server):
    requests = [traces_request([span("big", {"text": "x" * 8 * 2**20})]) for _ in range(8)]
    with ThreadPoolExecutor(len(requests)) as pool:
        with server.services.database.write():  # a disk that does not answer
            replies = [pool.submit(server.export, "traces", request) for request in requests]
            refused = next(as_completed(replies)).result()
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert server.http.get("/healthz").status_code == 200
            assert not [reply for reply in replies if reply.done() and reply.result().status_code == 200]
        statuses = [reply.result().status_code for reply in replies]
    assert len(server.get("runs")) == statuses.count(200) > 0
    assert {server.export("traces", request).status_code for request in requests} == {200}
    assert len(server.get("runs")) == len(requests)


def test_over_grpc_it_is_unavailable_with_a_time_to_retry(server):
    server.services.intake.max_waiting = 2**20
    with over_grpc(server) as export:
        error = refusal(export, traces_request([span("big", {"text": "x" * 2**20})]).SerializeToString())
    assert error.code().name == "UNAVAILABLE"
    assert "grpc-status-details-bin" in dict(error.trailing_metadata())


def test_a_sender_that_stalls_gives_its_room_back(server, monkeypatch):
    monkeypatch.setattr(intake, "BODY_SECONDS", 0.2)
    head = f"POST /v1/traces HTTP/1.1\r\nHost: x\r\nContent-Type: {PROTOBUF}\r\nContent-Length: 9999\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60) as stalled:
        stalled.sendall(f"{head}Authorization: Bearer {server.tokens['agent']}\r\n\r\nthe start".encode())
        assert stalled.recv(1000).startswith(b"HTTP/1.1 503")
    assert server.services.intake.waiting == 0


@pytest.mark.parametrize("ending", ["catches up", "is closed"])
def test_writers_wait_for_a_feed_that_is_far_behind_until_it(ending, monkeypatch):
    for name, value in {"_PAGE_SIZE": 1000, "_MAX_WAIT_SECONDS": 600, "_ABANDONED": 600}.items():
        monkeypatch.setattr(feed, name, value)
    with embedded() as store:
        reader = store.evidence.follow(0, BUILT_IN)
        store.send([one for _ in range(20) for one in guarded_run()])
        assert reader.read().more
        writer = threading.Thread(target=store.evidence.backpressure.wait, daemon=True)
        writer.start()
        writer.join(0.1)
        assert writer.is_alive()
        if ending == "is closed":
            reader.close()
        while ending == "catches up" and reader.read().more:
            pass
        eventually(lambda: not writer.is_alive())
