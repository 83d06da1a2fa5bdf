from itertools import count
from queue import SimpleQueue
from types import SimpleNamespace

from reknit.config.model import Channel
from reknit.supervisor.outbox import outage
from reknit.supervisor.outbox.deliveries import DeliveryError
from reknit.supervisor.outbox.outage import StoreOutage


def test_a_store_that_stays_down_is_paged_once_and_a_short_failure_not_at_all(monkeypatch):
    sent = SimpleQueue()
    monkeypatch.setattr(outage, "send_page", lambda channel, message: sent.put((message.kind, message.body["text"])))
    breakdown = StoreOutage(lambda: [Channel(url="http://127.0.0.1:9/page")])

    def lasts(error, start, end):
        for now in range(start, end):
            breakdown.note(error, now)

    lasts("A restart.", 0, 10)
    lasts(None, 10, 100)
    lasts("The disk is full.", 100, 200)
    kind, text = sent.get(timeout=60)
    assert (kind, text.splitlines()[0]) == ("page", "The disk is full.")
    lasts(None, 200, 210)
    lasts("The disk is full.", 210, 300)
    lasts(None, 300, 400)
    assert sent.get(timeout=60)[0] == "resolve"
    assert sent.empty()


def test_its_page_outlasts_a_network_that_is_down_too_and_the_resolve_waits_for_it(monkeypatch):
    sent, tries = SimpleQueue(), count()

    def send(channel, message):
        if message.kind == "page" and next(tries) < 20:
            raise DeliveryError("ConnectError")
        sent.put(message.kind)

    monkeypatch.setattr(outage, "send_page", send)
    monkeypatch.setattr(outage, "time", SimpleNamespace(sleep=lambda seconds: None))
    breakdown = StoreOutage(lambda: [Channel(url="http://127.0.0.1:9/page")])
    for now in range(200):
        breakdown.note("No route to the database." if now < 100 else None, now)
    assert [sent.get(timeout=20), sent.get(timeout=20)] == ["page", "resolve"]
