"""Pages and outside cures, sent to a real server on loopback that stands in for the receivers."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from apprise.plugins import opsgenie, pagerduty, slack

from reknit.config.model import Channel
from reknit.store.incidents import Message
from reknit.supervisor.controls import Controls
from reknit.supervisor.outbox import sender
from reknit.supervisor.outbox.deliveries import send_page
from testkit.helpers import eventually
from testkit.simulated import behaviours as agent
from testkit.simulated.world import Call, Ending
from tests.supervisor.worlds import opened, sick


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.got.append((self.path, self.headers, body))
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(server.reply)))
            self.end_headers()
            self.wfile.write(server.reply)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.got, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}"
    server.reply = b"ok"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def play(world, seconds, step=1):
    world.run(seconds, step=step, until=lambda: world.supervisor.sender.deliver_due())


def paged_and_resolved(state_store, channel, behaviour=None):
    world = sick(behaviour, {"policy": {"mode": "live"}, "page": [channel]}, state_store=state_store)
    play(world, 60)
    world.fault = False
    play(world, 700, step=10)
    return world


def test_a_webhook_gets_one_page_and_its_resolve(state_store, receiver, caplog):
    world = paged_and_resolved(state_store, {"url": receiver.url})
    sent = [(body["kind"], body["id"], body["severity"]) for *_, body in receiver.got]
    assert sent == [("page", world.incidents[0].id, "critical"), ("resolve", world.incidents[0].id, "info")]
    assert [record.levelno for record in caplog.records if "PAGE" in record.message] == [logging.ERROR]


def test_pagerduty_resolves_what_it_triggered(state_store, receiver, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url)
    monkeypatch.setenv("PAGER", "pagerduty://routing@api")
    paged_and_resolved(state_store, {"url_env": "PAGER"})
    trigger, resolve = (body for *_, body in receiver.got)
    assert (trigger["event_action"], trigger["payload"]["severity"]) == ("trigger", "critical")
    assert (resolve["event_action"], resolve["dedup_key"]) == ("resolve", trigger["dedup_key"])


def tell(url, kind, text="It broke.", paged=True):
    body = {"about": "i1", "title": "shop", "text": text, "severity": "critical" if kind == "page" else "info"}
    send_page(Channel(url=url), Message(id=kind, kind=kind, body={**body, "paged": paged}))


def test_a_long_page_is_cut_to_what_pagerduty_takes(receiver, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url)
    tell("pagerduty://routing@api", "page", "It broke. " * 500 + "\nSee: reknit incidents i1")
    [(_, _, body)] = receiver.got
    summary = body["payload"]["summary"]
    assert 1000 < len(summary) <= 1024
    assert summary.startswith("[page] shop\r\nIt broke.")
    assert summary.endswith("See: reknit incidents i1")


def test_each_address_in_a_list_is_treated_as_its_service_needs(receiver, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", receiver.url)
    tell(f"json://127.0.0.1:{receiver.server_port}/chat, pagerduty://routing@api", "resolve")
    chat, pager = (body for *_, body in receiver.got)
    assert chat["type"] == "success"
    assert (pager["event_action"], pager["dedup_key"]) == ("resolve", "reknit-i1")


def test_opsgenie_gets_one_alert_which_is_noted_and_closed(receiver, monkeypatch):
    monkeypatch.setitem(opsgenie.OPSGENIE_API_LOOKUP, "us", receiver.url)
    monkeypatch.setattr(opsgenie.NotifyOpsgenie, "request_rate_per_sec", 0)
    receiver.reply = b'{"requestId": "r1"}'
    tell("opsgenie://key", "notice", paged=False)
    for kind in ("page", "notice", "resolve"):
        tell("opsgenie://key", kind)
    assert [path.partition("?")[0] for path, *_ in receiver.got] == ["/", "/r1/notes", "/r1/close"]
    assert receiver.got[0][2]["alias"] == "reknit-i1"


def test_a_name_stays_text_in_slack(state_store, receiver, monkeypatch):
    monkeypatch.setattr(slack.NotifySlack, "webhook_url", receiver.url)
    monkeypatch.setattr(slack.NotifySlack, "request_rate_per_sec", 0)

    def behave(world, cures):
        return Ending(tools=[Call(world.fault, target="<!channel>")])

    paged_and_resolved(state_store, {"url": "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"}, behave)
    page = json.dumps(receiver.got[0][2])
    assert "&lt;!channel&gt;" in page
    assert "<!channel>" not in page


def test_a_page_is_retried_across_a_restart_and_its_resolve_waits_for_it(state_store, receiver, caplog):
    receiver.status = 503
    world = paged_and_resolved(state_store, {"url": f"{receiver.url}/secret-path"})
    assert {(body["kind"], headers["Idempotency-Key"]) for _, headers, body in receiver.got} == {
        ("page", receiver.got[0][1]["Idempotency-Key"])
    }
    assert "secret-path" not in caplog.text
    world.restart()
    receiver.status, receiver.got, world.now = 200, [], world.now + 60
    world.supervisor.sender.start()
    eventually(lambda: not state_store.outbox())
    world.supervisor.sender.stop()
    assert [body["kind"] for *_, body in receiver.got] == ["page", "resolve"]


def test_a_page_follows_a_corrected_address(state_store, receiver):
    world = sick(
        config={"policy": {"mode": "live"}, "page": [{"url": f"{receiver.url}/typo"}]}, state_store=state_store
    )
    world.run(60)
    world.restart({"policy": {"mode": "live"}, "page": [{"url": f"{receiver.url}/right"}]})
    play(world, 1)
    assert [(path, body["kind"]) for path, _, body in receiver.got] == [("/right", "page")]


def test_the_test_page_reports_each_channel(state_store, receiver):
    world = sick(config={"page": [{"url": receiver.url}, {"url_env": "NOT_SET"}]}, state_store=state_store)
    delivered, missing = Controls(world.supervisor, "on-call").test_page()
    assert (delivered, [body["kind"] for *_, body in receiver.got]) == (None, ["page", "resolve"])
    assert "NOT_SET is not set" in missing


@pytest.fixture
def unguarded(state_store, receiver, monkeypatch):
    """An agent in another language, which a webhook can restart."""
    monkeypatch.setenv("REKNIT_CURE_TOKEN", "cure-token")
    world = sick(
        config=agent.live("tool_errors", {"call_webhook": {"url": receiver.url, "for": "3m"}}), state_store=state_store
    )
    world.guarded, world.pulling = 0, False
    return world


def test_an_apply_that_lands_after_its_undo_is_undone_again(unguarded, receiver, monkeypatch):
    opened(unguarded)
    outbox = unguarded.supervisor.sender
    run_cure = sender.run_cure

    def frozen_in_the_apply(message):
        """Meanwhile the cure is reverted, and another leader delivers its undo."""
        monkeypatch.setattr(sender, "run_cure", run_cure)
        Controls(unguarded.supervisor, "on-call").revert(unguarded.incidents[0].id)
        outbox.deliver_due()
        run_cure(message)

    monkeypatch.setattr(sender, "run_cure", frozen_in_the_apply)
    outbox.deliver_due()
    assert [body["action"] for *_, body in receiver.got] == ["undo", "apply", "undo"]


def test_a_webhook_cure_is_authenticated_measured_and_undone(unguarded, receiver):
    opened(unguarded)
    play(unguarded, 5)
    unguarded.fault = False
    play(unguarded, 200, step=2)
    Controls(unguarded.supervisor, "on-call").revert(unguarded.incidents[0].id)
    play(unguarded, 1)
    (_, headers, applied), (_, _, undone) = receiver.got
    assert headers["Authorization"] == "Bearer cure-token"
    assert (applied["action"], undone["action"], undone["id"]) == ("apply", "undo", applied["id"])
    assert unguarded.verdicts == ["healed"]
    assert unguarded.incidents[0].treatments[0].judgement.design == "before_after"


def test_a_webhooks_200_proves_nothing(unguarded, receiver):
    play(unguarded, 120)
    assert unguarded.verdicts == ["failed"]
    assert [body["action"] for *_, body in receiver.got] == ["apply", "undo"]


def test_an_action_that_never_arrived_gets_no_credit(unguarded, receiver):
    receiver.status = 500
    opened(unguarded)
    unguarded.fault = False
    play(unguarded, 170, step=2)
    assert unguarded.verdicts == ["inconclusive"]
    assert "not been delivered" in unguarded.incidents[0].treatments[0].judgement.reason


def test_a_cure_of_ones_own_restarts_a_silent_service(state_store, tmp_path, monkeypatch):
    (tmp_path / "own_cure.py").write_text(
        "calls = []\nclass Restart:\n    def apply(self, call): calls.append(call)\n    def undo(self, call): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    cure = {"call_python": {"handler": "own_cure:Restart", "options": {"unit": "crew"}}}
    world = sick(agent.sick_tool(0.02), agent.live("telemetry_silence", cure), state_store=state_store)
    world.exporting = False
    play(world, 190, step=5)
    from own_cure import calls

    assert [(call.options, call.incident["failure"]) for call in calls] == [({"unit": "crew"}, "telemetry_silence")]
    world.exporting = True
    play(world, 60)
    assert world.verdicts == ["healed"]
