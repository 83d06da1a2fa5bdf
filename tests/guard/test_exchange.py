"""Model calls driven as a proxy would drive them: explicit guards and runs, bytes and statuses, and no client."""

import json
import subprocess
import sys
from math import inf

import pytest
from opentelemetry import trace

from reknit import Budget, BudgetExceeded, Price
from reknit.formats import WireRequest, format_for
from reknit.guard.blocks import Block
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.state import GuardState, Settings
from reknit.protocol import names
from reknit.protocol.leases import Lease

PATH = "/v1/chat/completions"
JSON = "application/json"
EVENTS = "text/event-stream"
USAGE = {"prompt_tokens": 600, "completion_tokens": 400}
ANSWER = json.dumps({"model": "big-1", "choices": [], "usage": USAGE}).encode()
STREAM = b'data: {"choices": [{"delta": {"content": "Hello there."}}]}\n\ndata: ' + ANSWER + b"\n\ndata: [DONE]\n\n"
TOO_LONG = b'{"error": {"message": "prompt is too long: 2000 tokens > 1000 maximum"}}'


class Service:
    """A guard of its own, with one open run."""

    def __init__(self, *leases, budget=None, **settings):
        prices = {"big": Price(input=1000, output=1000), "small": Price(input=1, output=1)}
        self.guard = GuardState(Settings(prices=prices, **settings))
        self.guard.leases.replace(leases)
        self.spans = []
        self.guard.emit = self.spans.append
        self.frame = Block("answer", budget=budget, guard=self.guard).open_detached()
        self.tally = self.frame.run.tally

    def exchange(self, content="Hi", **options):
        self.request = WireRequest(
            PATH, {"model": "big", "messages": [{"role": "user", "content": content}], **options}
        )
        endpoint = Endpoint(format_for(PATH), "ours", "http://127.0.0.1")
        return ModelExchange(self.guard, endpoint, self.request, self.frame)

    def sent(self, **options):
        exchange = self.exchange(**options)
        assert list(exchange.begin().pauses(None)) == []
        return exchange


def test_calls_of_two_guards_interleave_and_share_nothing():
    switch = Lease(id="L1", cure="switch_model", params={"models": {"big": "small"}}, seconds_left=inf)
    plain = Service()
    cured = Service(switch)
    exchanges = [plain.exchange(), cured.exchange()]
    first, second = (exchange.begin() for exchange in exchanges)
    assert first.request.wire is plain.request
    assert (second.request.wire.body["model"], cured.request.body["model"]) == ("small", "big")
    assert trace.get_current_span() is trace.INVALID_SPAN

    for exchange in exchanges:
        exchange.received(ANSWER, JSON)
    assert (plain.tally.usd, cured.tally.usd) == (1.0, 0.001)
    for service in (plain, cured):
        (span,) = service.spans
        assert (span.trace_id, span.parent_id) == (service.frame.span.trace_id, service.frame.span.span_id)


def test_a_spent_budget_refuses_the_next_call():
    service = Service(budget=Budget(usd=1))
    service.sent(max_tokens=400).received(ANSWER, JSON)
    with pytest.raises(BudgetExceeded):
        service.exchange().begin()


def test_a_call_pauses_until_an_open_stream_releases_its_reservation():
    service = Service(budget=Budget(tokens=5000))
    stream = service.sent(max_tokens=3000, stream=True).streaming(EVENTS)
    pauses = service.exchange(max_tokens=3000).begin().pauses(None)
    assert next(pauses) < next(pauses)
    stream.feed(STREAM)
    stream.finish(whole=True)
    assert list(pauses) == []


def test_an_overflow_is_trimmed_and_sent_once_more():
    service = Service(trim_on_overflow=True)
    exchange = service.sent(content="word " * 1600)
    assert exchange.rejected(400, TOO_LONG)
    assert 300 < exchange.begin().request.prompt_tokens() <= 800
    assert not exchange.rejected(400, TOO_LONG)
    assert [span.attributes[names.BLAMELESS] for span in service.spans] == ["overflow", "overflow"]
    assert service.tally.tokens == 0


@pytest.mark.parametrize(
    ("status", "content", "blameless"),
    [(400, TOO_LONG, "overflow"), (400, b'{"error": "SECRET"}', "bad_request"), (502, b"<p>SECRET\xff", None)],
)
def test_a_refusal_is_recorded_by_its_status_and_without_its_words(status, content, blameless):
    service = Service()
    assert not service.sent(content="word " * 1600).rejected(status, content)
    (span,) = service.spans
    assert span.error == f"HttpStatusError: HTTP {status}"
    assert span.attributes.get(names.BLAMELESS) == blameless


@pytest.mark.parametrize(("content", "kind"), [(STREAM, EVENTS), (ANSWER, JSON)])
def test_a_response_is_charged_once_however_its_bytes_come(content, kind):
    service = Service()
    service.sent(stream=True).received(content, kind)
    stream = service.sent(stream=True).streaming(kind)
    for byte in content:
        stream.awaits_provider()
        stream.feed(bytes([byte]))
    stream.finish(whole=True)
    stream.abandon()
    assert (service.tally.tokens, service.tally.usd) == (2000, 2.0)
    assert [span.attributes[names.RESPONSE_MODEL] for span in service.spans] == ["big-1", "big-1"]
    assert not service.guard.streams


@pytest.mark.parametrize(("error", "blameless"), [(None, "cancelled"), (ConnectionError(), None)])
def test_a_stream_that_stops_early_is_charged_an_estimate(error, blameless):
    service = Service()
    stream = service.sent(stream=True).streaming(EVENTS)
    stream.feed(STREAM[:70])
    stream.finish(error)
    (span,) = service.spans
    assert (span.attributes[names.OUTPUT_TOKENS], span.attributes[names.ESTIMATED]) == (3, True)
    assert (span.attributes.get(names.BLAMELESS), span.error is None) == (blameless, error is None)


@pytest.mark.parametrize("content", [b"<html>", b'{"model": "\xff"}', b"[" * 100_000], ids=["page", "bytes", "deep"])
def test_a_response_that_cannot_be_read_is_not_free(content):
    service = Service()
    service.sent(content="word " * 400).received(content, JSON)
    assert service.tally.tokens >= 500
    assert service.spans[0].attributes[names.ESTIMATED]


def test_it_loads_no_client_library():
    script = "import sys, reknit.guard.model_calls.exchange; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"openai", "anthropic", "groq", "pydantic", "reknit.integrations.clients"} & set(loaded)
