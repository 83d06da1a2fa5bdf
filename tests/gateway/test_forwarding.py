"""What the gateway does not change passes as it is, and nothing goes where it should not."""

import asyncio
import gzip
import http.client
import json
import socket
import threading

import httpx2
import pytest
from aiohttp import web

from reknit.gateway import calls, runs
from reknit.protocol import names, signs
from testkit.gateway.serving import KEYS, TOKEN
from testkit.helpers import eventually
from tests.gateway.agents import CHAT, hello
from tests.guard.fakes import chunk, completion

KEY = KEYS["MAIN_KEY"]
ODD = b'{ "messages":[{"role":"user","content":"caf\\u00e9"}],\n "x_new": 1.10, "model":"gpt-4o"}'


def answering(gateway, **response):
    async def respond(request):
        return web.Response(**response)

    gateway.provider.respond = respond


def raw(gateway, method, target, body=None, **headers):
    """Sends a path as it is written."""
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=20)
    try:
        connection.request(method, target, body, {"Reknit-Token": TOKEN, **headers})
        return connection.getresponse().status
    finally:
        connection.close()


def test_bodies_headers_and_queries_pass_unchanged_both_ways(gateway):
    answer = json.dumps(completion(), indent=3).encode()
    answering(gateway, body=answer, headers=[("X-Odd", "1"), ("X-Odd", "2"), ("Set-Cookie", "a=b")], status=201)
    for _ in range(2):
        reply = gateway.http.post(f"{CHAT}?b=%2f+1&a", content=ODD, headers=[("X-New", "a"), ("X-New", "b")])
        gateway.http.cookies.clear()
    sent = gateway.provider.received[-1]
    assert (sent.content, sent.target) == (ODD, "/v1/chat/completions?b=%2f+1&a")
    assert sent.headers.getall("X-New") == ["a", "b"]
    assert {name.lower() for name in sent.headers} == set(reply.request.headers) - {"connection"}
    assert (reply.status_code, reply.content, reply.headers.get_list("X-Odd")) == (201, answer, ["1", "2"])


def test_compressed_bodies_pass_as_they_are_and_are_counted(gateway):
    packed = gzip.compress(json.dumps(completion()).encode())
    answering(gateway, body=packed, headers={"Content-Encoding": "gzip", "Content-Type": "application/json"})
    request = gzip.compress(ODD)
    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "br, gzip"}
    with gateway.http.stream("POST", CHAT, content=request, headers=headers) as reply:
        assert b"".join(reply.iter_raw()) == packed
    (sent,) = gateway.provider.received
    assert (sent.content, sent.headers["Accept-Encoding"]) == (request, "gzip")
    assert gateway.ended(names.MODEL_CALL)[0].attributes[names.INPUT_TOKENS] == 1000


@pytest.mark.parametrize("method", ["GET", "HEAD", "DELETE", "POST"])
def test_other_routes_pass_through_and_make_no_run(start, method):
    gateway = start(budget={"usd": 1})
    assert gateway.http.request(method, "/support/main/files/f1?limit=2").status_code == 200
    (sent,) = gateway.provider.received
    assert (sent.method, sent.target) == (method, "/v1/files/f1?limit=2")
    assert not gateway.ended(names.RUN)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Reknit-Token": ""}, {"x-api-key": KEY}])
@pytest.mark.parametrize("path", [CHAT, "/metrics", "/support/unknown/models"])
def test_there_is_no_open_mode(gateway, headers, path):
    del gateway.http.headers["Authorization"]
    assert gateway.http.post(path, json=hello(), headers=headers).status_code == 401
    assert not gateway.provider.received and not gateway.proxy.services.ready


@pytest.mark.parametrize("place", ["Authorization", "x-api-key", "api-key", "x-goog-api-key", "query"])
def test_the_token_is_swapped_for_the_key_and_goes_no_further(gateway, place):
    del gateway.http.headers["Authorization"]
    headers = {"X-Copy": f"token={TOKEN}", "X-Other": "rk_operator_" + "a" * 40, "Reknit-Session": "s"}
    headers |= {} if place == "query" else {place: f"Bearer {TOKEN}" if place == "Authorization" else TOKEN}
    assert gateway.http.post(f"{CHAT}?key={TOKEN}&x=1", json=hello(), headers=headers).status_code == 200
    (sent,) = gateway.provider.received
    assert sent.headers["Authorization" if place == "query" else place].endswith(KEY)
    assert sent.target.endswith("?x=1")
    assert "rk_" not in str(sent.headers) and "reknit" not in str(sent.headers).lower()


def test_a_provider_with_no_key_gets_the_clients_own_and_never_the_token(gateway):
    path = "/support/own/v1/chat/completions"
    refused = gateway.http.post(path, json=hello())
    assert refused.status_code == 401 and "Reknit-Token" in refused.text
    gateway.http.post(path, json=hello(), headers={"Reknit-Token": TOKEN})
    gateway.http.post(path, json=hello(), headers={"Reknit-Token": TOKEN, "Authorization": "Bearer sk-own"})
    assert [one.headers.get("Authorization") for one in gateway.provider.received] == [None, "Bearer sk-own"]


@pytest.mark.parametrize(
    "rest", ["/../admin", "/a/%2e%2e/%2E%2E/x", "/a%2f..%2f..", "/a\\..\\..", "/%252e%252e/x", "/..;/x"]
)
def test_a_path_cannot_leave_the_providers_address(gateway, rest):
    assert raw(gateway, "GET", f"/support/main{rest}") == 400
    assert not gateway.provider.received


def test_no_path_or_header_chooses_another_host(gateway):
    other = gateway.spare.url.removeprefix("http://")
    elsewhere = {"Host": other, "X-Forwarded-Host": other}
    for target in (f"/support/own//{other}/x", f"/support/own/@{other}/x", f"http://{other}/support/own/x"):
        assert raw(gateway, "GET", target, **elsewhere) == 200
    assert [raw(gateway, "GET", target) for target in (f"/support/own@{other}/x", f"/support/{other}")] == [404, 404]
    assert raw(gateway, "TRACE", "/support/main/x") == 405
    assert not gateway.spare.received
    assert {one.headers["Host"] for one in gateway.provider.received} == {gateway.provider.url.removeprefix("http://")}


@pytest.mark.parametrize("path", [CHAT, "/support/main/files"])
def test_a_redirect_leads_only_back_to_the_gateway(gateway, path):
    answering(gateway, status=307, headers={"Location": f"{gateway.spare.url}/v1/chat/completions"})
    reply = gateway.http.post(path, json=hello(), follow_redirects=True)
    assert (reply.status_code, gateway.spare.received) == (502, [])
    answering(gateway, status=307, headers={"Location": "/v1/moved?a=1"})
    assert gateway.http.post(path, json=hello()).headers["Location"] == "/support/main/moved?a=1"


@pytest.mark.parametrize("capture", [False, True])
def test_no_key_reaches_a_span_a_log_or_the_client_and_no_content_unless_captured(start, caplog, capture):
    gateway = start(capture_content=capture)
    answering(gateway, status=401, text=json.dumps({"error": {"message": f"Incorrect API key: {KEY}"}}))
    reply = gateway.http.post(CHAT, json=hello({"role": "user", "content": "MARKER"}))
    with socket.create_connection(("127.0.0.1", gateway.port)) as broken:
        broken.sendall(f"POST / HTTP/1.1\r\nAuthorization {KEY} MARKER\r\n\r\n".encode())
        assert b" 400 " in broken.recv(100)
    gateway.settle()
    exported = str([vars(span) for span in gateway.spans if not span.add_later_attributes()])
    assert KEY not in exported + reply.text + caplog.text
    assert ("MARKER" in exported + caplog.text) is capture


@pytest.mark.parametrize(
    "spelling",
    [
        "chat/completions/",
        "/chat//completions",
        "chat%2Fcompletions",
        "Chat/Completions",
        "chat/completions;a",
        "chat/completions%20",
    ],
)
def test_no_spelling_of_a_model_call_escapes_a_budget(start, spelling):
    gateway = start(budget={"usd": 0})
    assert raw(gateway, "POST", f"/support/main/{spelling}", json.dumps(hello())) == 402


@pytest.mark.parametrize(
    ("path", "content"),
    [(CHAT, b"{broken"), (CHAT, b"[]"), (CHAT, b"[" * 100_000), ("/support/main/images/generations", b"{}")],
    ids=["broken", "list", "deep", "image"],
)
@pytest.mark.parametrize("budget", [None, {"usd": 1}])
def test_what_cannot_be_counted_is_forwarded_unless_a_budget_must_hold(start, path, content, budget):
    gateway = start(budget=budget)
    answering(gateway, status=200, text="{}")
    assert gateway.http.post(path, content=content).status_code == (402 if budget else 200)
    assert [one.content for one in gateway.provider.received] == ([] if budget else [content])
    assert budget or names.RUN_COST not in gateway.ended(names.RUN)[0].attributes


def test_an_uncounted_call_that_fails_is_not_a_run_that_served(gateway):
    assert gateway.http.post(CHAT, content=b"{broken").status_code == 400
    assert gateway.ended(names.RUN)[0].attributes[signs.RUN_SERVED] is False


@pytest.mark.parametrize("messages", [None, 7, [1], [{"role": []}], [{"role": "assistant", "tool_calls": 3}, {}]])
def test_odd_messages_are_left_to_the_provider(gateway, messages):
    answering(gateway, status=422, text="no")
    assert gateway.http.post(CHAT, json={"model": ["x"], "messages": messages}).status_code == 422
    assert len(gateway.ended(names.RUN)) == 1


@pytest.mark.parametrize(
    ("owner", "name"),
    [(calls, "History"), (calls.ModelExchange, "begin"), (runs.SeenTools, "record"), (runs.RunTracker, "answered")],
)
def test_a_fault_in_the_guard_does_not_fail_the_call(gateway, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    body = hello({"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Again"})
    assert gateway.http.post(CHAT, json=body).status_code == 200
    assert any("ZeroDivisionError" in warning for warning in gateway.guard.warnings)


def test_a_large_body_is_refused_before_it_is_read(start):
    gateway = start({"max_body": 1000})
    assert raw(gateway, "POST", CHAT, **{"Content-Length": str(10**10)}) == 413
    assert gateway.http.post(CHAT, content=iter([b" " * 600] * 2)).status_code == 413
    assert not gateway.provider.received


def test_a_connection_past_the_limit_is_refused_at_once(start):
    gateway = start({"max_connections": 1})
    with socket.create_connection(("127.0.0.1", gateway.port)):
        eventually(gateway.proxy.metrics.count_connections)
        reply = gateway.http.post(CHAT, json=hello())
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    eventually(lambda: not gateway.proxy.metrics.count_connections())
    assert gateway.http.post(CHAT, json=hello()).status_code == 200


def test_a_provider_that_is_away_is_the_models_error(gateway):
    gateway.loop.wait(gateway.provider.close())
    reply = gateway.http.post(CHAT, json=hello())
    assert (reply.status_code, reply.headers["Reknit-Error"]) == (502, "provider_unreachable")
    (call,) = gateway.ended(names.MODEL_CALL)
    assert call.error and names.BLAMELESS not in call.attributes


def streaming(gateway, write):
    """Gives an event that is set when the provider's request is cancelled."""
    cancelled = threading.Event()

    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await write(request, response)
        except (asyncio.CancelledError, ConnectionError):
            cancelled.set()
            raise
        return response

    gateway.provider.respond = respond
    return cancelled


@pytest.mark.parametrize("begins", [False, True])
def test_a_chunk_comes_at_once_and_a_client_that_leaves_cancels_its_call(gateway, begins):
    async def write(request, response):
        if begins:
            await response.prepare(request)
            await response.write(chunk("So"))
        await asyncio.Future()

    cancelled = streaming(gateway, write)
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=20)
    connection.request("POST", CHAT, json.dumps(hello(stream=True)), {"Reknit-Token": TOKEN})
    eventually(lambda: gateway.provider.received)
    if begins:
        assert connection.getresponse().read1() == chunk("So")
    connection.close()
    assert cancelled.wait(20)
    assert gateway.ended(names.MODEL_CALL)[0].attributes[signs.ENDING] == signs.CANCELLED
    assert gateway.ended(names.RUN)[0].attributes[signs.RUN_SERVED] is False


def test_a_slow_reader_holds_back_the_provider(gateway):
    blocked = threading.Event()

    async def write(request, response):
        await response.prepare(request)
        for _ in range(2000):  # 130 MB
            try:
                await asyncio.wait_for(response.write(b":" + b"x" * 2**16 + b"\n\n"), 0.5)
            except TimeoutError:
                blocked.set()
                return

    streaming(gateway, write)
    with gateway.http.stream("POST", CHAT, json=hello(stream=True)):
        assert blocked.wait(20)


def test_a_stream_that_breaks_off_does_not_pass_for_whole(gateway):
    async def write(request, response):
        await response.prepare(request)
        await response.write(chunk("So"))
        request.transport.close()

    streaming(gateway, write)
    with pytest.raises(httpx2.RemoteProtocolError):
        gateway.http.post(CHAT, json=hello(stream=True))
    assert gateway.ended(names.MODEL_CALL)[0].error and gateway.ended(names.RUN)[0].error


def test_a_stream_whose_events_are_compressed_one_by_one_passes_whole(gateway):
    events = [b'data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}\n\n'] * 3 + [b"data: [DONE]\n\n"]
    headers = {"Content-Encoding": "gzip", "Content-Type": "text/event-stream"}
    answering(gateway, body=b"".join(map(gzip.compress, events)), headers=headers)
    assert gateway.http.post(CHAT, json={**hello(), "stream": True}).content == b"".join(events)


def test_a_long_header_of_the_providers_passes(gateway):
    answering(gateway, text=json.dumps(completion()), headers={"X-Long": "a" * 12_000})
    assert gateway.http.post(CHAT, json=hello()).headers["X-Long"] == "a" * 12_000


def test_a_text_that_was_cut_inside_an_emoji_is_counted_and_passes_unchanged(start):
    gateway = start(budget={"usd": 1})
    content = b'{"model":"gpt-4o","max_tokens":200,"messages":[{"role":"user","content":"Hi \\ud83d"}]}'
    assert gateway.http.post(CHAT, content=content).status_code == 200
    assert gateway.provider.received[0].content == content
    assert gateway.ended(names.MODEL_CALL)[0].attributes[names.INPUT_TOKENS] == 1000


@pytest.mark.parametrize(
    "path",
    [
        "models/gemini-2.5-pro:batchGenerateContent",
        "models/gemini-embedding-001:asyncBatchEmbedContent",
        "projects/p/locations/l/batchPredictionJobs",
        "realtime/calls",
        "complete",
        "ocr",
    ],
)
def test_a_budget_refuses_a_billed_route_that_it_cannot_count(start, path):
    gateway = start(budget={"usd": 1})
    assert gateway.http.post(f"/support/main/{path}", json={}).status_code == 402
    assert not gateway.provider.received
